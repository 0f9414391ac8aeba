package outboxdb

import (
	"context"
	"fmt"
	"slices"

	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/outbox"
)

var orderedTable = rows.OrderedTable{
	Table: "{outbox}", IsWaiting: isWaiting, Position: "seq",
	SelectWaitingKeys: "SELECT DISTINCT line FROM {outbox} WHERE service = ? AND " + isWaiting,
}

// unblockKeys makes the first rows due on each of the keys whose first row is waiting, and reports whether there was one.
func (o *Table) unblockKeys(ctx context.Context, keyHashes []int64) (bool, error) {
	candidates, err := o.filterWaitingKeys(ctx, keyHashes)
	if err != nil {
		return false, err
	}
	blocked, err := orderedTable.FindBlockedKeys(ctx, o.db, candidates)
	if err != nil || len(blocked) == 0 {
		return false, err
	}
	return true, o.makeHeadRowsDue(ctx, blocked)
}

func (o *Table) makeHeadRowsDue(ctx context.Context, keyHashes []int64) error {
	return o.db.TransactWithIndexHints(ctx, func(ctx context.Context, q sqldb.Querier) error {
		seqs, err := o.selectHeadRowsPerKey(ctx, q, keyHashes)
		if err != nil {
			return err
		}
		return o.updateRows(ctx, q, "UPDATE {outbox} {index:primary} SET due_at = created_at"+truncateToSecondSQL+", hold = NULL WHERE "+isWaiting+" AND seq ", seqs)
	})
}

// selectHeadRowsPerKey returns from one to maxRowsPerKey of the first seqs of each of the sorted keys. Keys with few
// rows share a query.
func (o *Table) selectHeadRowsPerKey(ctx context.Context, q sqldb.Querier, keyHashes []int64) (seqs []int64, err error) {
	for len(keyHashes) > 0 && err == nil {
		chunk := keyHashes[:min(len(keyHashes), maxRowsPerKey)]
		inList, args := o.db.Dialect().InList(chunk)
		var lastKeyHash, seq int64
		rowCount := 0
		err = q.Query(ctx, func(row sqldb.Row) error {
			err := row.Scan(&lastKeyHash, &seq)
			seqs = append(seqs, seq)
			rowCount++
			return err
		}, o.db.SQL(fmt.Sprintf("SELECT line, seq FROM {outbox} {index:key_hash} WHERE line %s ORDER BY line, seq {limit} %d{end_limit}", inList, maxRowsPerKey)), args...)
		if rowCount < maxRowsPerKey {
			lastKeyHash = chunk[len(chunk)-1]
		}
		keyHashes = keyHashes[slices.Index(chunk, lastKeyHash)+1:]
	}
	return seqs, err
}

// filterWaitingKeys drops the keys that have no waiting row, unless so many rows wait that it is quicker to keep all.
func (o *Table) filterWaitingKeys(ctx context.Context, keyHashes []int64) ([]int64, error) {
	const maxRowCount = 256
	if len(keyHashes) == 0 {
		return nil, nil
	}
	var waiting []int64
	err := o.db.Read(ctx, sqldb.Column(&waiting), o.db.SQL(buildSelectInState(outbox.Waiting, "COALESCE(line, 0)", maxRowCount)), o.service)
	if len(waiting) == maxRowCount {
		return keyHashes, err
	}
	return slices.DeleteFunc(slices.Clone(keyHashes), func(keyHash int64) bool { return !slices.Contains(waiting, keyHash) }), err
}
