package sqldb

import (
	"context"
	"sync"
	"time"

	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/wake"
)

// After a switchover the old primary may stay up as a read-only server. Its connections still work, so no pool
// closes them. A connection that is in use at one check is found by a later one, during failoverCheckPeriod.
const (
	failoverCheckPeriod   = time.Minute
	writableCheckInterval = 2500 * time.Millisecond
)

// CheckWritable returns an error unless the database accepts writes. It makes the pool close its connections to
// a read-only server, so that new ones can reach the primary.
func (db *DB) CheckWritable(ctx context.Context) error {
	if db.dialect.SingleWriter {
		return db.Ping(ctx) // a write would wait for the lock, and a file does not fail over
	}
	ctx, release, err := db.beginInternal(ctx)
	if err != nil {
		return err
	}
	defer release()
	conn, err := db.pool.Acquire(ctx)
	if err != nil {
		return err
	}
	err = db.checkConnection(ctx, conn)
	conn.Release()
	if last := db.lastReadOnly.Load(); last != nil && time.Since(*last) < failoverCheckPeriod {
		db.discardReadOnlyConnections(ctx)
	}
	return err
}

// checkConnection runs a write that matches no row, and discards conn if the server refuses it as read-only.
func (db *DB) checkConnection(ctx context.Context, conn Connection) error {
	_, err := conn.Exec(ctx, db.SQL("UPDATE {listeners} SET listener = listener WHERE FALSE"))
	if err != nil && db.dialect.Classify(err) == ReadOnly {
		conn.Discard()
		db.lastReadOnly.Store(new(time.Now()))
	}
	return err
}

func (db *DB) discardReadOnlyConnections(ctx context.Context) {
	var checks sync.WaitGroup
	for _, conn := range db.pool.AcquireIdle(ctx) {
		checks.Go(func() {
			defer conn.Release()
			_ = db.checkConnection(ctx, conn) // the pool closes a connection that is broken in any other way
		})
	}
	checks.Wait()
}

// MonitorWritable calls [DB.CheckWritable] every few seconds until ctx ends. It notices a switchover that only the
// program's own statements have met.
func (db *DB) MonitorWritable(ctx context.Context, monitor *outage.Monitor) {
	ctx = WithBackground(ctx, Polling)
	for !db.dialect.SingleWriter && wake.Sleep(ctx, writableCheckInterval) {
		_ = monitor.Retry(ctx, func() error { return db.CheckWritable(ctx) }) // fails only when ctx ends
	}
}
