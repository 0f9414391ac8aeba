package rows

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/millbus/millbus/internal/sqldb"
)

// While any snapshot is open, as under pg_dump, PostgreSQL keeps every deleted row in its indexes, and each scan from
// the head of a queue would read them all. So scans start at a floor, below which there is no row and none can appear.
// A seq becomes the floor only once every transaction that was writing to the table when it was handed out has ended,
// so a late commit is never skipped.

const (
	// The floor is raised once scans have taken raiseAfterScanTime, so that an idle table costs no query.
	raiseAfterScanTime = 20 * time.Millisecond
	slowPollDuration   = 5 * time.Millisecond
	minRaiseInterval   = 100 * time.Millisecond
	// recheckInterval is how soon a poll finds a row below the floor, as after a restore into a running server.
	recheckInterval = 30 * time.Second
)

// Floor is where scans of a table may start. The zero value is its beginning.
type Floor struct {
	// Seq is below that of every row.
	Seq int64
	// CreatedAt is when the first row after Seq was created, or if there was none, when Seq was the last.
	CreatedAt int64

	serverStartTime int64 // after a failover, seqs may be handed out again
	guard           string
}

// BuildBound returns a predicate that holds for a column above value, or on any other server than the floor's.
func (f Floor) BuildBound(column string, value int64) sqldb.Statement {
	if f.guard == "" {
		return sqldb.Statement{Query: "TRUE"}
	}
	return sqldb.Statement{Query: column + " > " + f.guard, Args: []any{f.serverStartTime, value}}
}

// FloorTracker raises the floor of one queue.
type FloorTracker struct {
	db          *sqldb.DB
	table       string
	selectFirst sqldb.Statement

	raiseLock sync.Mutex
	candidate floorCandidate

	mu                    sync.Mutex
	floor                 Floor
	scanTime              time.Duration
	raisedAt, recheckedAt time.Time
}

// floorCandidate is a floor that holds once its writers have ended.
type floorCandidate struct {
	Floor
	writers []string
}

// NewFloorTracker takes a query whose last argument is a seq, and which selects the seq and the creation time of the
// queue's first row above that.
func NewFloorTracker(db *sqldb.DB, table string, selectFirst sqldb.Statement) *FloorTracker {
	return &FloorTracker{db: db, table: table, selectFirst: selectFirst, recheckedAt: time.Now()}
}

// Get returns the current floor.
func (t *FloorTracker) Get() Floor {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.floor
}

// GetForPoll is Get, but returns the zero floor every recheckInterval. Call Verify for a row that it finds.
func (t *FloorTracker) GetForPoll() Floor {
	t.mu.Lock()
	defer t.mu.Unlock()
	if time.Since(t.recheckedAt) < recheckInterval {
		return t.floor
	}
	t.recheckedAt = time.Now()
	return Floor{guard: t.floor.guard}
}

// Verify drops the floor if a row exists that it would hide.
func (t *FloorTracker) Verify(isHidden func(Floor) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if isHidden(t.floor) {
		t.floor = Floor{}
	}
}

// RecordScan adds a scan's duration, and raises the floor if that is due. A failure only leaves scans slower.
func (t *FloorTracker) RecordScan(ctx context.Context, duration time.Duration) {
	if t.db.Dialect().ScanFloor == nil || !t.addScanTime(duration) || !t.raiseLock.TryLock() {
		return
	}
	defer t.raiseLock.Unlock()
	_ = t.raise(ctx)
}

// RecordPoll is RecordScan for a query that an idle service makes too, and so counts only a slow one.
func (t *FloorTracker) RecordPoll(ctx context.Context, duration time.Duration) {
	if duration > slowPollDuration {
		t.RecordScan(ctx, duration)
	}
}

func (t *FloorTracker) addScanTime(duration time.Duration) (isRaiseDue bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.scanTime += duration
	if t.scanTime < raiseAfterScanTime || time.Since(t.raisedAt) < minRaiseInterval {
		return false
	}
	t.scanTime, t.raisedAt = 0, time.Now()
	return true
}

func (t *FloorTracker) raise(ctx context.Context) error {
	latest, err := t.readCandidate(ctx)
	if err != nil {
		return err
	}
	safe := t.candidate
	hasOpenWriter := slices.ContainsFunc(latest.writers, func(writer string) bool { return writer == "" || slices.Contains(safe.writers, writer) })
	switch {
	case len(latest.writers) == 0:
		safe = latest
	case safe.serverStartTime != latest.serverStartTime:
		t.candidate = latest
		return nil
	case hasOpenWriter:
		return nil
	}
	t.candidate = latest

	previous, raised := t.Get(), safe.Floor
	lowerBound := previous.Seq
	if previous.serverStartTime != raised.serverStartTime {
		lowerBound = 0
	}
	err = t.db.Read(ctx, func(row sqldb.Row) error {
		var seq, createdAt int64
		err := row.Scan(&seq, &createdAt)
		raised.Seq, raised.CreatedAt = min(raised.Seq, seq-1), min(raised.CreatedAt, createdAt)
		return err
	}, t.db.SQL(t.selectFirst.Query), append(slices.Clip(t.selectFirst.Args), lowerBound)...)
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil && t.floor == previous {
		t.floor = raised
	}
	return err
}

// readCandidate reads the writers after the sequence, so that they include every open one that has a seq up to it.
func (t *FloorTracker) readCandidate(ctx context.Context) (c floorCandidate, err error) {
	queries, table := t.db.Dialect().ScanFloor, t.db.SQL(t.table)
	c.guard = queries.Guard
	err = t.db.Read(ctx, sqldb.Into(&c.CreatedAt, &c.Seq, &c.serverStartTime), t.db.SQL("SELECT {now}, * FROM ("+queries.SelectSequence+") AS state"), table)
	if err == nil {
		err = t.db.Read(ctx, sqldb.Column(&c.writers), t.db.SQL(queries.SelectWriters), table)
	}
	return c, err
}
