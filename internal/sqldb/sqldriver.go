package sqldb

import (
	"context"
	"database/sql"
	"errors"
	"io"

	"github.com/jmoiron/sqlx"
)

// NewSQLXDriver returns a driver whose transactions are *sqlx.Tx.
func NewSQLXDriver(db *sqlx.DB, dialect Dialect) Driver[*sqlx.Tx] {
	if db == nil {
		db = &sqlx.DB{} // Check reports it
	}
	return &sqlDriver[*sqlx.Tx]{
		pool: db.DB, dialect: dialect,
		begin: func(ctx context.Context, options *sql.TxOptions) (*sql.Conn, *sqlx.Tx, error) {
			conn, err := db.Connx(ctx)
			if err != nil {
				return nil, nil, err
			}
			tx, err := conn.BeginTxx(ctx, options)
			return conn.Conn, tx, err
		},
		unwrap: func(tx *sqlx.Tx) *sql.Tx { return tx.Tx },
	}
}

// NewSQLDriver returns a driver whose transactions are *sql.Tx.
func NewSQLDriver(db *sql.DB, dialect Dialect) Driver[*sql.Tx] {
	return &sqlDriver[*sql.Tx]{
		pool: db, dialect: dialect,
		begin: func(ctx context.Context, options *sql.TxOptions) (*sql.Conn, *sql.Tx, error) {
			conn, err := db.Conn(ctx)
			if err != nil {
				return nil, nil, err
			}
			tx, err := conn.BeginTx(ctx, options)
			return conn, tx, err
		},
		unwrap: func(tx *sql.Tx) *sql.Tx { return tx },
	}
}

// sqlDriver supports the transaction types that are built on database/sql.
type sqlDriver[Tx any] struct {
	pool    *sql.DB
	dialect Dialect
	begin   func(context.Context, *sql.TxOptions) (*sql.Conn, Tx, error)
	unwrap  func(Tx) *sql.Tx
}

func (d *sqlDriver[Tx]) Pool() Pool {
	if d.pool == nil {
		return nil
	}
	return sqlPool{sqlQuerier{d.pool}, d.pool}
}

func (d *sqlDriver[Tx]) Querier(tx Tx) Querier {
	if plain := d.unwrap(tx); plain != nil {
		return sqlQuerier{plain}
	}
	return nil
}

func (d *sqlDriver[Tx]) Begin(ctx context.Context, options TxOptions) (Transaction[Tx], error) {
	conn, userTx, err := d.begin(ctx, &sql.TxOptions{Isolation: options.Isolation})
	if err != nil {
		if conn != nil {
			_ = conn.Close()
		}
		return nil, err
	}
	t := &sqlTransaction[Tx]{driver: d, sqlConnection: newSQLConnection(conn), userTx: userTx, tx: d.unwrap(userTx), guarded: !options.Internal}
	if getSocket := d.dialect.GetSocket; getSocket != nil && t.guarded {
		_ = conn.Raw(func(driverConn any) error { // a closed connection needs no Abort
			t.socket = getSocket(driverConn)
			return nil
		})
	}
	if d.dialect.AfterBegin != "" && (t.guarded || d.dialect.SingleWriter) {
		if _, err := t.tx.ExecContext(ctx, d.dialect.AfterBegin); err != nil {
			t.Rollback(ctx)
			t.Release()
			return nil, err
		}
	}
	return t, nil
}

type sqlTransaction[Tx any] struct {
	sqlConnection
	driver    *sqlDriver[Tx]
	socket    io.Closer // nil if the driver does not expose it
	userTx    Tx
	tx        *sql.Tx
	guarded   bool
	abandoned bool
}

func (t *sqlTransaction[Tx]) Tx() Tx { return t.userTx }

func (t *sqlTransaction[Tx]) Commit(ctx context.Context) error {
	err := t.end(ctx, func() error {
		if check := t.driver.dialect.CheckOpen; check != nil && t.guarded {
			if err := check(ctx, t.conn, t.tx); err != nil {
				return err
			}
		}
		return t.tx.Commit()
	})
	switch {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, sql.ErrTxDone):
		return ErrTxEnded
	}
	return err
}

func (t *sqlTransaction[Tx]) Rollback(ctx context.Context) bool {
	return !t.abandoned && t.end(ctx, func() error {
		_ = t.tx.Rollback() // fails also if the transaction has merely ended, so the ping decides
		return t.conn.PingContext(ctx)
	}) == nil
}

// end runs a step that ends the transaction, and stops waiting for it when ctx ends.
func (t *sqlTransaction[Tx]) end(ctx context.Context, step func() error) error {
	if !t.driver.dialect.CommitIgnoresContext || ctx.Done() == nil {
		return step()
	}
	done := make(chan error, 1)
	go func() { done <- step() }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		t.abandoned = true
		return ctx.Err()
	}
}

// Abort relies on database/sql, which rolls back once the context has ended and no statement is running.
func (t *sqlTransaction[Tx]) Abort() {
	if t.socket != nil {
		_ = t.socket.Close()
	}
	_ = t.conn.Close()
}

func (t *sqlTransaction[Tx]) Release() {
	if t.abandoned {
		go t.conn.Close() // Close waits for the abandoned step
		return
	}
	_ = t.conn.Close()
}
