package sqldb

import (
	"context"
	"database/sql"
)

// Driver adapts one transaction type.
type Driver[Tx any] interface {
	Begin(ctx context.Context, options TxOptions) (Transaction[Tx], error)
	// Querier returns equal values for the same transaction.
	Querier(tx Tx) Querier
	// Pool returns equal values for the same pool, and nil if the user's handle is nil.
	Pool() Pool
}

// Pool runs statements outside any transaction.
type Pool interface {
	Querier
	// Size returns the maximum number of open connections, or 0 for no limit.
	Size() int
	Acquire(ctx context.Context) (Connection, error)
	// AcquireIdle takes every connection that is open and unused.
	AcquireIdle(ctx context.Context) []Connection
}

// Connection is one connection that was taken from a [Pool].
type Connection interface {
	Querier
	// Discard makes the pool close the connection. Release must still be called.
	Discard()
	// Raw calls use with the driver's own connection.
	Raw(use func(driverConn any) error) error
	Release()
}

// TxOptions describe a transaction to begin.
type TxOptions struct {
	Isolation sql.IsolationLevel
	// Internal is set if only Millbus's statements will run in it, so that it needs no guard against misuse.
	Internal bool
	// First, if set, is the transaction's first statement, which a driver may send together with BEGIN.
	First *FirstStatement
}

// FirstStatement is a statement that has run already if its transaction's driver can pipeline it with BEGIN.
type FirstStatement struct {
	Statement
	hasRun   bool
	rowCount int64
}

// SetResult is for the driver that ran the statement.
func (s *FirstStatement) SetResult(rowCount int64) { s.hasRun, s.rowCount = true, rowCount }

// Exec runs the statement in tx unless it has run, and returns the number of rows that it changed.
func (s *FirstStatement) Exec(ctx context.Context, tx Querier) (int64, error) {
	if s.hasRun {
		return s.rowCount, nil
	}
	return tx.Exec(ctx, s.Query, s.Args...)
}

// Transaction is an open transaction, which holds its connection until Release.
type Transaction[Tx any] interface {
	// Connection can run statements once the transaction has ended.
	Connection
	Tx() Tx
	// Commit fails if other code has ended the transaction.
	Commit(ctx context.Context) error
	// Rollback undoes what is not committed, and reports whether the connection still works.
	Rollback(ctx context.Context) (connected bool)
	// Abort frees the connection while another goroutine may still use the transaction, whose context has ended.
	Abort()
}

// Querier runs statements in a transaction of any type.
type Querier interface {
	// Exec returns the number of rows that the statement changed.
	Exec(ctx context.Context, query string, args ...any) (int64, error)
	// Query calls each for every row.
	Query(ctx context.Context, each func(Row) error, query string, args ...any) error
}

// Statement is a query and its arguments.
type Statement struct {
	Query string
	Args  []any
}
