package postgres

import (
	"context"
	"database/sql"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millbus/millbus/internal/sqldb"
)

// pgxDriver supports pgx's own transactions.
type pgxDriver struct{ pool *pgxpool.Pool }

func (d pgxDriver) Pool() sqldb.Pool {
	if d.pool == nil {
		return nil
	}
	return pgxPool{pgxQuerier{d.pool}, d.pool}
}

func (pgxDriver) Querier(tx pgx.Tx) sqldb.Querier { return pgxQuerier{tx} }

func (d pgxDriver) Begin(ctx context.Context, asked sqldb.TxOptions) (sqldb.Transaction[pgx.Tx], error) {
	conn, err := d.pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	var options pgx.TxOptions
	if asked.Isolation != sql.LevelDefault {
		options.IsoLevel = pgx.TxIsoLevel(strings.ToLower(asked.Isolation.String()))
	}
	tx, err := beginWith(ctx, conn, options, asked.First)
	if err != nil {
		conn.Release()
		return nil, err
	}
	return pgxTransaction{newPgxConnection(conn), tx}, nil
}

// beginWith sends first, unless it is nil, in one round trip with BEGIN.
func beginWith(ctx context.Context, conn *pgxpool.Conn, options pgx.TxOptions, first *sqldb.FirstStatement) (pgx.Tx, error) {
	if first == nil {
		return conn.BeginTx(ctx, options)
	}
	var batch pgx.Batch
	batch.BeginTx(options)
	batch.Queue(first.Query, first.Args...).Exec(func(tag pgconn.CommandTag) error {
		first.SetResult(tag.RowsAffected())
		return nil
	})
	results := conn.SendBatch(ctx, &batch)
	return results.Tx(), results.Close() // after an error, the pool closes a connection that is still in a transaction
}

type pgxPool struct {
	pgxQuerier
	pool *pgxpool.Pool
}

func (p pgxPool) Size() int { return int(p.pool.Stat().MaxConns()) }

func (p pgxPool) Acquire(ctx context.Context) (sqldb.Connection, error) {
	conn, err := p.pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	return newPgxConnection(conn), nil
}

func (p pgxPool) AcquireIdle(ctx context.Context) (connections []sqldb.Connection) {
	for _, conn := range p.pool.AcquireAllIdle(ctx) {
		connections = append(connections, newPgxConnection(conn))
	}
	return connections
}

type pgxConnection struct {
	pgxQuerier
	pooled   *pgxpool.Conn
	conn     *pgx.Conn
	socket   net.Conn
	released sync.Once
}

func newPgxConnection(pooled *pgxpool.Conn) *pgxConnection {
	conn := pooled.Conn()
	return &pgxConnection{pgxQuerier: pgxQuerier{conn}, pooled: pooled, conn: conn, socket: conn.PgConn().Conn()}
}

func (c *pgxConnection) Discard() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = c.conn.Close(ctx)
}

func (c *pgxConnection) Raw(use func(any) error) error { return use(c.pooled) }

func (c *pgxConnection) Release() { c.released.Do(c.pooled.Release) }

// Abort touches only the socket, because a pgx.Conn is not safe for concurrent use.
func (c *pgxConnection) Abort() {
	c.released.Do(func() {
		c.pooled.Hijack()
		_ = c.socket.Close()
	})
}

type pgxTransaction struct {
	*pgxConnection
	tx pgx.Tx
}

func (t pgxTransaction) Tx() pgx.Tx { return t.tx }

func (t pgxTransaction) Commit(ctx context.Context) error {
	if err := checkOpen(t.conn); err != nil {
		return err
	}
	return t.tx.Commit(ctx)
}

func (t pgxTransaction) Rollback(ctx context.Context) bool {
	_ = t.tx.Rollback(ctx) // closes the connection if it fails for any reason that matters
	return !t.conn.IsClosed()
}

// pgxQuerier runs statements on a pool, a connection or a transaction.
type pgxQuerier struct {
	on interface {
		Exec(ctx context.Context, query string, args ...any) (pgconn.CommandTag, error)
		Query(ctx context.Context, query string, args ...any) (pgx.Rows, error)
	}
}

func (q pgxQuerier) Exec(ctx context.Context, query string, args ...any) (int64, error) {
	tag, err := q.on.Exec(ctx, query, args...)
	return tag.RowsAffected(), err
}

func (q pgxQuerier) Query(ctx context.Context, each func(sqldb.Row) error, query string, args ...any) error {
	rows, err := q.on.Query(ctx, query, args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	return sqldb.EachRow(rows, each)
}
