package rows

import (
	"context"
	"slices"

	"github.com/millbus/millbus/internal/sqldb"
)

// Update changes the rows whose seq a locking query selects.
type Update struct {
	// Table has the columns seq and size.
	Table string
	// Set is the list of assignments, and Where narrows the rows to a prefix of the table's primary key, or is TRUE.
	Set, Where sqldb.Statement
	SelectSeqs sqldb.Statement
	// Columns are read from each changed row.
	Columns string
}

// Run needs q to be a transaction unless the dialect has UpdateReturning. It is for leases, so its transaction need not
// wait for the disk: a lease that a crash undoes is like one that expired.
func (u Update) Run(ctx context.Context, db *sqldb.DB, q sqldb.Querier, each func(sqldb.Row) error) error {
	update := "UPDATE " + u.Table + " {index:primary} SET " + u.Set.Query + " WHERE " + u.Where.Query + " AND seq "
	if db.Dialect().UpdateReturning {
		return q.Query(ctx, each, db.SQL(update+"{in_subquery} ("+u.SelectSeqs.Query+"){end_in_subquery} {async_commit} RETURNING "+u.Columns),
			slices.Concat(u.Set.Args, u.Where.Args, u.SelectSeqs.Args)...)
	}
	var seqs []int64
	if err := q.Query(ctx, sqldb.Column(&seqs), db.SQL(u.SelectSeqs.Query), u.SelectSeqs.Args...); err != nil || len(seqs) == 0 {
		return err
	}
	inList, args := db.Dialect().InList(seqs)
	if _, err := q.Exec(ctx, db.SQL(update+inList), slices.Concat(u.Set.Args, u.Where.Args, args)...); err != nil {
		return err
	}
	return q.Query(ctx, each, db.SQL("SELECT "+u.Columns+" FROM "+u.Table+" {index:primary} WHERE seq "+inList), args...)
}
