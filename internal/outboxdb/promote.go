package outboxdb

import (
	"context"
	"fmt"
	"slices"

	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

// Messages for later have a table of their own, so that however many there are, they cost the others nothing.
// A relay moves each into the outbox when it is due, and only then does it join the order of its key.

// promote moves up to limit due messages into the outbox. It reports whether there were any.
func (o *Table) promote(ctx context.Context, limit int) (bool, error) {
	var seqs []int64
	err := o.db.TransactWithIndexHints(ctx, func(ctx context.Context, q sqldb.Querier) (err error) {
		if seqs, err = o.lockDue(ctx, q, limit); err != nil || len(seqs) == 0 {
			return err
		}
		inList, args := o.db.Dialect().InList(seqs)
		_, err = q.Exec(ctx, o.db.SQL("INSERT INTO {outbox} (created_at, due_at, "+messageColumns+") SELECT {now}, {now}, "+messageColumns+
			" FROM {scheduled} AS s {index:primary} WHERE seq "+inList+" ORDER BY s.due_at + 0, seq"), args...) // "+ 0" keeps planners off the due index
		if err == nil {
			_, err = o.db.Delete(ctx, q, "{scheduled}", seqs, "TRUE")
		}
		if err == nil {
			err = o.pruneTimers(ctx, q, limit)
		}
		return err
	})
	return len(seqs) > 0, err
}

// lockDue locks the first due rows. It leaves out those that another has locked, and the rest of their keys.
func (o *Table) lockDue(ctx context.Context, q sqldb.Querier, limit int) (seqs []int64, err error) {
	var due, keyHashes []int64
	bytes := 0
	err = q.Query(ctx, func(row sqldb.Row) error {
		var seq, keyHash int64
		var size int
		err := row.Scan(&seq, &keyHash, &size)
		if bytes < rows.BatchBytes {
			due, keyHashes, bytes = append(due, seq), append(keyHashes, keyHash), bytes+size
		}
		return err
	}, o.db.SQL(fmt.Sprintf("SELECT seq, COALESCE(line, 0), size FROM {scheduled} {index:due} "+
		"WHERE service = ? AND due_at <= {now} ORDER BY due_at, seq {limit} %d{end_limit}", limit)), o.service)
	if err != nil || len(due) == 0 {
		return nil, err
	}
	var locked []int64
	inList, args := o.db.Dialect().InList(due)
	err = q.Query(ctx, sqldb.Column(&locked), o.db.SQL("SELECT seq FROM {scheduled} {index:primary} WHERE seq "+inList+" ORDER BY seq {skip_locked}"), args...)
	blocked := map[int64]bool{}
	for i, seq := range due {
		if _, isLocked := slices.BinarySearch(locked, seq); !isLocked {
			blocked[keyHashes[i]] = keyHashes[i] != 0
		} else if !blocked[keyHashes[i]] {
			seqs = append(seqs, seq)
		}
	}
	return seqs, err
}
