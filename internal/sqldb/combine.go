package sqldb

import (
	"context"
	"slices"
	"strconv"
	"strings"
)

// RunWithInsert calls work, and unless that fails also runs insert, which is not expanded yet. Where the database
// allows, insert shares the round trip of work's first INSERT.
func (db *DB) RunWithInsert(ctx context.Context, tx Querier, insert Statement, work func(Querier) error) error {
	combined := &combiningQuerier{db: db, tx: tx, pending: &insert}
	if err := work(combined); err != nil || combined.pending == nil {
		return err
	}
	_, err := tx.Exec(ctx, db.SQL(insert.Query), insert.Args...)
	return err
}

type combiningQuerier struct {
	db      *DB
	tx      Querier
	pending *Statement
}

func (q *combiningQuerier) Exec(ctx context.Context, query string, args ...any) (int64, error) {
	query, args = q.combine(query, args)
	return q.tx.Exec(ctx, query, args...)
}

func (q *combiningQuerier) Query(ctx context.Context, each func(Row) error, query string, args ...any) error {
	query, args = q.combine(query, args)
	return q.tx.Query(ctx, each, query, args...)
}

// combine numbers the pending statement's placeholders after those of query.
func (q *combiningQuerier) combine(query string, args []any) (string, []any) {
	if q.pending == nil || !q.db.dialect.WritableCTE || !strings.HasPrefix(query, "INSERT ") {
		return query, args
	}
	insert, parts := q.pending, strings.Split(q.pending.Query, "?")
	for i := 1; i < len(parts); i++ {
		parts[i] = "$" + strconv.Itoa(len(args)+i) + parts[i]
	}
	q.pending = nil
	return "WITH combined AS (" + q.db.SQL(strings.Join(parts, "")) + ") " + query, slices.Concat(args, insert.Args)
}
