package flow

import (
	"context"
	"sync"
	"time"

	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/wake"
)

const (
	// slotPollInterval is how often a process with waiting attempts looks for a free slot.
	slotPollInterval = 100 * time.Millisecond
	// A process reuses a slot for up to maxSlotTenure, so that other replicas get theirs too, and releases one that
	// has been unused for slotIdleTimeout.
	maxSlotTenure      = 2 * time.Second
	slotIdleTimeout    = 50 * time.Millisecond
	slotReleaseTimeout = time.Second
)

// GlobalSlots limits a listener's concurrent handlers over all replicas, by leasing one of a fixed number of rows for each.
type GlobalSlots struct {
	listener Listener
	limit    int
	lease    time.Duration
	monitor  *outage.Monitor

	lifetime  context.Context
	available chan func() // each function returns its slot
	pollTurn  wake.Signal // taken by the one goroutine that reads the table
	holders   sync.WaitGroup
}

// NewGlobalSlots returns a limiter whose leases end with ctx.
func NewGlobalSlots(ctx context.Context, listener Listener, limit int, lease time.Duration, monitor *outage.Monitor) *GlobalSlots {
	g := &GlobalSlots{listener: listener, limit: limit, lease: lease, monitor: monitor, lifetime: ctx, available: make(chan func()), pollTurn: wake.New()}
	g.pollTurn.Set()
	return g
}

// Acquire waits for a slot. release must be called once.
func (g *GlobalSlots) Acquire(ctx context.Context) (release func(), err error) {
	for {
		select {
		case release := <-g.available:
			return release, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-g.pollTurn:
		}
		holder := rows.NewLeaseToken()
		leased, err := g.leaseSlot(ctx, holder)
		g.monitor.Observe(ctx, err)
		if !leased {
			time.AfterFunc(slotPollInterval, g.pollTurn.Set)
			continue
		}
		g.pollTurn.Set()
		returned := wake.New()
		g.holders.Go(func() { g.holdSlot(holder, returned) })
		return returned.Set, nil
	}
}

// Wait returns once every slot has been released, which follows the end of the limiter's context.
func (g *GlobalSlots) Wait() { g.holders.Wait() }

func (g *GlobalSlots) leaseSlot(ctx context.Context, holder int64) (bool, error) {
	isLeased, hasExpired := map[int64]bool{}, false
	err := g.listener.DB.Read(ctx, func(row sqldb.Row) error {
		var slot int64
		var isExpired bool
		err := row.Scan(&slot, &isExpired)
		if !isExpired {
			isLeased[slot] = true
		}
		hasExpired = hasExpired || isExpired
		return err
	}, g.listener.DB.SQL("SELECT slot, expires_at <= {system_now} FROM {global_slots} WHERE "+listenerCondition), g.listener.Service, g.listener.Name)
	if err == nil && hasExpired {
		_, err = g.exec(ctx, "DELETE FROM {global_slots} WHERE expires_at <= {system_now} AND "+listenerCondition)
	}
	if err != nil || len(isLeased) >= g.limit {
		return false, err
	}
	slot := int64(0)
	for isLeased[slot] {
		slot++
	}
	return g.exec(ctx, "{insert_ignore} {global_slots} (slot, holder, expires_at, service, listener) VALUES (?, ?, {system_now} + ?, ?, ?) {on_conflict_do_nothing}",
		slot, holder, g.lease.Microseconds())
}

// exec appends the service and the listener to args, and reports whether a row changed.
func (g *GlobalSlots) exec(ctx context.Context, query string, args ...any) (bool, error) {
	rowCount, err := g.listener.DB.Exec(ctx, g.listener.DB.SQL(query), append(args, g.listener.Service, g.listener.Name)...)
	return rowCount > 0, err
}

// holdSlot renews a slot that is in use, and passes it on within the process until its tenure ends.
func (g *GlobalSlots) holdSlot(holder int64, returned wake.Signal) {
	stopRenewal := wake.StartRenewal(g.lifetime, g.lease, func(ctx context.Context) {
		_, err := g.exec(ctx, "UPDATE {global_slots} SET expires_at = {system_now} + ? WHERE holder = ? AND "+listenerCondition, g.lease.Microseconds(), holder)
		g.monitor.Observe(ctx, err)
	})
	for deadline := time.Now().Add(min(maxSlotTenure, g.lease/2)); g.passOn(returned, deadline); {
	}
	stopRenewal()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(g.lifetime), slotReleaseTimeout)
	defer cancel()
	_, _ = g.exec(ctx, "DELETE FROM {global_slots} WHERE holder = ? AND "+listenerCondition, holder) // or else the lease expires
}

// passOn waits until a slot is returned, and reports whether another attempt has taken it.
func (g *GlobalSlots) passOn(returned wake.Signal, deadline time.Time) bool {
	select {
	case <-returned:
	case <-g.lifetime.Done():
		return false
	}
	if time.Now().After(deadline) {
		select {
		case <-g.pollTurn: // so that this process does not lease it again before any other has looked
			time.AfterFunc(slotPollInterval, g.pollTurn.Set)
		default:
		}
		return false
	}
	select {
	case g.available <- returned.Set:
		return true
	case <-time.After(slotIdleTimeout):
		return false
	}
}
