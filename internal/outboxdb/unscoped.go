package outboxdb

import (
	"context"
	"maps"
	"slices"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

func (o *Table) hashUnscopedKey(e contracts.Envelope) int64 {
	return rows.HashKey(o.service, e.Headers[contracts.HeaderGroupID])
}

// joinUnscopedKeys keeps rows that were written before MultiTenant was set ahead of their key. It gives each claimed row
// that has such a predecessor the predecessor's key hash, and returns those rows. Call it after the check for predecessors
// under the scoped hash, since an earlier row may be changing its hash meanwhile.
func (o *Table) joinUnscopedKeys(ctx context.Context, leaseToken int64, claimed []*row) (joined []*row, err error) {
	scopedRows := map[int64][]*row{} // by unscoped hash
	for _, r := range claimed {
		if r.keyHash == 0 {
			continue
		}
		if keyHash := o.hashUnscopedKey(r.Envelope); keyHash != r.keyHash {
			scopedRows[keyHash] = append(scopedRows[keyHash], r)
		}
	}
	firstSeqs, err := rows.PerKeyQuery{Number: "seq", Table: "{outbox}", OrderBy: "line, seq"}.Run(ctx, o.db, slices.Collect(maps.Keys(scopedRows)))
	if err != nil {
		return nil, err
	}
	for keyHash, firstSeq := range firstSeqs {
		var seqs []int64
		for _, r := range scopedRows[keyHash] {
			if r.seq > firstSeq {
				r.keyHash, joined, seqs = keyHash, append(joined, r), append(seqs, r.seq)
			}
		}
		err := o.db.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) error {
			return o.updateRows(ctx, q, "UPDATE {outbox} {index:primary} SET line = ? WHERE claim = ? AND seq ", seqs, keyHash, leaseToken)
		})
		if err != nil {
			return nil, err
		}
	}
	return joined, nil
}
