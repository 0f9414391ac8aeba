package consume

import (
	"slices"

	"github.com/millbus/millbus/internal/sqldb"
)

// RowSource is a [Source] whose deliveries are rows, which a handler's transaction on the same database can delete.
type RowSource interface {
	// BuildDelete reports false if the rows are not in db.
	BuildDelete(db *sqldb.DB, tags []uint64) (sqldb.Statement, bool)
	// MarkDeleted lets the rows' acks skip the database.
	MarkDeleted(tags []uint64)
}

// BuildRowDelete returns the statement that deletes the rows of some deliveries, and a function to call once that has
// committed. The function is nil unless they are all rows in db, from one source. An acknowledger may be nil.
func BuildRowDelete(db *sqldb.DB, acknowledgers []*Acknowledger) (_ sqldb.Statement, markDeleted func()) {
	first := acknowledgers[0]
	if first == nil || first.batcher == nil {
		return sqldb.Statement{}, nil
	}
	source, isRowSource := first.batcher.source.(RowSource)
	if !isRowSource || slices.ContainsFunc(acknowledgers, func(a *Acknowledger) bool { return a == nil || a.batcher != first.batcher }) {
		return sqldb.Statement{}, nil
	}
	tags := make([]uint64, len(acknowledgers))
	for i, a := range acknowledgers {
		tags[i] = a.tag
	}
	statement, isInDB := source.BuildDelete(db, tags)
	if !isInDB {
		return sqldb.Statement{}, nil
	}
	return statement, func() { source.MarkDeleted(tags) }
}
