// Package sagadb locks, changes, lists and prunes the rows of saga instances.
package sagadb

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/wake"
)

// Status is a step in an instance's life.
type Status int

const (
	// NotStarted is the status of a row that only holds the lock, and the messages that came before the start.
	NotStarted Status = iota
	// Running is the status of an instance that has started.
	Running
	// Completed is the status of an instance that is kept for late messages.
	Completed
)

var statusNames = []string{"not started", "running", "completed"}

func (s Status) String() string { return statusNames[s] }

// MarshalText implements [encoding.TextMarshaler].
func (s Status) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// Timeout is a pending timeout.
type Timeout struct {
	MessageID string    `json:"message_id"`
	Type      string    `json:"type"`
	DueAt     time.Time `json:"due_at"`
}

// Progress is what Millbus itself keeps of an instance.
type Progress struct {
	// Timeouts are by name.
	Timeouts map[string]Timeout `json:"timeouts,omitempty"`
	// StartTypes are the wire names of the start handlers that have run.
	StartTypes []string `json:"start_types,omitempty"`
	// LastPosition is that of the last message that was parked under [Row.ParkedKey].
	LastPosition int64 `json:"last_position,omitempty"`
}

// Row is an instance that a transaction has locked.
type Row struct {
	Progress
	Status  Status
	Version int
	State   []byte
	// ParkedKey is the inbox's key hash for the instance's parked messages, or 0 if it has none.
	ParkedKey int64
	// Now is the database's time, and UpdatedAt when a handler last ran.
	Now, UpdatedAt time.Time

	key                  []byte
	createdAt, expiresAt int64
	lockToken            int64 // what the lock wrote to the row, or 0
}

// Table is the instances of one saga.
type Table struct {
	DB            *sqldb.DB
	Service, Saga string
	IsMultiTenant bool
}

const rowCondition = " WHERE row_key = ? AND service = ?"

// Lock waits for an instance's lock, and inserts a row that is [NotStarted] if there is none. An error wraps
// [sqldb.ErrConflict] if it may be due to the wait.
func (t Table) Lock(ctx context.Context, tx sqldb.Querier, tenant, id string, isLikelyNew bool) (*Row, error) {
	waitCtx := ctx
	if deadline, ok := ctx.Deadline(); ok { // the handler keeps half of its timeout
		var cancel context.CancelFunc
		waitCtx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
		defer cancel()
	}
	row, err := t.lock(waitCtx, tx, tenant, id, isLikelyNew)
	if err != nil && (waitCtx.Err() != nil || t.DB.Dialect().IsTransient(err)) {
		return nil, fmt.Errorf("%w: waiting for an instance of saga %q: %w", sqldb.ErrConflict, t.Saga, err)
	}
	return row, err
}

func (t Table) lock(ctx context.Context, tx sqldb.Querier, tenant, id string, isLikelyNew bool) (*Row, error) {
	key, err := t.findKey(ctx, tx, tenant, id)
	if err != nil {
		return nil, err
	}
	// On MySQL, a locking read of an absent row would block the inserts of other instances.
	if !isLikelyNew && !t.DB.Dialect().GapLocks {
		if row, err := t.selectLocked(ctx, tx, key); err != nil || row != nil {
			return row, err
		}
	}
	token := rows.NewLeaseToken()
	_, err = tx.Exec(ctx, t.DB.SQL("INSERT INTO {sagas} (row_key, service, saga, saga_id, tenant, lock_token, created_at, updated_at, expires_at) "+
		"VALUES (?, ?, ?, ?, ?, ?, {now}, {now}, {now}) {on_conflict_update} lock_token = ?"), key, t.Service, t.Saga, []byte(id), []byte(tenant), token, token)
	if err != nil {
		return nil, err
	}
	row, err := t.selectLocked(ctx, tx, key)
	if err != nil {
		return nil, err
	}
	row.lockToken = token
	return row, nil
}

// findKey prefers a tenant's instance from before MultiTenant was set.
func (t Table) findKey(ctx context.Context, tx sqldb.Querier, tenant, id string) ([]byte, error) {
	unscoped := []byte(rows.ScopeID(id, t.Saga))
	if !t.IsMultiTenant || tenant == "" {
		return unscoped, nil
	}
	var owners [][]byte
	err := tx.Query(ctx, sqldb.Column(&owners), t.DB.SQL("SELECT tenant FROM {sagas}"+rowCondition), unscoped, t.Service)
	if len(owners) > 0 && string(owners[0]) == tenant {
		return unscoped, err
	}
	return []byte(rows.ScopeID(id, t.Saga, tenant)), err
}

// selectLocked returns nil if there is no row. One that has expired is like a new one, whether or not it is pruned yet.
func (t Table) selectLocked(ctx context.Context, tx sqldb.Querier, key []byte) (row *Row, err error) {
	err = tx.Query(ctx, func(source sqldb.Row) error {
		var now, updatedAt int64
		var progress []byte
		row = &Row{key: key}
		if err := source.Scan(&now, &updatedAt, &row.createdAt, &row.expiresAt, &row.ParkedKey, &row.Status, &row.Version, &progress, &row.State); err != nil {
			return err
		}
		row.Now, row.UpdatedAt = sqldb.ToTime(now), sqldb.ToTime(updatedAt)
		err := decodeProgress(progress, &row.Progress)
		if row.Status != Running && row.expiresAt <= now {
			*row = Row{key: key, ParkedKey: row.ParkedKey, Progress: Progress{LastPosition: row.LastPosition}, Now: row.Now, UpdatedAt: row.Now, createdAt: now}
		}
		return err
	}, t.DB.SQL("SELECT {now}, updated_at, created_at, expires_at, parked_key, status, version, progress, state FROM {sagas}"+rowCondition+" {for_update}"), key, t.Service)
	return row, err
}

func decodeProgress(encoded []byte, progress *Progress) error {
	if len(encoded) == 0 {
		return nil
	}
	return json.Unmarshal(encoded, progress)
}

// SetStatus changes the row's status. lifetime is how long from now it is kept, unless it is running.
func (r *Row) SetStatus(status Status, lifetime time.Duration) {
	r.Status, r.expiresAt = status, 0
	if status != Running {
		r.expiresAt = r.Now.UnixMicro() + lifetime.Microseconds()
	}
}

// Save writes a locked row. It writes nothing, and returns [sqldb.ErrTxEnded], if a handler has rolled tx back.
func (t Table) Save(ctx context.Context, tx sqldb.Querier, row *Row) error {
	progress, err := json.Marshal(row.Progress)
	if err == nil {
		err = t.DB.CheckSize(len(row.State) + len(progress))
	}
	update := sqldb.Statement{
		Query: "UPDATE {sagas} SET updated_at = ?, created_at = ?, expires_at = ?, parked_key = ?, status = ?, version = ?, progress = ?, state = ?, lock_token = 0" + rowCondition,
		Args:  []any{row.UpdatedAt.UnixMicro(), row.createdAt, row.expiresAt, row.ParkedKey, int(row.Status), row.Version, progress, append([]byte{}, row.State...), row.key, t.Service},
	}
	if row.lockToken != 0 { // a rollback undoes the token, which avoids the round trips of RequireTx on MySQL
		update = update.And(sqldb.Statement{Query: "lock_token = ?", Args: []any{row.lockToken}})
	} else if err == nil {
		tx, err = t.DB.RequireTx(ctx, tx)
	}
	if err != nil {
		return err
	}
	updatedCount, err := tx.Exec(ctx, t.DB.SQL(update.Query), update.Args...)
	if err == nil && updatedCount == 0 {
		return sqldb.ErrTxEnded
	}
	return err
}

// Prune deletes expired instances until ctx ends.
func (t Table) Prune(ctx context.Context, monitor *outage.Monitor) {
	wake.Repeat(ctx, func() (next wake.Interval) {
		next.Min = time.Minute
		for _, status := range []Status{NotStarted, Completed} {
			where := sqldb.Statement{Query: "service = ? AND saga = ? AND status = ? AND expires_at < {now}", Args: []any{t.Service, t.Saga, int(status)}}
			interval, err := t.DB.Prune(ctx, "{sagas}", where, "expires_at", time.Minute)
			monitor.Observe(ctx, err)
			if interval.Min < next.Min {
				next = interval
			}
		}
		return next
	})
}
