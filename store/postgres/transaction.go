package postgres

import (
	"context"
	"database/sql"
	"io"

	"github.com/jackc/pgx/v5"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/store"
)

// A connection's status, as the server reports it.
const (
	statusIdle          = 'I'
	statusInTransaction = 'T'
)

// checkOpen catches a ROLLBACK sent as a statement, after which COMMIT would succeed and commit nothing.
func checkOpen(conn *pgx.Conn) error {
	if conn.PgConn().TxStatus() != statusInTransaction {
		return store.ErrTxEnded
	}
	return nil
}

// pgxConnProvider is a database/sql connection that is not wrapped, as for tracing.
type pgxConnProvider interface{ Conn() *pgx.Conn }

func checkOpenOnSQL(_ context.Context, conn *sql.Conn, _ *sql.Tx) error {
	return conn.Raw(func(driverConn any) error {
		if provider, ok := driverConn.(pgxConnProvider); ok {
			return checkOpen(provider.Conn())
		}
		return nil
	})
}

func getSocket(driverConn any) io.Closer {
	if provider, ok := driverConn.(pgxConnProvider); ok {
		return provider.Conn().PgConn().Conn()
	}
	return nil
}

// guardedTx refuses statements outside a transaction. A *sql.Tx hides its connection, but pgx shows it to an
// argument that is a [pgx.QueryRewriter], which costs no round trip.
type guardedTx struct{ tx sqldb.Querier }

func requireTx(_ context.Context, tx sqldb.Querier) (sqldb.Querier, error) { return guardedTx{tx}, nil }

func (g guardedTx) Exec(ctx context.Context, query string, args ...any) (int64, error) {
	return g.tx.Exec(ctx, query, append([]any{txGuard{}}, args...)...)
}

func (g guardedTx) Query(ctx context.Context, each func(sqldb.Row) error, query string, args ...any) error {
	return g.tx.Query(ctx, each, query, append([]any{txGuard{}}, args...)...)
}

type txGuard struct{}

func (txGuard) RewriteQuery(_ context.Context, conn *pgx.Conn, query string, args []any) (string, []any, error) {
	if conn.PgConn().TxStatus() == statusIdle {
		return "", nil, store.ErrTxEnded
	}
	return query, args, nil
}
