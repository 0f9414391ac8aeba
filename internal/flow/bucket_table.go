package flow

import (
	"context"

	"github.com/millbus/millbus/internal/sqldb"
)

const listenerCondition = "service = ? AND listener = ?"

// Listener identifies a listener's rows.
type Listener struct {
	DB            *sqldb.DB
	Service, Name string
}

// TableBuckets are the limits that all replicas share.
type TableBuckets Listener

// update is a compare-and-swap, so a denial writes nothing and no lock is held between statements.
func (t TableBuckets) update(ctx context.Context, keyHash int64, change func(int64, *bucket)) error {
	const rowCondition = listenerCondition + " AND key_hash = ?"
	for {
		var now int64
		var stored bucket
		err := t.DB.Read(ctx, sqldb.Into(&now, &stored.nextAt, &stored.queuedUntil),
			t.DB.SQL("SELECT {now}, COALESCE(MAX(next_at), 0), COALESCE(MAX(queued_until), 0) FROM {rate_limits} WHERE "+rowCondition), t.Service, t.Name, keyHash)
		if err != nil {
			return err
		}
		changed := stored
		change(now, &changed)
		if changed == stored {
			return nil
		}
		query := "{insert_ignore} {rate_limits} (next_at, queued_until, service, listener, key_hash) VALUES (?, ?, ?, ?, ?) {on_conflict_do_nothing}"
		args := []any{changed.nextAt, changed.queuedUntil, t.Service, t.Name, keyHash}
		if stored != (bucket{}) {
			query = "UPDATE {rate_limits} SET next_at = ?, queued_until = ? WHERE " + rowCondition + " AND next_at = ? AND queued_until = ? {async_commit}"
			args = append(args, stored.nextAt, stored.queuedUntil)
		}
		rowCount, err := t.DB.Exec(ctx, t.DB.SQL(query), args...)
		if err != nil || rowCount == 1 {
			return err
		}
	}
}

// Prune implements [Buckets].
func (t TableBuckets) Prune(ctx context.Context) error {
	const batchSize = 1000
	query := t.DB.Dialect().DeleteFirst("{rate_limits}", listenerCondition+" AND next_at < {now} AND queued_until < {now}", "key_hash", batchSize)
	for {
		deletedCount, err := t.DB.Exec(sqldb.WithBackground(ctx, sqldb.Maintenance), t.DB.SQL(query), t.Service, t.Name)
		if deletedCount < batchSize {
			return err
		}
	}
}
