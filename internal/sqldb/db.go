package sqldb

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jmoiron/sqlx"
	"golang.org/x/sync/semaphore"

	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/wake"
)

// internalQueryTimeout bounds Millbus's own statements, so that an unresponsive connection is noticed.
const internalQueryTimeout = 10 * time.Second

var tableNames = []string{
	"outbox", "scheduled", "inbox", "dead_letters", "listeners", "heartbeats", "relay_leases", "pauses", "rate_limits", "global_slots",
	"timers", "schedules", "sagas", "replies", "history", "queues", "temporary_queues", "exchanges", "bindings", "messages", "schema",
}

// ErrUnstorable means that the database can never hold a message.
var ErrUnstorable = errors.New("the database cannot hold the message")

// DB is the part of a [Store] that does not depend on the transaction type. It runs Millbus's internal
// queries, each under a timeout.
type DB struct {
	pool          Pool
	readCommitted func(context.Context, func(context.Context, Querier) error) error
	dialect       *Dialect
	settings      Settings
	macros        *strings.Replacer
	server        atomic.Pointer[serverState]
	virtualClock  atomic.Pointer[wake.Clock]
	lastReadOnly  atomic.Pointer[time.Time]
	// writeLock queues this process's writes in order. SQLite's own wait polls, and can starve a writer.
	writeLock       *semaphore.Weighted
	backgroundLocks map[Background]*semaphore.Weighted
}

func newDB(pool Pool, dialect Dialect, settings Settings) *DB {
	db := &DB{
		pool: pool, dialect: &dialect, settings: settings, writeLock: semaphore.NewWeighted(1),
		backgroundLocks: map[Background]*semaphore.Weighted{Polling: semaphore.NewWeighted(1), Maintenance: semaphore.NewWeighted(1)},
	}
	var macros []string
	for macro, phrase := range defaultMacros {
		if override, ok := dialect.Macros[macro]; ok {
			phrase = override
		}
		macros = append(macros, macro, phrase)
	}
	macros = append(macros, "{system_now}", dialect.Macros["{now}"])
	db.macros = strings.NewReplacer(macros...)
	db.server.Store(db.newServerState(Server{MaxStatementBytes: 1 << 29}))
	return db
}

// Validate returns the configuration errors in the store's settings. It does no I/O.
func (db *DB) Validate() error {
	if db.pool == nil {
		return errors.New("the database handle is nil")
	}
	return db.settings.validate()
}

// PoolSize returns how many transactions can be open at once, or 0 for no limit.
func (db *DB) PoolSize() int {
	if db.dialect.SingleWriter {
		return 1
	}
	return db.pool.Size()
}

// PoolKey returns a value that is equal for stores on the same pool.
func (db *DB) PoolKey() any { return db.pool }

// SharesTables reports whether a transaction on db can reach other's tables under db's names for them.
func (db *DB) SharesTables(other *DB) bool {
	return db.pool == other.pool && db.settings.Prefix == other.settings.Prefix && db.settings.Schema == other.settings.Schema
}

// Listen is [Notifications.Listen] on this database, whose dialect must have it.
func (db *DB) Listen(ctx context.Context, onReady func(), onPayload func(string)) error {
	return db.dialect.Notifications.Listen(ctx, db.pool, onReady, onPayload)
}

// Dialect returns what is particular to this database.
func (db *DB) Dialect() *Dialect { return db.dialect }

// Quote quotes each dot-separated part of an identifier.
func (db *DB) Quote(name string) string {
	return strings.ReplaceAll(db.quoteIdentifier(name), ".", db.dialect.Quote+"."+db.dialect.Quote)
}

func (db *DB) quoteIdentifier(name string) string {
	quote := db.dialect.Quote
	return quote + strings.ReplaceAll(name, quote, quote+quote) + quote
}

// SQL expands a query's placeholders, the dialect's macros, and tables such as {outbox}.
func (db *DB) SQL(query string) string {
	server := db.server.Load()
	expand := func(query string) string {
		return server.tables.Replace(sqlx.Rebind(db.dialect.Placeholders, db.macros.Replace(query)))
	}
	if clock := db.virtualClock.Load(); clock != nil {
		return expand(strings.ReplaceAll(query, "{now}", fmt.Sprint((*clock).Now().UnixMicro())))
	}
	if expanded, ok := server.expanded.Load(query); ok {
		return expanded.(string)
	}
	expanded := expand(query)
	// Queries that hold a list have too many forms to cache.
	if !strings.Contains(query, "IN (") && !strings.Contains(query, "),(") {
		server.expanded.Store(query, expanded)
	}
	return expanded
}

// SetVirtualClock makes {now} a time on clock, for bustest. {system_now} stays the database's.
func (db *DB) SetVirtualClock(clock wake.Clock) { db.virtualClock.Store(&clock) }

// MaxStatementBytes returns the most data that one statement can carry.
func (db *DB) MaxStatementBytes() int { return db.server.Load().MaxStatementBytes }

// CheckSize returns [ErrUnstorable] if no statement can carry a row of this size.
func (db *DB) CheckSize(rowBytes int) error {
	if limit := db.MaxStatementBytes(); rowBytes > limit {
		return fmt.Errorf("%w: it is %d bytes, and a statement carries %d", ErrUnstorable, rowBytes, limit)
	}
	return nil
}

// RequireTx returns the querier for Millbus's statements in tx. It, or they, fail with [ErrTxEnded] if tx has ended
// without the driver's knowledge, so that a statement would commit by itself.
func (db *DB) RequireTx(ctx context.Context, tx Querier) (Querier, error) {
	if err := db.InspectOnce(ctx); err != nil {
		return nil, fmt.Errorf("a bus that has not started needs a free connection to locate its tables: %w", err)
	}
	return db.dialect.RequireTx(ctx, tx)
}

// Ping returns an error if the database does not answer.
func (db *DB) Ping(ctx context.Context) error {
	return db.Read(WithBackground(ctx, Polling), func(Row) error { return nil }, "SELECT 1")
}

// Read runs a query that changes and locks nothing.
func (db *DB) Read(ctx context.Context, each func(Row) error, query string, args ...any) error {
	ctx, release, err := db.beginInternal(ctx)
	if err != nil {
		return err
	}
	defer release()
	if db.server.Load().NeedsExplicitIsolation {
		return db.readCommitted(ctx, func(ctx context.Context, q Querier) error { return q.Query(ctx, each, query, args...) })
	}
	return db.pool.Query(ctx, each, query, args...)
}

// RunStatements runs statements that need not commit together. They take no gap locks.
func (db *DB) RunStatements(ctx context.Context, work func(context.Context, Querier) error) error {
	if db.dialect.GapLocks || db.server.Load().NeedsExplicitIsolation {
		return db.Transact(ctx, work)
	}
	return db.runInternal(ctx, func(ctx context.Context) error { return work(ctx, db.pool) })
}

// Exec is [DB.RunStatements] for one statement. It returns the number of rows changed.
func (db *DB) Exec(ctx context.Context, query string, args ...any) (changed int64, err error) {
	err = db.RunStatements(ctx, func(ctx context.Context, q Querier) (err error) {
		changed, err = q.Exec(ctx, query, args...)
		return err
	})
	if err != nil {
		return 0, err // the statement may have run, and its commit failed
	}
	return changed, nil
}

// Delete deletes through q those of a table's rows that have one of the seqs and meet a condition. It waits for
// no other row, and returns how many it deleted.
func (db *DB) Delete(ctx context.Context, q Querier, table string, seqs []int64, condition string, args ...any) (int64, error) {
	if len(seqs) == 0 {
		return 0, nil
	}
	statement := db.BuildDelete(table, seqs, condition, args...)
	return q.Exec(ctx, db.SQL(statement.Query), statement.Args...)
}

// BuildDelete returns the statement of [DB.Delete], not yet expanded. It ends in condition.
func (db *DB) BuildDelete(table string, seqs []int64, condition string, args ...any) (statement Statement) {
	switch {
	case len(seqs) == 1: // PostgreSQL would plan a list again for each call
		statement = Statement{"DELETE FROM " + table + " WHERE seq = ?", []any{seqs[0]}}
	case db.dialect.DeleteBySeq != nil:
		statement = db.dialect.DeleteBySeq(table, seqs)
	default:
		statement.Query, statement.Args = db.dialect.InList(seqs)
		statement.Query = "DELETE FROM " + table + " WHERE seq " + statement.Query
	}
	return Statement{statement.Query + " AND " + condition, append(statement.Args, args...)}
}

const pruneBatchSize = 1000

// Prune deletes a batch of a table's rows that meet a condition, in the order of an index. It returns the delay until the next
// call: interval, or while there are more rows, as long as this batch took.
func (db *DB) Prune(ctx context.Context, table string, where Statement, orderBy string, interval time.Duration) (wake.Interval, error) {
	var deletedCount int64
	err := db.TransactWithIndexHints(WithBackground(ctx, Maintenance), func(ctx context.Context, q Querier) (err error) {
		deletedCount, err = q.Exec(ctx, db.SQL(db.dialect.DeleteFirst(table, where.Query, orderBy, pruneBatchSize)), where.Args...)
		return err
	})
	if deletedCount == pruneBatchSize {
		return wake.Interval{Max: interval, CostFactor: 1}, err
	}
	return wake.Interval{Min: interval}, err
}

// PruneExpired deletes the rows of a table whose expires_at has passed, until ctx ends.
func (db *DB) PruneExpired(ctx context.Context, table string, interval time.Duration, monitor *outage.Monitor) {
	wake.Repeat(ctx, func() wake.Interval {
		delay, err := db.Prune(ctx, table, Statement{Query: "expires_at < {now}"}, "expires_at", interval)
		monitor.Observe(ctx, err)
		return delay
	})
}

// Transact runs statements in one transaction. They take no gap locks.
func (db *DB) Transact(ctx context.Context, work func(context.Context, Querier) error) error {
	return db.runInternal(ctx, func(ctx context.Context) error { return db.readCommitted(ctx, work) })
}

// TransactWithIndexHints is [DB.Transact] for statements on many rows of a table that grows and shrinks quickly.
func (db *DB) TransactWithIndexHints(ctx context.Context, work func(context.Context, Querier) error) error {
	return db.Transact(ctx, func(ctx context.Context, q Querier) error {
		if err := execScript(ctx, q, db.dialect.UseIndexes); err != nil {
			return err
		}
		return work(ctx, q)
	})
}

func (db *DB) runInternal(ctx context.Context, work func(context.Context) error) error {
	unlock, err := db.lockForWrite(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	ctx, release, err := db.beginInternal(ctx)
	if err != nil {
		return err
	}
	defer release()
	err = work(ctx)
	if err == nil {
		return nil
	}
	switch db.dialect.Classify(err) {
	case Unstorable:
		return fmt.Errorf("%w: %w", ErrUnstorable, err)
	case ReadOnly:
		db.discardReadOnlyConnections(ctx)
	default:
	}
	return err
}

// beginInternal applies the timeout, and makes background work of one kind share one connection.
func (db *DB) beginInternal(ctx context.Context) (_ context.Context, release func(), err error) {
	lock := db.backgroundLocks[GetBackground(ctx)]
	ctx, cancel := context.WithTimeout(ctx, internalQueryTimeout)
	if lock == nil || db.dialect.SingleWriter {
		return ctx, cancel, nil
	}
	if err := lock.Acquire(ctx, 1); err != nil {
		cancel()
		return nil, nil, err
	}
	return ctx, func() {
		lock.Release(1)
		cancel()
	}, nil
}

// lockForWrite returns an unlock function that may be called more than once.
func (db *DB) lockForWrite(ctx context.Context) (unlock func(), err error) {
	if !db.dialect.SingleWriter {
		return func() {}, nil
	}
	if err := db.writeLock.Acquire(ctx, 1); err != nil {
		return nil, fmt.Errorf("%w: waiting for the write lock: %w", ErrInterrupted, err)
	}
	return sync.OnceFunc(func() { db.writeLock.Release(1) }), nil
}
