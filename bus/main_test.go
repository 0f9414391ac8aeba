package bus_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var errBoom = errors.New("boom")

func alwaysFail(context.Context, testharness.Tx, testharness.Event) error { return errBoom }

func noRelay(s *testharness.Settings) { s.Relay.Disabled = true }

// runs records each call of a handler.
type runs struct {
	mu       sync.Mutex
	attempts []int
	times    []time.Time
}

// add returns the number of this call, from 1.
func (r *runs) add(ctx context.Context) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.attempts, r.times = append(r.attempts, handler.DeliveryOf(ctx).Attempt), append(r.times, time.Now())
	return len(r.attempts)
}

func (r *runs) seen() []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.attempts)
}

// gap returns the time between call n and the one before.
func (r *runs) gap(n int) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.times[n-1].Sub(r.times[n-2])
}

// barrier holds handlers until the test opens it.
type barrier struct {
	reached chan struct{}
	opened  chan struct{}
	open    func()
}

func newBarrier() *barrier {
	g := &barrier{reached: make(chan struct{}, 1000), opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	return g
}

func (g *barrier) wait(ctx context.Context) error {
	g.reached <- struct{}{}
	select {
	case <-g.opened:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// statusOf returns a function for [testenv.Await] that reads a service's health.
func statusOf(t *testing.T, s *testharness.Service) func() bus.Condition {
	return func() bus.Condition { return s.Health(t.Context()).Status }
}
