package outboxdb

import (
	"context"
	"slices"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/sqldb"
)

// A named timer has a row with the id of its latest message. Whoever sets or cancels the timer locks that row first, so
// one name never has two pending messages.

const timerCondition = "row_key = ? AND service = ?"

// replaceTimer cancels a name's pending message, and records the message that will be stored in its place.
func (o *Writer) replaceTimer(ctx context.Context, tx sqldb.Querier, name string, due sqldb.Statement, stored contracts.Envelope) error {
	rowKey, _, err := o.cancelTimerMessage(ctx, tx, stored.Tenant(), name)
	if err != nil {
		return err
	}
	_, err = tx.Exec(ctx, o.db.SQL("UPDATE {timers} SET due_at = "+due.Query+", message_id = ? WHERE "+timerCondition),
		append(slices.Clip(due.Args), []byte(stored.ID), rowKey, o.service)...)
	return err
}

func (o *Writer) removeTimer(ctx context.Context, tx sqldb.Querier, tenant, name string) (cancelled bool, err error) {
	rowKey, cancelled, err := o.cancelTimerMessage(ctx, tx, tenant, name)
	if err == nil {
		_, err = tx.Exec(ctx, o.db.SQL("DELETE FROM {timers} WHERE "+timerCondition), rowKey, o.service)
	}
	return cancelled, err
}

// cancelTimerMessage leaves the name's row locked, and inserts it if it is missing: a lock on an absent row would be a
// gap lock on MySQL, and none on PostgreSQL.
func (o *Writer) cancelTimerMessage(ctx context.Context, tx sqldb.Querier, tenant, name string) (rowKey []byte, cancelled bool, err error) {
	const selectID = "SELECT message_id FROM {timers} WHERE " + timerCondition
	rowKey = []byte(o.scopeID(tenant, name))
	_, err = tx.Exec(ctx, o.db.SQL("INSERT INTO {timers} (row_key, service, message_id, due_at) VALUES (?, ?, ?, 0) {on_conflict_update} service = ?"), rowKey, o.service, []byte{}, o.service)
	var id []byte
	if err == nil {
		err = tx.Query(ctx, sqldb.Into(&id), o.db.SQL(selectID+" {locking_read}"), rowKey, o.service)
	}
	if err == nil && len(id) == 0 && o.IsMultiTenant {
		err = tx.Query(ctx, sqldb.Into(&id), o.db.SQL(selectID), []byte(name), o.service) // a timer from before that setting
	}
	if err == nil && len(id) > 0 {
		cancelled, err = o.cancelRows(ctx, tx, tenant, string(id))
	}
	return rowKey, cancelled, err
}

// pruneTimers deletes rows whose messages are due, and so can no longer be cancelled.
func (o *Table) pruneTimers(ctx context.Context, q sqldb.Querier, limit int) error {
	var rowKeys [][]byte
	err := q.Query(ctx, sqldb.Column(&rowKeys), o.db.SQL("SELECT row_key FROM {timers} {index:due} WHERE due_at <= {now} AND service = ? ORDER BY due_at LIMIT ? {skip_locked}"), o.service, limit)
	if err != nil || len(rowKeys) == 0 {
		return err
	}
	chunkSize := limit
	if o.db.Dialect().GapLocks {
		chunkSize = 1 // given a list, MySQL may scan the table and wait for other rows
	}
	for chunk := range slices.Chunk(rowKeys, chunkSize) {
		list := o.db.BuildBinaryList(chunk)
		if _, err := q.Exec(ctx, o.db.SQL("DELETE FROM {timers} WHERE service = ? AND row_key "+list.Query), append([]any{o.service}, list.Args...)...); err != nil {
			return err
		}
	}
	return nil
}
