// Package wake lets a polling loop sleep until it has work.
package wake

import (
	"context"
	"time"
)

// Signal remembers one wake-up until it is taken.
type Signal chan struct{}

// New returns a signal that is not set.
func New() Signal { return make(Signal, 1) }

// Set wakes the waiter, now or when it next waits.
func (s Signal) Set() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Sleep waits for d. It reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	return Signal(nil).Wait(ctx, d)
}

// Wait waits for the signal, or for d. It reports false if ctx has ended.
func (s Signal) Wait(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-ctx.Done():
	case <-s:
	case <-timer.C:
	}
	return ctx.Err() == nil
}

// WaitOn is [Signal.Wait] until a time on clock.
func (s Signal) WaitOn(ctx context.Context, clock Clock, until time.Time) bool {
	defer clock.CallAt(until, s.Set)()
	select {
	case <-ctx.Done():
	case <-s:
	}
	return ctx.Err() == nil
}

// Interval is the delay between calls of a periodic task. It grows with the task's duration, so that an expensive
// task keeps a server busy for a bounded share of the time.
type Interval struct {
	Min, Max time.Duration
	// CostFactor multiplies the task's duration.
	CostFactor int
}

// GetDelay returns the delay after a call that took elapsed.
func (i Interval) GetDelay(elapsed time.Duration) time.Duration {
	return max(min(time.Duration(i.CostFactor)*elapsed, i.Max), i.Min)
}

// Repeat calls task until ctx ends, and after each call waits for the interval that it returned.
func Repeat(ctx context.Context, task func() Interval) {
	for ctx.Err() == nil {
		start := time.Now()
		interval := task()
		Sleep(ctx, interval.GetDelay(time.Since(start)))
	}
}

// StartRenewal calls renew three times in each period of a lease, until ctx ends or stop is called. stop waits for
// a call in progress, whose context it cancels.
func StartRenewal(ctx context.Context, lease time.Duration, renew func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		for Sleep(ctx, lease/3) {
			renew(ctx)
		}
	}()
	return func() {
		cancel()
		<-done
	}
}
