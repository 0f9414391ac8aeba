package outboxdb

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	"golang.org/x/sync/semaphore"

	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

const (
	// batchesInFlight lets the database claim and delete while the broker confirms.
	batchesInFlight       = 4
	hotKeyBatchesInFlight = 8
	// In a backlog, a claim continues from the last, which skips the index entries of deleted rows. One in
	// rescanInterval starts from the beginning, as does any after a batch that was not full.
	rescanInterval = 8

	heldRetryInterval = 2 * time.Second
	// flushTimeout is how long a stopping relay may take for its last batch. The rest stays in the outbox.
	flushTimeout = time.Second
)

// relayState is what a relay does next.
type relayState int

const (
	stateIdle     relayState = iota // waits until a row is likely to be due
	stateClaiming                   // claims a batch and sends it
	stateEmpty                      // waits after a claim that found nothing
	stateBackoff                    // waits after the broker or the database failed
	stateStandby                    // waits for the backlog lease
)

// relayLoop is the state of one call of [Relay.Run].
type relayLoop struct {
	relay *Relay
	// runCtx ends when the relay should stop, and sendCtx flushTimeout later.
	runCtx, sendCtx context.Context

	tasks                   sync.WaitGroup
	batchSlots, hotKeySlots *semaphore.Weighted
	previousBatchDone       chan struct{}

	claimCount int
	hasBacklog bool // the last batch was full
	cursor     claimCursor

	leaseHolder      int64
	nextLeaseRenewal int // as a claimCount, or 0 without the backlog lease

	idleDelay    time.Duration
	errorBackoff *backoff.ExponentialBackOff
}

// Run relays until ctx ends, and then sends a last batch.
func (r *Relay) Run(ctx context.Context) {
	sendCtx, cancel := wake.WithGracePeriod(ctx, flushTimeout)
	defer cancel()
	l := &relayLoop{
		relay: r, runCtx: ctx, sendCtx: sendCtx, hasBacklog: true, leaseHolder: rows.NewLeaseToken(),
		batchSlots: semaphore.NewWeighted(batchesInFlight), hotKeySlots: semaphore.NewWeighted(hotKeyBatchesInFlight),
		idleDelay: minPollInterval, errorBackoff: outage.NewBackOff(),
	}
	defer l.tasks.Wait()
	l.tasks.Go(func() { r.retryHeldRows(ctx) })

	for state := stateClaiming; ctx.Err() == nil; {
		switch state {
		case stateIdle:
			r.waitForRows(ctx)
			state = stateClaiming
		case stateClaiming:
			state = l.relayBatch()
		case stateEmpty:
			l.waitAfterEmptyClaim()
			state = stateIdle
		case stateBackoff:
			wake.Sleep(ctx, l.errorBackoff.NextBackOff())
			state = stateIdle
		case stateStandby:
			state = l.waitForBacklogLease()
		}
	}
	if r.committed.Load() || r.lastPending.Load() != nil {
		l.relayBatch()
	}
}

// relayBatch claims a batch and sends it. In a backlog it does not wait for the result.
func (l *relayLoop) relayBatch() relayState {
	r := l.relay
	wasContended := r.contended.Swap(false)
	if l.needsBacklogLease(wasContended) {
		return stateStandby
	}
	if l.batchSlots.Acquire(l.sendCtx, 1) != nil {
		return stateIdle
	}
	b := l.claimNext()
	isEmpty, isFlowing := len(b.rows) == 0, b.full && r.getLastOutage() == nil
	l.advanceCursor(b, isFlowing)
	l.sendHotKeysAsync(&b)

	done := make(chan struct{})
	b.previousDone, l.previousBatchDone = l.previousBatchDone, done
	send := func() error {
		defer l.batchSlots.Release(1)
		defer close(done)
		_, err := r.dispatch(l.sendCtx, b)
		return err
	}
	if isFlowing {
		l.tasks.Go(func() { _ = send() }) // outages are logged, and the rows stay
		r.committed.Store(true)
		return stateClaiming
	}
	// Sending before the next claim lets the rows that commit meanwhile share a batch.
	if err := send(); err != nil {
		return stateBackoff
	}
	if isEmpty {
		return stateEmpty
	}
	l.idleDelay = minPollInterval
	l.errorBackoff.Reset()
	return stateIdle
}

func (l *relayLoop) needsBacklogLease(wasContended bool) bool {
	if l.runCtx.Err() != nil {
		return false
	}
	if l.nextLeaseRenewal == 0 {
		return wasContended
	}
	return l.claimCount >= l.nextLeaseRenewal
}

// claimNext tries at least once, and then until the relay stops.
func (l *relayLoop) claimNext() (b batch) {
	r := l.relay
	if r.unblocked.Swap(false) {
		l.cursor = claimCursor{} // unblocked rows are behind the cursor, and later rows of their keys would wait again
	}
	if r.committed.Swap(false) {
		l.idleDelay = minPollInterval
	}
	limit := r.config.BatchSize
	if errors.Is(r.getLastOutage(), transport.ErrUnavailable) {
		limit = 1 // so that an outage does not rewrite the table
	}
	_ = r.telemetry.Database.Retry(l.runCtx, func() error {
		err := r.promoteIfDue(l.sendCtx)
		if err == nil {
			b, err = r.claim(l.sendCtx, limit, l.hasBacklog, l.cursor)
		}
		return err
	})
	return b
}

func (l *relayLoop) advanceCursor(b batch, isFlowing bool) {
	l.claimCount++
	l.hasBacklog = b.full
	l.cursor = claimCursor{}
	if isFlowing && l.claimCount%rescanInterval != 0 {
		l.cursor = b.last
	}
	if !b.full {
		l.nextLeaseRenewal = 0
	}
}

// waitAfterEmptyClaim keeps the relay from spinning while another has the due rows locked.
func (l *relayLoop) waitAfterEmptyClaim() {
	r := l.relay
	r.signal.Wait(l.runCtx, min(l.idleDelay, max(r.getTimeUntilCheck(), minPollInterval)))
	l.idleDelay = min(2*l.idleDelay, r.getPollInterval())
}

// waitForBacklogLease acquires or renews the lease, or else waits for one interval.
func (l *relayLoop) waitForBacklogLease() relayState {
	r := l.relay
	acquired, err := r.table.acquireBacklogLease(l.runCtx, l.leaseHolder)
	r.telemetry.Database.Observe(l.runCtx, err)
	if acquired || err != nil {
		l.nextLeaseRenewal = l.claimCount + batchesInFlight
		return stateClaiming
	}
	l.cursor = claimCursor{}
	wake.Sleep(l.runCtx, standbyPollInterval)
	return stateStandby
}

// sendHotKeysAsync moves b's hot keys, if any, to a goroutine of their own, if a slot is free.
func (l *relayLoop) sendHotKeysAsync(b *batch) {
	if !l.hotKeySlots.TryAcquire(1) {
		return
	}
	hot := b.splitHotKeys()
	if len(hot.rows) == 0 {
		l.hotKeySlots.Release(1)
		return
	}
	l.tasks.Go(func() {
		defer l.hotKeySlots.Release(1)
		_, _ = l.relay.dispatch(l.sendCtx, hot) // outages are logged, and the rows stay
	})
}

// waitForRows returns once a row is likely to be due, or ctx has ended.
func (r *Relay) waitForRows(ctx context.Context) {
	for !r.committed.Load() {
		delay, err := r.readTimeUntilDue(sqldb.WithBackground(ctx, sqldb.Polling))
		r.telemetry.Database.Observe(ctx, err)
		if err != nil {
			delay = time.Second
		}
		if delay <= 0 || !r.signal.Wait(ctx, delay) {
			return
		}
	}
}

func (r *Relay) retryHeldRows(ctx context.Context) {
	wake.Sleep(ctx, heldRetryInterval)
	wake.Repeat(ctx, func() wake.Interval {
		found, err := r.table.retryHeldRows(sqldb.WithBackground(ctx, sqldb.Maintenance))
		r.telemetry.Database.Observe(ctx, err)
		if found {
			r.NotifyCommitted()
		}
		return wake.Interval{Min: heldRetryInterval, Max: 5 * heldRetryInterval, CostFactor: 10}
	})
}
