package inboxdb

import (
	"context"
	"errors"
	"slices"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/bisect"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

// While a message with an ordering key is stored, later ones of that key are stored behind it, with no due_at.

// WaitingCondition selects the rows that wait for an earlier one of their key.
const WaitingCondition = "line IS NOT NULL AND due_at IS NULL"

// HashKey returns the [Entry.KeyHash] for an ordering key.
func (in *Writer) HashKey(key string) int64 { return rows.HashKey(in.service, in.listener, key) }

// ListKeyHashes returns those under which the earlier messages of e's key may be stored.
func (e *Entry) ListKeyHashes() []int64 {
	if e.UnscopedKeyHash == 0 {
		return []int64{e.KeyHash}
	}
	return []int64{e.KeyHash, e.UnscopedKeyHash}
}

// GetLastPositions returns the position of the last stored message of each key that has any.
func (in *Writer) GetLastPositions(ctx context.Context, keyHashes ...int64) (map[int64]int64, error) {
	return rows.PerKeyQuery{Number: "place", Table: "{inbox}", OrderBy: "line DESC, place DESC"}.Run(ctx, in.db, keyHashes)
}

var errDuplicate = errors.New("the inbox has one of the ids")

// Append stores entries of one key behind its stored messages, and reports for each whether it did; if not, the entry
// is a duplicate. They wait until [Writer.UnblockKey].
func (in *Writer) Append(ctx context.Context, entries []Entry) (isFirstDelivery []bool, err error) {
	chunks, err := rows.ChunkByStatementLimit(in.db, entries, func(e Entry) contracts.Envelope { return e.Envelope })
	if err != nil {
		return nil, err
	}
	for _, chunk := range chunks {
		// A replica that was frozen may be storing the same messages at other positions, so each half reads them again.
		err := bisect.Run(chunk, func(part []Entry) (unresolved []Entry, err error) {
			err = in.appendAll(ctx, part)
			isDuplicate := errors.Is(err, errDuplicate)
			switch {
			case isDuplicate && len(part) > 1:
				return part, nil
			case err != nil && !isDuplicate:
				return nil, err
			}
			isFirstDelivery = append(isFirstDelivery, slices.Repeat([]bool{!isDuplicate}, len(part))...)
			return nil, nil
		})
		if err != nil {
			return nil, err
		}
	}
	return isFirstDelivery, nil
}

func (in *Writer) appendAll(ctx context.Context, entries []Entry) error {
	keyHashes := entries[0].ListKeyHashes()
	lastPositions, err := in.GetLastPositions(ctx, keyHashes...)
	if err != nil {
		return err
	}
	keyHash := keyHashes[max(slices.IndexFunc(keyHashes, func(keyHash int64) bool {
		_, isStored := lastPositions[keyHash]
		return isStored
	}), 0)]
	var values []any
	for i, e := range entries {
		values = rows.Values(append(values, lastPositions[keyHash]+1+int64(i), e.getRowKey()), e.Envelope)
	}
	insert := in.buildInsert("claim, reason, line, place, message_key, message_id, headers, body", sqldb.Statement{Query: "0, '', ?", Args: []any{keyHash}}, 5, values)
	return in.db.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error {
		insertedCount, err := tx.Exec(ctx, insert.Query, insert.Args...)
		if err == nil && int(insertedCount) < len(entries) {
			return errDuplicate
		}
		return err
	})
}

// UnblockKey makes a key's first stored message due if it is waiting.
func (in *Writer) UnblockKey(ctx context.Context, keyHash int64) error {
	unblocked, err := unblockKey(ctx, in.db, in.service, keyHash)
	if unblocked {
		in.NotifyDue()
	}
	return err
}

const fromFirstOfKey = "FROM {inbox} {index:key_hash} WHERE line BETWEEN ? AND ? ORDER BY line, place {limit} 1{end_limit}"

func unblockKey(ctx context.Context, db *sqldb.DB, service string, keyHash int64) (bool, error) {
	var listener string
	var rowKey []byte
	var waiting bool
	err := db.Read(ctx, sqldb.Into(&listener, &rowKey, &waiting), db.SQL("SELECT listener, message_key, due_at IS NULL "+fromFirstOfKey), keyHash, keyHash)
	if err != nil || !waiting {
		return false, err
	}
	_, err = db.Exec(ctx, db.SQL("UPDATE {inbox} {index:primary} SET due_at = {now} WHERE "+rowCondition+
		" AND expires_at IS NULL AND due_at IS NULL"), service, listener, rowKey)
	return true, err
}

var orderedTable = rows.OrderedTable{
	Table: "{inbox}", IsWaiting: WaitingCondition, Position: "place",
	SelectWaitingKeys: "SELECT DISTINCT line FROM {inbox} {index:key_hash} WHERE " + WaitingCondition + " AND service = ? ORDER BY line",
}

func recoverBlockedKeys(ctx context.Context, db *sqldb.DB, service string) error {
	_, err := orderedTable.RecoverBlockedKeys(ctx, db, service, func(ctx context.Context, keyHashes []int64) error {
		for _, keyHash := range keyHashes {
			if _, err := unblockKey(ctx, db, service, keyHash); err != nil {
				return err
			}
		}
		return nil
	})
	return err
}
