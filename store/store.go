// Package store is the interface between Millbus and a SQL database.
// Programs pick one of its sub-packages, whose constructor fixes the transaction type:
//
//	postgres.New(db)      // handlers get a *sqlx.Tx
//	postgres.NewSQL(db)   // a *sql.Tx
//	postgres.NewPgx(pool) // a pgx.Tx
package store

import (
	"github.com/millbus/millbus/internal/sqldb"
)

// Store is a database whose transactions have the type Tx.
type Store[Tx any] struct {
	*DB
	handle[Tx]
}

type handle[Tx any] = sqldb.Handle[Tx]

var (
	// ErrInterrupted marks a transaction that failed for a reason outside its own work: it could not
	// begin, it lost its connection, the server became read-only, or SQLite was busy. If it was
	// committing, it may have committed.
	ErrInterrupted = sqldb.ErrInterrupted
	// ErrTxEnded means that a transaction was committed, rolled back or aborted by the callback that it was
	// passed to.
	ErrTxEnded = sqldb.ErrTxEnded
	// ErrConflict means that one of Millbus's statements met a change that is newer than the transaction's
	// snapshot. Roll back and run the transaction again. A handler that returns it uses no attempt.
	ErrConflict = sqldb.ErrConflict
	// ErrUnstorable means that the database can never hold a message.
	ErrUnstorable = sqldb.ErrUnstorable
	// ErrSchemaBehind means that the database lacks a migration that this program needs.
	ErrSchemaBehind = sqldb.ErrSchemaBehind
)

// New is the constructor that the sub-packages share. Programs call theirs.
func New[Tx any](dialect sqldb.Dialect, driver sqldb.Driver[Tx], options ...Option) *Store[Tx] {
	settings := sqldb.Settings{Prefix: "millbus_"}
	for _, option := range options {
		option(&settings)
	}
	return wrap(sqldb.New(dialect, driver, settings))
}

func wrap[Tx any](s *sqldb.Store[Tx]) *Store[Tx] { return &Store[Tx]{(*DB)(s.DB), sqldb.NewHandle(s)} }
