package inboxdb

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

// Subqueries for the admin package, in which the table o has the columns service and listener.
const (
	CountParkedOfOwner  = "SELECT COUNT(*) FROM {inbox} {index:due} WHERE service = o.service AND listener = o.listener AND due_at IS NOT NULL"
	CountWaitingOfOwner = "SELECT COUNT(*) FROM {inbox} {index:key_hash} WHERE service = o.service AND listener = o.listener AND " + WaitingCondition
)

// CountDedupeRecords counts the records that have not expired. It may scan the whole table.
func CountDedupeRecords(ctx context.Context, in *Writer) (recordCount int, err error) {
	err = in.db.Read(ctx, sqldb.Into(&recordCount),
		in.db.SQL("SELECT COUNT(*) FROM {inbox} WHERE "+ListenerCondition+" AND expires_at > {now}"), in.service, in.listener)
	return recordCount, err
}

// Move transfers every row from a listener that is not running to another, which may be. A message whose id both have
// is passed to requeue, so that the listener decides whether it is a duplicate or an id conflict.
func Move(ctx context.Context, from, to *Writer, requeue func(context.Context, sqldb.Querier, contracts.Envelope) error) error {
	if err := restoreExpiredFences(ctx, from.db, from.service, time.Minute); err != nil { // a crash leaves them
		return err
	}
	m := mover{from.db, from, to, requeue}
	if err := m.moveUnorderedRows(ctx); err != nil {
		return err
	}
	return m.moveOrderingKeys(ctx)
}

type mover struct {
	db       *sqldb.DB
	from, to *Writer
	requeue  func(context.Context, sqldb.Querier, contracts.Envelope) error
}

// moveUnorderedRows moves deduplication records and messages without an ordering key. It also leaves one row for
// each id that both listeners have.
func (m mover) moveUnorderedRows(ctx context.Context) error {
	for after := []byte{}; ; {
		var rowKeys [][]byte
		err := m.db.TransactWithIndexHints(ctx, func(ctx context.Context, tx sqldb.Querier) error {
			err := tx.Query(ctx, sqldb.Column(&rowKeys), m.db.SQL("SELECT message_key FROM {inbox} {index:primary} WHERE "+ListenerCondition+
				" AND message_key > ? ORDER BY message_key LIMIT 500"), m.from.service, m.from.listener, after)
			if err != nil || len(rowKeys) == 0 {
				return err
			}
			if err := m.deleteDuplicates(ctx, tx, rowKeys); err != nil {
				return err
			}
			source := m.from.buildRowsCondition(rowKeys)
			_, err = tx.Exec(ctx, m.db.SQL("UPDATE {inbox} {index:primary} SET service = ?, listener = ? WHERE line IS NULL AND "+source.Query),
				append([]any{m.to.service, m.to.listener}, source.Args...)...)
			return err
		})
		if err != nil || len(rowKeys) == 0 {
			return err
		}
		after = rowKeys[len(rowKeys)-1]
	}
}

func (in *Writer) buildRowsCondition(rowKeys [][]byte) sqldb.Statement {
	list := in.db.BuildBinaryList(rowKeys)
	return sqldb.Statement{Query: ListenerCondition + " AND message_key " + list.Query, Args: append([]any{in.service, in.listener}, list.Args...)}
}

// deleteDuplicates keeps a deduplication record over a message, and otherwise the old listener's message, which is
// earlier in its key, unless the new listener is running its copy.
func (m mover) deleteDuplicates(ctx context.Context, tx sqldb.Querier, rowKeys [][]byte) error {
	duplicates, err := m.to.selectRowKeys(ctx, tx, "TRUE", rowKeys)
	if err != nil || len(duplicates) == 0 {
		return err
	}
	processed, err := m.from.selectRowKeys(ctx, tx, "expires_at IS NOT NULL", duplicates)
	if err != nil {
		return err
	}
	// A handler whose leased row is deleted cannot commit.
	if err := m.requeueMessages(ctx, tx, m.to, "TRUE", processed); err != nil {
		return err
	}
	if err := m.requeueMessages(ctx, tx, m.to, "claim = 0", duplicates); err != nil {
		return err
	}
	remaining, err := m.to.selectRowKeys(ctx, tx, "TRUE", duplicates)
	if err != nil || len(remaining) == 0 {
		return err
	}
	if err := m.requeueMessages(ctx, tx, m.from, "TRUE", remaining); err != nil {
		return err
	}
	records := m.from.buildRowsCondition(remaining)
	_, err = tx.Exec(ctx, m.db.SQL("DELETE FROM {inbox} WHERE "+records.Query), records.Args...)
	return err
}

// requeueMessages deletes and requeues the given rows that are messages and meet condition.
func (m mover) requeueMessages(ctx context.Context, tx sqldb.Querier, in *Writer, condition string, rowKeys [][]byte) error {
	condition = "expires_at IS NULL AND " + condition
	rowKeys, err := in.selectRowKeys(ctx, tx, condition, rowKeys)
	if err != nil {
		return err
	}
	for _, rowKey := range rowKeys {
		var message contracts.Envelope
		err := tx.Query(ctx, func(row sqldb.Row) (err error) {
			message, err = rows.Scanner()(row)
			return err
		}, m.db.SQL("SELECT message_id, headers, body FROM {inbox} {index:primary} WHERE "+rowCondition), in.service, in.listener, rowKey)
		if err != nil {
			return err
		}
		deletedCount, err := tx.Exec(ctx, m.db.SQL("DELETE FROM {inbox} WHERE "+rowCondition+" AND "+condition), in.service, in.listener, rowKey)
		if err == nil && deletedCount == 1 {
			err = m.requeue(ctx, tx, message)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (in *Writer) selectRowKeys(ctx context.Context, tx sqldb.Querier, condition string, rowKeys [][]byte) (found [][]byte, err error) {
	if len(rowKeys) == 0 {
		return nil, nil
	}
	selected := in.buildRowsCondition(rowKeys)
	err = tx.Query(ctx, sqldb.Column(&found), in.db.SQL("SELECT message_key FROM {inbox} {index:primary} WHERE "+condition+" AND "+selected.Query), selected.Args...)
	return found, err
}

// moveOrderingKeys moves each key's messages in one transaction.
func (m mover) moveOrderingKeys(ctx context.Context) error {
	for keyHash := int64(math.MinInt64); ; {
		var first *contracts.Envelope
		err := m.db.TransactWithIndexHints(ctx, func(ctx context.Context, tx sqldb.Querier) error {
			err := tx.Query(ctx, func(row sqldb.Row) error {
				envelope, err := rows.Scanner(&keyHash)(row)
				first = &envelope
				return err
			}, m.db.SQL("SELECT line, message_id, headers, NULL FROM {inbox} {index:key_hash} WHERE line > ? AND "+ListenerCondition+" ORDER BY line, place LIMIT 1"),
				keyHash, m.from.service, m.from.listener)
			if err != nil || first == nil {
				return err
			}
			return m.moveOrderingKey(ctx, tx, keyHash, *first)
		})
		if err != nil || first == nil {
			return err
		}
	}
}

// moveOrderingKey puts the old listener's messages before the new one's, which then all wait.
func (m mover) moveOrderingKey(ctx context.Context, tx sqldb.Querier, oldKeyHash int64, first contracts.Envelope) error {
	key := first.Headers[contracts.HeaderGroupID]
	keyForms := []string{key, rows.ScopeKey(first)}
	index := slices.IndexFunc(keyForms, func(form string) bool { return m.from.HashKey(form) == oldKeyHash })
	if index < 0 { // a saga instance's messages, whose hash does not depend on the listener
		return m.transferKey(ctx, tx, oldKeyHash, oldKeyHash, 0)
	}
	newKeyHash := m.to.HashKey(keyForms[index])
	_, err := tx.Exec(ctx, m.db.SQL("UPDATE {inbox} {index:key_hash} SET due_at = NULL, claim = 0 WHERE line = ? AND "+ListenerCondition+
		" AND due_at IS NOT NULL AND (claim = 0 OR due_at <= {now})"), newKeyHash, m.to.service, m.to.listener)
	if err != nil {
		return err
	}
	var leasedCount, offset int64
	err = tx.Query(ctx, sqldb.Into(&leasedCount, &offset), m.db.SQL("SELECT COUNT(due_at), COALESCE(MIN(place) - 1 - "+
		"(SELECT MAX(place) FROM {inbox} {index:key_hash} WHERE line = ?), 0) FROM {inbox} {index:key_hash} WHERE line = ?"), oldKeyHash, newKeyHash)
	if err != nil {
		return err
	}
	if leasedCount > 0 {
		return fmt.Errorf("listener %q is handling a message with the key %.255q; run the move again", m.to.listener, key)
	}
	return m.transferKey(ctx, tx, oldKeyHash, newKeyHash, offset)
}

func (m mover) transferKey(ctx context.Context, tx sqldb.Querier, oldKeyHash, newKeyHash, offset int64) error {
	_, err := tx.Exec(ctx, m.db.SQL("UPDATE {inbox} {index:key_hash} SET service = ?, listener = ?, line = ?, place = place + ? WHERE line = ? AND "+ListenerCondition),
		m.to.service, m.to.listener, newKeyHash, offset, oldKeyHash, m.from.service, m.from.listener)
	return err
}
