package flow

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/transaction"
)

const activePauses = " FROM {pauses} WHERE service = ? AND (ends_at IS NULL OR ends_at > {now})"

// PauseTable stores a service's pauses, and applies them to the gates of this process.
type PauseTable struct {
	DB      *sqldb.DB
	Service string
	// Gates are by listener. An operator's tool has none.
	Gates map[string]*Gate

	refreshLock sync.Mutex
	checksum    atomic.Int64 // of the pauses that the gates have
}

// Read returns the pauses by listener.
func (t *PauseTable) Read(ctx context.Context) (map[string]*Pause, error) {
	pauses, _, err := t.read(ctx)
	return pauses, err
}

func (t *PauseTable) read(ctx context.Context) (pauses map[string]*Pause, checksum int64, err error) {
	pauses = map[string]*Pause{}
	err = t.DB.Read(ctx, func(row sqldb.Row) error {
		var listener string
		var reason []byte
		var version, pausedAt, endsAt int64
		err := row.Scan(&listener, &reason, &version, &pausedAt, &endsAt)
		pause := &Pause{Reason: string(reason), PausedAt: time.UnixMicro(pausedAt).UTC()}
		if endsAt != 0 {
			pause.EndsAt = time.UnixMicro(endsAt).UTC()
		}
		pauses[listener], checksum = pause, checksum+version
		return err
	}, t.DB.SQL("SELECT listener, reason, version, paused_at, COALESCE(ends_at, 0)"+activePauses), t.Service)
	return pauses, checksum, err
}

// Refresh applies the stored pauses to the gates.
func (t *PauseTable) Refresh(ctx context.Context) error {
	if len(t.Gates) == 0 {
		return nil
	}
	t.refreshLock.Lock()
	defer t.refreshLock.Unlock()
	pauses, checksum, err := t.read(ctx)
	if err != nil {
		return err
	}
	t.checksum.Store(checksum)
	for listener, gate := range t.Gates {
		gate.setPause(pauses[listener])
	}
	return nil
}

// BuildChecksumQuery selects a number that changes when a pause begins or ends. It is a subquery of the inbox's poll,
// so that an idle service makes no round trip for pauses.
func (t *PauseTable) BuildChecksumQuery() sqldb.Statement {
	return sqldb.Statement{Query: "SELECT COALESCE(SUM(version), 0)" + activePauses, Args: []any{t.Service}}
}

// ApplyChecksum refreshes the gates unless they agree with the result of [PauseTable.BuildChecksumQuery].
func (t *PauseTable) ApplyChecksum(ctx context.Context, checksum int64) error {
	if checksum == t.checksum.Load() {
		return nil
	}
	return t.Refresh(ctx)
}

// GetControl returns the [Control] of one listener.
func (t *PauseTable) GetControl(listener string) Control { return storedPause{t, listener} }

type storedPause struct {
	table    *PauseTable
	listener string
}

func (p storedPause) Pause(ctx context.Context, reason string, duration time.Duration) error {
	db := p.table.DB
	var micros any // NULL, and so is the sum
	if duration > 0 {
		micros = duration.Microseconds()
	}
	args := []any{1 + rand.Int64N(1<<40), micros, []byte(reason), p.table.Service, p.listener}
	return p.change(ctx, func(ctx context.Context, tx sqldb.Querier) error {
		rowCount, err := tx.Exec(ctx, db.SQL("UPDATE {pauses} SET version = ?, paused_at = {now}, ends_at = {now} + ?, reason = ? WHERE "+listenerCondition), args...)
		if err == nil && rowCount == 0 {
			_, err = tx.Exec(ctx, db.SQL("{insert_ignore} {pauses} (version, paused_at, ends_at, reason, service, listener) "+
				"VALUES (?, {now}, {now} + ?, ?, ?, ?) {on_conflict_do_nothing}"), args...)
		}
		return err
	})
}

func (p storedPause) Resume(ctx context.Context) (wasPaused bool, err error) {
	err = p.change(ctx, func(ctx context.Context, tx sqldb.Querier) error {
		deletedCount, err := tx.Exec(ctx, p.table.DB.SQL("DELETE"+activePauses+" AND listener = ?"), p.table.Service, p.listener)
		wasPaused = deletedCount > 0
		return err
	})
	return wasPaused, err
}

func (p storedPause) change(ctx context.Context, work func(context.Context, sqldb.Querier) error) error {
	db := p.table.DB
	if db.Dialect().SingleWriter && transaction.FromContext(ctx, db) != nil {
		return errors.New("a listener on SQLite cannot be paused or resumed inside a transaction, which holds the write lock")
	}
	if err := db.Transact(ctx, work); err != nil {
		return err
	}
	return p.table.Refresh(ctx)
}

// MovePause gives a renamed listener its pause, unless the new name has one.
func MovePause(ctx context.Context, db *sqldb.DB, fromService, fromListener, toService, toListener string) error {
	_, err := db.Exec(ctx, db.SQL("{insert_ignore} {pauses} (service, listener, version, paused_at, ends_at, reason) SELECT ?, ?, version, paused_at, ends_at, reason"+
		activePauses+" AND listener = ? {on_conflict_do_nothing}"), toService, toListener, fromService, fromListener)
	return err
}
