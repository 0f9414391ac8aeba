// Package statcache caches the result of an expensive query for callers that need it often.
package statcache

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/wake"
)

const readTimeout = 5 * time.Second

// timeToLive keeps a server busy with reading for 2% of the time at most.
var timeToLive = wake.Interval{Max: 30 * time.Second, CostFactor: 50}

// ErrPending means that the first reading has not ended yet.
var ErrPending = errors.New("no answer yet")

// Value is a statistic that is read on demand.
type Value[T any] struct {
	read       func(context.Context) (T, error)
	timeToLive wake.Interval
	flight     singleflight.Group
	last       atomic.Pointer[reading[T]]
}

type reading[T any] struct {
	value T
	err   error
	until time.Time
}

// New returns a value that read supplies.
func New[T any](read func(context.Context) (T, error)) *Value[T] {
	v := &Value[T]{read: read, timeToLive: timeToLive}
	v.last.Store(&reading[T]{err: ErrPending})
	return v
}

// NewUncached is [New] for a cheap value that must show a change at once.
func NewUncached[T any](read func(context.Context) (T, error)) *Value[T] {
	v := New(read)
	v.timeToLive = wake.Interval{}
	return v
}

// Get reads again if the last result is old or an error. If ctx ends first it returns that last result,
// and the reading continues for the next caller.
func (v *Value[T]) Get(ctx context.Context) (T, error) {
	if time.Now().After(v.last.Load().until) {
		select {
		case <-v.flight.DoChan("", v.refresh):
		case <-ctx.Done():
		}
	}
	last := v.last.Load()
	return last.value, last.err
}

func (v *Value[T]) refresh() (any, error) {
	ctx, cancel := context.WithTimeout(sqldb.WithBackground(context.Background(), sqldb.Maintenance), readTimeout)
	defer cancel()
	start := time.Now()
	var r reading[T]
	if r.value, r.err = v.read(ctx); r.err == nil {
		r.until = time.Now().Add(v.timeToLive.GetDelay(time.Since(start)))
	}
	v.last.Store(&r)
	return nil, nil
}
