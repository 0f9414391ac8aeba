package store

import (
	"context"
	"database/sql"

	"github.com/millbus/millbus/internal/sqldb"
)

// Adapter describes a transaction type of your own, Tx, that wraps a store's type Inner: a unit of work,
// or an ORM's handle. The two may be the same type.
type Adapter[Tx, Inner any] struct {
	// Wrap runs after BEGIN, in each transaction that the bus opens for a handler or for InTx. It may run
	// statements, as for row-level security. The context that it returns is the handler's, and must derive
	// from ctx. An error counts as the handler's.
	Wrap func(ctx context.Context, inner Inner) (context.Context, Tx, error)
	// Unwrap returns the transaction inside tx, or nil if there is none.
	Unwrap func(tx Tx) Inner
}

// Adapt returns a store on the same database, whose handlers and Publish take a Tx.
func Adapt[Tx, Inner any](inner *Store[Inner], adapter Adapter[Tx, Inner]) *Store[Tx] {
	return wrap(sqldb.Adapt(sqldb.Unwrap(inner), adapter.Wrap, adapter.Unwrap))
}

// BegunBy is [Adapt] for a library that must begin its transactions itself. begin takes a connection from
// the store's pool and begins on it. Millbus commits, and closes any connection that begin returns.
func BegunBy[Tx any](inner *Store[*sql.Tx], begin func(context.Context, *sql.TxOptions) (*sql.Conn, Tx, error), unwrap func(Tx) *sql.Tx) *Store[Tx] {
	return wrap(sqldb.BegunBy(sqldb.Unwrap(inner), begin, unwrap))
}
