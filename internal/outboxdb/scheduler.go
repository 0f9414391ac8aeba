package outboxdb

import (
	"context"
	"math"
	"time"
)

// lockRetryDelay follows a check that found the due messages locked.
const lockRetryDelay = 20 * time.Millisecond

// NotifyScheduled tells the relay that a message is being scheduled, so that it is sent on time even while the relay
// is too busy to poll.
func (r *Relay) NotifyScheduled(schedule Schedule) {
	delay := schedule.After
	if !schedule.At.IsZero() {
		delay = time.Until(schedule.At)
	}
	r.scheduleCheck(min(delay, r.config.PollInterval))
}

func (r *Relay) getTimeUntilCheck() time.Duration {
	return time.Duration(r.nextCheck.Load()) - time.Since(r.createdAt)
}

// scheduleCheck brings the next check forward to within delay.
func (r *Relay) scheduleCheck(delay time.Duration) {
	at := int64(time.Since(r.createdAt) + max(delay, 0))
	for current := r.nextCheck.Load(); at < current && !r.nextCheck.CompareAndSwap(current, at); {
		current = r.nextCheck.Load()
	}
}

// readTimeUntilDue returns how long the relay may wait, and schedules the next check.
func (r *Relay) readTimeUntilDue(ctx context.Context) (time.Duration, error) {
	r.nextCheck.Store(math.MaxInt64) // before the query, so that a concurrent NotifyScheduled is kept
	untilRow, untilScheduled, err := r.selectDelays(ctx, r.config.PollInterval)
	r.scheduleCheck(untilScheduled)
	return min(untilRow, untilScheduled, r.getPollInterval()), err
}

// promoteIfDue moves due messages into the outbox if it is time for a check.
func (r *Relay) promoteIfDue(ctx context.Context) error {
	if r.getTimeUntilCheck() > 0 {
		return nil
	}
	if _, err := r.readTimeUntilDue(ctx); err != nil || r.getTimeUntilCheck() > 0 {
		return err
	}
	moved, err := r.table.promote(ctx, r.config.BatchSize)
	if !moved { // another relay, or a Cancel, has them locked
		r.nextCheck.Store(int64(time.Since(r.createdAt) + lockRetryDelay))
	}
	return err
}
