// Package outage waits out a server's absence, and logs it once when it starts and once when it ends.
package outage

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/millbus/millbus/internal/text"
)

// Monitor follows one server.
type Monitor struct {
	log     *slog.Logger
	current atomic.Pointer[incident]
	// failingCount counts the retries that are failing. While there are any, other calls that succeed do not end
	// the outage: a database that is full or read-only still answers reads.
	failingCount atomic.Int64
}

type incident struct {
	since time.Time
	cause error
}

// NewMonitor returns a monitor whose log lines name server.
func NewMonitor(log *slog.Logger, server string) *Monitor {
	return &Monitor{log: log.With("server", server)}
}

// Observe records the result of a call to the server. A call that ctx ended says nothing about it.
func (w *Monitor) Observe(ctx context.Context, err error) {
	switch {
	case err == nil && w.current.Load() != nil && w.failingCount.Load() == 0:
		if ended := w.current.Swap(nil); ended != nil {
			w.log.Info("outage ended", "lasted", time.Since(ended.since).Round(time.Millisecond))
		}
	case err != nil && ctx.Err() == nil:
		if w.current.CompareAndSwap(nil, &incident{time.Now(), err}) {
			w.log.Error("outage started", "error", text.FormatError(err))
		}
	}
}

// Err returns what began the current outage, or nil if there is none.
func (w *Monitor) Err() error {
	if current := w.current.Load(); current != nil {
		return current.cause
	}
	return nil
}

// Retry calls try until it succeeds, returns a [backoff.Permanent] error, or ctx ends.
func (w *Monitor) Retry(ctx context.Context, try func() error) error {
	failing := false
	_, err := backoff.Retry(ctx, func() (struct{}, error) { return struct{}{}, try() },
		backoff.WithBackOff(NewBackOff()),
		backoff.WithMaxElapsedTime(0),
		backoff.WithNotify(func(err error, _ time.Duration) {
			if !failing {
				failing = true
				w.failingCount.Add(1)
			}
			w.Observe(ctx, err)
		}),
	)
	if failing {
		w.failingCount.Add(-1)
	}
	if err == nil {
		w.Observe(ctx, nil)
	}
	return err
}

// NewBackOff returns the pauses between tries. They stay short, so that work resumes within seconds of
// the server's return.
func NewBackOff() *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{
		InitialInterval:     50 * time.Millisecond,
		RandomizationFactor: 0.25,
		Multiplier:          2,
		MaxInterval:         time.Second,
	}
}
