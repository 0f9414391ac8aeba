package outboxdb

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/transport"
)

// minPollInterval follows a Publish whose commit the relay cannot see.
const minPollInterval = time.Millisecond

// Relay moves committed rows to the broker. Any number can work on one outbox.
type Relay struct {
	table     *Table
	client    transport.Client
	config    outbox.RelayConfig
	telemetry *telemetry.Telemetry

	floor   *rows.FloorTracker
	resends resendBackoff
	signal  wake.Signal
	// These pass events from other goroutines to the loop.
	committed   atomic.Bool
	contended   atomic.Bool // a full batch had many of its keys blocked
	unblocked   atomic.Bool // waiting rows have become due, at their old position in the claim order
	lastPending atomic.Pointer[time.Time]
	lastOutage  atomic.Pointer[error] // why the last send left some message's result unknown, or nil
	// nextCheck is when to read the scheduled messages again, as a time since createdAt.
	nextCheck atomic.Int64
	createdAt time.Time
}

// NewRelay returns a relay that is not yet running.
func NewRelay(table *Table, client transport.Client, config outbox.RelayConfig, telemetry *telemetry.Telemetry) *Relay {
	// The floor is under held rows and those of other services too, which can become due for this one.
	selectFirst := sqldb.Statement{Query: "SELECT seq, created_at FROM {outbox} WHERE seq > ? ORDER BY seq {limit} 1{end_limit}"}
	return &Relay{
		floor: rows.NewFloorTracker(table.db, "{outbox}", selectFirst),
		table: table, client: telemetry.Instrument(client), config: applyDefaults(config), telemetry: telemetry, signal: wake.New(), createdAt: time.Now(),
	}
}

// NotifyCommitted tells the relay that rows have been committed.
func (r *Relay) NotifyCommitted() {
	r.committed.Store(true)
	r.signal.Set()
}

// NotifyPending tells the relay that rows will soon be committed, so that it polls quickly for a while.
func (r *Relay) NotifyPending() {
	now := time.Now()
	if last := r.lastPending.Swap(&now); last == nil || now.Sub(*last) > 8*minPollInterval {
		r.signal.Set()
	}
}

// getPollInterval grows from the minimum to the configured one with the time since the last NotifyPending.
func (r *Relay) getPollInterval() time.Duration {
	if last := r.lastPending.Load(); last != nil {
		return min(max(time.Since(*last)/8, minPollInterval), r.config.PollInterval)
	}
	return r.config.PollInterval
}

// RunOnce sends what is due now, and returns how many messages the broker confirmed.
func (r *Relay) RunOnce(ctx context.Context) (sentCount int, err error) {
	if _, err := r.table.retryHeldRows(ctx); err != nil {
		return 0, err
	}
	for {
		if _, err := r.table.promote(ctx, r.config.BatchSize); err != nil {
			return sentCount, err
		}
		b, err := r.claim(ctx, r.config.BatchSize, true, claimCursor{})
		if err != nil || len(b.rows) == 0 {
			return sentCount, err
		}
		confirmedCount, err := r.dispatch(ctx, b)
		sentCount += confirmedCount
		if err != nil || !b.full && !r.committed.Swap(false) {
			return sentCount, err
		}
	}
}

// getLastOutage returns nil if the last send left no message's result unknown.
func (r *Relay) getLastOutage() error {
	if err := r.lastOutage.Load(); err != nil {
		return *err
	}
	return nil
}
