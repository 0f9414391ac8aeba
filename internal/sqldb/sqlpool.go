package sqldb

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"time"
)

type sqlPool struct {
	sqlQuerier
	db *sql.DB
}

func (p sqlPool) Size() int { return p.db.Stats().MaxOpenConnections }

func (p sqlPool) Acquire(ctx context.Context) (Connection, error) {
	conn, err := p.db.Conn(ctx)
	if err != nil {
		return nil, err
	}
	return newSQLConnection(conn), nil
}

func (p sqlPool) AcquireIdle(ctx context.Context) (connections []Connection) {
	// Another goroutine can take the last idle connection first, and may then wait for those taken here.
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	for p.db.Stats().Idle > 0 {
		conn, err := p.Acquire(ctx)
		if err != nil {
			break
		}
		connections = append(connections, conn)
	}
	return connections
}

type sqlConnection struct {
	sqlQuerier
	conn *sql.Conn
}

func newSQLConnection(conn *sql.Conn) sqlConnection { return sqlConnection{sqlQuerier{conn}, conn} }

func (c sqlConnection) Discard() { _ = c.conn.Raw(func(any) error { return driver.ErrBadConn }) }

func (c sqlConnection) Raw(use func(any) error) error { return c.conn.Raw(use) }

func (c sqlConnection) Release() { _ = c.conn.Close() }

// sqlQuerier runs statements on a database/sql pool, connection or transaction.
type sqlQuerier struct {
	on interface {
		ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
		QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	}
}

func (q sqlQuerier) Exec(ctx context.Context, query string, args ...any) (int64, error) {
	result, err := q.on.ExecContext(ctx, query, args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

func (q sqlQuerier) Query(ctx context.Context, each func(Row) error, query string, args ...any) error {
	rows, err := q.on.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	return EachRow(rows, each)
}
