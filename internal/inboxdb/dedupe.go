package inboxdb

import (
	"context"
	"encoding/binary"
	"hash/crc32"
	"maps"
	"slices"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

// fingerprint holds checksums of a message's type and body. A deduplication record keeps it in the column headers,
// followed by a hash of its tenant if it has one. NULL matches any message.
type fingerprint [8]byte

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func newFingerprint(messageType string, body []byte) (f fingerprint) {
	binary.BigEndian.PutUint32(f[:4], crc32.Checksum([]byte(messageType), castagnoli))
	binary.BigEndian.PutUint32(f[4:], crc32.Checksum(body, castagnoli))
	return f
}

func (f fingerprint) hasSameType(other fingerprint) bool { return [4]byte(f[:4]) == [4]byte(other[:4]) }

func (e *Entry) getFingerprint() []byte {
	f := newFingerprint(e.Type(), e.Body)
	if tenant := e.Tenant(); tenant != "" {
		return binary.BigEndian.AppendUint64(f[:], uint64(rows.HashKey(tenant)))
	}
	return f[:]
}

// Recording records in a transaction that entries are processed.
type Recording struct {
	// Statement is the first that [Recording.Run] runs.
	Statement sqldb.FirstStatement
	// AreRowsDeleted is set by Run if it has deleted the entries' rows from their queue.
	AreRowsDeleted bool

	complete func(ctx context.Context, tx sqldb.Querier, rowCount int64) (isFirstDelivery []bool, err error)
}

// Run reports for each entry whether its record is this transaction's; if not, the entry is a duplicate. It waits for
// any other open transaction that has recorded the same id.
func (r *Recording) Run(ctx context.Context, tx sqldb.Querier) (isFirstDelivery []bool, err error) {
	rowCount, err := r.Statement.Exec(ctx, tx)
	if err != nil {
		return nil, err
	}
	return r.complete(ctx, tx, rowCount)
}

// NewRecording returns records that are kept for retention. A leased entry must come alone. deleteRows, unless it is
// zero, deletes the entries from a queue on this database, and ends in a condition. It runs only if no entry is a
// duplicate, which may yet need a dead letter.
func (in *Writer) NewRecording(retention time.Duration, deleteRows sqldb.Statement, entries ...Entry) *Recording {
	e := &entries[0]
	if !e.IsLeased() {
		return in.newInsertRecording(retention, rows.NewLeaseToken(), deleteRows, entries)
	}
	r := &Recording{complete: func(_ context.Context, _ sqldb.Querier, rowCount int64) ([]bool, error) {
		return []bool{rowCount == 1}, nil
	}}
	r.Statement.Query = in.db.SQL("UPDATE {inbox} SET expires_at = " + buildExpiry(retention) + ", headers = ?, due_at = NULL, claim = 0, line = NULL, " +
		"reason = NULL, message_id = NULL, body = NULL WHERE " + leasedRowCondition)
	r.Statement.Args = in.appendLeasedRowArgs(e, retention.Microseconds(), e.getFingerprint())
	return r
}

// RecordProcessed runs a recording that deletes no rows.
func (in *Writer) RecordProcessed(ctx context.Context, tx sqldb.Querier, retention time.Duration, entries ...Entry) (isFirstDelivery []bool, err error) {
	return in.NewRecording(retention, sqldb.Statement{}, entries...).Run(ctx, tx)
}

// buildExpiry takes the retention as an argument. A long one is rounded up by about a second, since PostgreSQL's index
// stores equal values once.
func buildExpiry(retention time.Duration) string {
	if retention < time.Hour {
		return "{now} + ?"
	}
	return "({now} + ?) | 1048575"
}

func (in *Writer) newInsertRecording(retention time.Duration, token int64, deleteRows sqldb.Statement, entries []Entry) *Recording {
	firstIndex := make(map[string]int, len(entries))
	for i := range slices.Backward(entries) {
		firstIndex[entries[i].GetRowKey()] = i
	}
	keys := slices.Sorted(maps.Keys(firstIndex)) // in one order, so that two batches with common keys cannot deadlock
	values := make([]any, 0, 2*len(keys))
	for _, key := range keys {
		values = append(values, []byte(key), entries[firstIndex[key]].getFingerprint())
	}
	statement := in.buildUnexpandedInsert("claim, expires_at, message_key, headers",
		sqldb.Statement{Query: "?, " + buildExpiry(retention), Args: []any{token, retention.Microseconds()}}, 2, values)
	isCombined := deleteRows.Query != "" && in.db.Dialect().WritableCTE
	if isCombined {
		statement = sqldb.Statement{
			Query: "WITH inserted AS (" + statement.Query + " RETURNING 1) " + deleteRows.Query + " AND (SELECT COUNT(*) FROM inserted) = ?",
			Args:  append(slices.Concat(statement.Args, deleteRows.Args), int64(len(entries))),
		}
	}
	r := &Recording{}
	r.Statement.Query, r.Statement.Args = in.db.SQL(statement.Query), statement.Args
	r.complete = func(ctx context.Context, tx sqldb.Querier, rowCount int64) (isFirstDelivery []bool, err error) {
		switch {
		case int(rowCount) == len(entries) && deleteRows.Query != "":
			if !isCombined {
				rowCount, err = tx.Exec(ctx, in.db.SQL(deleteRows.Query), deleteRows.Args...)
			}
			r.AreRowsDeleted = int(rowCount) == len(entries)
		case int(rowCount) == len(keys):
		case rowCount == 0 && !isCombined:
			keys = nil
		default:
			keys, err = in.selectInsertedKeys(ctx, tx, token, keys)
		}
		isFirstDelivery = make([]bool, len(entries))
		for _, key := range keys {
			isFirstDelivery[firstIndex[key]] = true
		}
		return isFirstDelivery, err
	}
	return r
}

func (in *Writer) selectInsertedKeys(ctx context.Context, tx sqldb.Querier, token int64, keys []string) (inserted []string, err error) {
	binaryKeys := make([][]byte, len(keys))
	for i, key := range keys {
		binaryKeys[i] = []byte(key)
	}
	list := in.db.BuildBinaryList(binaryKeys)
	err = tx.Query(ctx, func(row sqldb.Row) error {
		var key []byte
		err := row.Scan(&key)
		inserted = append(inserted, string(key))
		return err
	}, in.db.SQL("SELECT message_key FROM {inbox} {index:primary} WHERE "+ListenerCondition+" AND claim = ? AND message_key "+list.Query),
		append([]any{in.service, in.listener, token}, list.Args...)...)
	return inserted, err
}

// Match is how a message compares with the one that the inbox has under the same id.
type Match int

// The results of [Writer.CompareDuplicate].
const (
	SameMessage Match = iota
	DifferentBody
	DifferentType
	NoRow // the other message was pruned or dead-lettered meanwhile
)

// storedMessage is what a row shows of its message.
type storedMessage struct {
	fingerprint []byte // as from getFingerprint, or empty
	isProcessed bool
}

// selectStored returns the rows that exist, by key. It loads no body unless withBody is set, so that only a
// fingerprint's tenant is valid.
func (in *Writer) selectStored(ctx context.Context, rowKeys [][]byte, withBody bool) (map[string]storedMessage, error) {
	bodyColumn := "NULL"
	if withBody {
		bodyColumn = "body"
	}
	found, selected := map[string]storedMessage{}, in.buildRowsCondition(rowKeys)
	return found, in.db.Read(ctx, func(row sqldb.Row) error {
		var rowKey []byte
		var stored storedMessage
		parked, err := rows.Scanner(&rowKey, &stored.isProcessed, &stored.fingerprint)(row)
		if !stored.isProcessed {
			stored.fingerprint = (&Entry{Envelope: parked}).getFingerprint()
		}
		found[string(rowKey)] = stored
		return err
	}, in.db.SQL("SELECT message_key, expires_at IS NOT NULL, headers, message_id, headers, "+bodyColumn+" FROM {inbox} {index:primary} WHERE "+selected.Query), selected.Args...)
}

// CompareDuplicate compares e with the message that has its id, and reports whether that is processed, or else parked.
// aliases are other names for e's type.
func (in *Writer) CompareDuplicate(ctx context.Context, e *Entry, aliases []string) (_ Match, isProcessed bool, err error) {
	found, err := in.selectStored(ctx, [][]byte{e.getRowKey()}, true)
	stored, exists := found[e.GetRowKey()]
	if err != nil || !exists {
		return NoRow, false, err
	}
	return compareFingerprint(e.Envelope, aliases, stored.fingerprint), stored.isProcessed, nil
}

func compareFingerprint(e contracts.Envelope, aliases []string, stored []byte) Match {
	if len(stored) < len(fingerprint{}) {
		return SameMessage
	}
	for _, name := range append([]string{e.Type()}, aliases...) {
		switch own := newFingerprint(name, e.Body); {
		case own == fingerprint(stored):
			return SameMessage
		case own.hasSameType(fingerprint(stored)) && e.Headers[contracts.HeaderContentEncoding] != "": // encryption never gives the same bytes
			return SameMessage
		case own.hasSameType(fingerprint(stored)):
			return DifferentBody
		}
	}
	return DifferentType
}

// Remove leaves no row for e once tx commits, so that its id can run again. It reports false if the id is meanwhile
// processed or parked elsewhere.
func (in *Writer) Remove(ctx context.Context, tx sqldb.Querier, e Entry) (bool, error) {
	if !e.IsLeased() {
		// Inserting a row proves that there is no other, and keeps other transactions out until tx ends.
		e.leaseToken = rows.NewLeaseToken()
		inserted, err := in.newInsertRecording(0, e.leaseToken, sqldb.Statement{}, []Entry{e}).Run(ctx, tx)
		if err != nil || !inserted[0] {
			return false, err
		}
	}
	deletedCount, err := tx.Exec(ctx, in.db.SQL("DELETE FROM {inbox} WHERE "+leasedRowCondition), in.appendLeasedRowArgs(&e)...)
	return deletedCount == 1, err
}
