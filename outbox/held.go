package outbox

import (
	"context"
	"slices"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/stored"
)

// Retry makes held messages due again, and returns how many it found.
func (o *Outbox) Retry(ctx context.Context, seqs ...int64) (int, error) {
	return o.updateServiceRows(ctx, "UPDATE {outbox} {index:primary} SET due_at = created_at, lease_end = CASE WHEN claim = 0 THEN 0 ELSE lease_end END, "+
		"hold = NULL, reason = NULL WHERE "+stored.IsHeld, seqs)
}

// Discard deletes held messages, and returns how many it found.
func (o *Outbox) Discard(ctx context.Context, seqs ...int64) (int, error) {
	return o.deleteServiceRows(ctx, "{outbox}", stored.IsHeld, seqs)
}

func (o *Outbox) deleteServiceRows(ctx context.Context, table, condition string, seqs []int64) (int, error) {
	var deletedCount int64
	err := o.db.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) (err error) {
		deletedCount, err = o.db.Delete(ctx, q, table, seqs, condition+" AND service = ?", o.service)
		return err
	})
	return int(deletedCount), err
}

// updateServiceRows runs a statement that ends in a condition on the given rows of this service.
func (o *Outbox) updateServiceRows(ctx context.Context, statement string, seqs []int64) (total int, err error) {
	for chunk := range slices.Chunk(seqs, 1000) {
		inList, args := o.db.Dialect().InList(chunk)
		rowCount, err := o.db.Exec(ctx, o.db.SQL(statement+" AND service = ? AND seq "+inList), append([]any{o.service}, args...)...)
		total += int(rowCount)
		if err != nil {
			return total, err
		}
	}
	return total, nil
}
