package inboxdb

import (
	"context"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/wake"
)

const (
	// pollInterval is how soon a message that another process parked is noticed.
	pollInterval = time.Second
	// stallTimeout is how long a listener's first due message may stay unclaimed before it counts as stalled.
	stallTimeout = 30 * time.Second
	// listenersPerQuery keeps a poll within every database's limit on columns.
	listenersPerQuery = 500

	pruneInterval = time.Minute
)

// NotifyDue makes [Writer.DispatchDue] read the table now.
func (in *Writer) NotifyDue() { in.dueSignal.Set() }

// DispatchDue sends parked messages to workers as they come due, until ctx ends. It makes no query while none is
// parked, and relies on a [Poller] for those that other processes park. Call [Writer.EndDispatch] for each. It calls
// onNoneDue whenever it finds none.
func (in *Writer) DispatchDue(ctx context.Context, limit int, monitor *outage.Monitor, workers chan<- DueEntry, onNoneDue func()) {
	for delay := time.Duration(0); in.dueSignal.Wait(ctx, delay); {
		entries, err := in.listClaimable(sqldb.WithBackground(ctx, sqldb.Polling), limit)
		monitor.Observe(ctx, err)
		if err == nil && (len(entries) == 0 || entries[0].dueIn > 0) {
			onNoneDue()
		}
		delay = math.MaxInt64
		for _, entry := range entries {
			if entry.dueIn > 0 {
				delay = entry.dueIn
				break
			}
			if _, dispatched := in.dispatched.LoadOrStore(entry.rowKey, true); dispatched {
				continue
			}
			select {
			case workers <- entry:
			case <-ctx.Done():
				return
			}
		}
	}
}

// listClaimable lists the due messages before any other.
func (in *Writer) listClaimable(ctx context.Context, limit int) (entries []DueEntry, err error) {
	if in.hasTypeParked.Load() {
		if entries, err = in.listDue(ctx, in.buildOwnTypesCondition(), limit); err != nil {
			return nil, err
		}
	}
	timed, err := in.listDue(ctx, isNotTypeParked, limit)
	return append(entries, timed...), err
}

// EndDispatch lets an entry be dispatched again.
func (in *Writer) EndDispatch(entry DueEntry) { in.dispatched.Delete(entry.rowKey) }

// Poller does the periodic work on a service's part of the inbox. Its cost does not grow with the listeners.
type Poller struct {
	DB      *sqldb.DB
	Service string
	Writers []*Writer
	Monitor *outage.Monitor
	// Lease and Retention are the bus's InboxLease and DedupeRetention.
	Lease, Retention time.Duration
	// HasOrderedListener makes recovery of blocked keys more frequent. A listener that was ordered may have left some.
	HasOrderedListener bool
	// Watcher is nil if there is none.
	Watcher Watcher

	mu             sync.Mutex
	overdue        map[string]overdueRow // by listener
	unhandledTypes map[string]string     // likewise
}

// Watcher adds a subquery to each poll, and gets its result.
type Watcher interface {
	BuildChecksumQuery() sqldb.Statement
	ApplyChecksum(ctx context.Context, checksum int64) error
}

// overdueRow is a listener's first due row, and when a poll first found it due.
type overdueRow struct {
	dueAt int64
	since time.Time
}

// Run polls, recovers blocked keys and prunes deduplication records until ctx ends.
func (p *Poller) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	maintenanceCtx := sqldb.WithBackground(ctx, sqldb.Maintenance)
	tasks.Go(func() { wake.Repeat(ctx, func() wake.Interval { return p.prune(maintenanceCtx) }) })
	tasks.Go(func() { wake.Repeat(ctx, func() wake.Interval { return p.recoverKeys(maintenanceCtx) }) })
	for wake.Sleep(ctx, pollInterval) {
		p.Monitor.Observe(ctx, p.Poll(sqldb.WithBackground(ctx, sqldb.Polling)))
	}
}

// ListStalledListeners returns the listeners on which a due message has not been claimed for stallTimeout.
func (p *Poller) ListStalledListeners() (listeners []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for listener, row := range p.overdue {
		if time.Since(row.since) > stallTimeout {
			listeners = append(listeners, listener)
		}
	}
	slices.Sort(listeners)
	return listeners
}

// GetUnhandledType returns a listener's [Writer.FindUnhandledType] as of the last poll.
func (p *Poller) GetUnhandledType(listener string) string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.unhandledTypes[listener]
}

// Poll wakes the writers that have messages to dispatch.
func (p *Poller) Poll(ctx context.Context) error {
	overdue, unhandledTypes := map[string]overdueRow{}, map[string]string{}
	fences := newFenceWriter(p.DB, p.Service)
	for writers := range slices.Chunk(append([]*Writer{fences}, p.Writers...), listenersPerQuery) {
		now, dueTimes, err := p.selectDueTimes(ctx, writers)
		if err != nil {
			return err
		}
		for i, writer := range writers {
			hasTypeParked := dueTimes[i].last >= firstTypeSlot
			writer.hasTypeParked.Store(hasTypeParked)
			if dueTimes[i].first <= now+pollInterval.Microseconds() || hasTypeParked {
				writer.NotifyDue()
			}
			if hasTypeParked {
				if unhandledTypes[writer.listener], err = writer.releaseUnhandled(ctx); err != nil {
					return err
				}
			}
			if dueTimes[i].first <= now {
				overdue[writer.listener] = overdueRow{dueTimes[i].first, time.Now()}
			}
		}
	}
	_, hasExpiredFence := overdue[fenceListener]
	delete(overdue, fenceListener)
	p.setProblems(overdue, unhandledTypes)
	if hasExpiredFence {
		return restoreExpiredFences(ctx, p.DB, p.Service, p.Lease)
	}
	return nil
}

func (p *Poller) setProblems(overdue map[string]overdueRow, unhandledTypes map[string]string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for listener, previous := range p.overdue {
		if row, ok := overdue[listener]; ok && row.dueAt == previous.dueAt {
			overdue[listener] = previous
		}
	}
	p.overdue, p.unhandledTypes = overdue, unhandledTypes
}

// dueRange is the due_at of a listener's first and last parked messages, or math.MaxInt64 and 0 if it has none.
type dueRange struct{ first, last int64 }

func (p *Poller) selectDueTimes(ctx context.Context, writers []*Writer) (now int64, dueTimes []dueRange, err error) {
	const selectDueAt = ", COALESCE((SELECT due_at FROM {inbox} {index:due} WHERE " + ListenerCondition + " AND due_at IS NOT NULL ORDER BY due_at "
	const selectRange = selectDueAt + "LIMIT 1), 9223372036854775807)" + selectDueAt + "DESC LIMIT 1), 0)"
	watched := sqldb.Statement{Query: "0"}
	if p.Watcher != nil {
		watched = p.Watcher.BuildChecksumQuery()
	}
	var checksum int64
	dueTimes = make([]dueRange, len(writers))
	columns, args := []any{&now, &checksum}, watched.Args
	for i, writer := range writers {
		columns = append(columns, &dueTimes[i].first, &dueTimes[i].last)
		args = append(args, p.Service, writer.listener, p.Service, writer.listener)
	}
	err = p.DB.Read(ctx, sqldb.Into(columns...), p.DB.SQL("SELECT {now}, ("+watched.Query+")"+strings.Repeat(selectRange, len(writers))), args...)
	if err == nil && p.Watcher != nil {
		err = p.Watcher.ApplyChecksum(ctx, checksum)
	}
	return now, dueTimes, err
}

func (p *Poller) recoverKeys(ctx context.Context) wake.Interval {
	err := recoverBlockedKeys(ctx, p.DB, p.Service)
	p.Monitor.Observe(ctx, err)
	if p.HasOrderedListener || err != nil {
		return wake.Interval{Min: min(p.Lease, time.Minute), Max: time.Minute, CostFactor: 20}
	}
	return wake.Interval{Min: time.Minute}
}

// prune also deletes the expired deduplication records of other services, which may be retired.
func (p *Poller) prune(ctx context.Context) wake.Interval {
	interval, err := p.DB.Prune(ctx, "{inbox}", sqldb.Statement{Query: "expires_at < {now}"}, "expires_at", min(pruneInterval, p.Retention))
	p.Monitor.Observe(ctx, err)
	return interval
}
