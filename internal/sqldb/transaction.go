package sqldb

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/millbus/millbus/internal/wake"
)

const (
	rollbackTimeout = 2 * time.Second
	// abortDelay is how long a callback may keep its connection after its context has ended.
	abortDelay = time.Second
)

// runTx calls work in a new transaction. If onAbort is set and work ignores the end of ctx, runTx frees the
// connection and calls onAbort.
func runTx[Tx any](ctx context.Context, db *DB, driver Driver[Tx], options TxOptions, onAbort func(), work func(Tx) error) (err error) {
	tx, err := driver.Begin(ctx, options)
	if err != nil {
		return fmt.Errorf("%w: begin: %w", ErrInterrupted, err)
	}
	defer tx.Release()

	committed := false
	defer func() {
		if !committed && rollBack(ctx, db, tx, err) {
			err = fmt.Errorf("%w: %w", ErrInterrupted, err)
		}
	}()
	if onAbort != nil {
		defer wake.AfterDone(ctx, abortDelay, func() {
			tx.Abort()
			onAbort()
		})()
	}
	if err := work(tx.Tx()); err != nil {
		return err
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err := tx.Commit(ctx); err != nil {
		return fmt.Errorf("commit: %w", err)
	}
	committed = true
	return nil
}

// rollBack ends a transaction that failed with cause, and reports whether the database caused the failure.
func rollBack[Tx any](ctx context.Context, db *DB, tx Transaction[Tx], cause error) (interrupted bool) {
	cleanupCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
	defer cancel()
	connected := tx.Rollback(cleanupCtx)
	switch {
	case cause == nil: // a panic
		return false
	case !connected:
		// Drivers drop the connection when a context ends during a statement, which is not an outage.
		return ctx.Err() == nil && !errors.Is(cause, context.DeadlineExceeded)
	case db.dialect.Classify(cause) == ReadOnly:
		// The callback may have made just its own transaction read-only.
		return db.checkConnection(cleanupCtx, tx) != nil
	}
	return db.dialect.Classify(cause) == Busy
}

// userTx runs Millbus's statements in a transaction whose isolation the user chose.
type userTx struct {
	querier Querier
	dialect *Dialect
}

func (tx userTx) Exec(ctx context.Context, query string, args ...any) (int64, error) {
	rowCount, err := tx.querier.Exec(ctx, query, args...)
	return rowCount, tx.wrapConflict(err)
}

func (tx userTx) Query(ctx context.Context, each func(Row) error, query string, args ...any) error {
	return tx.wrapConflict(tx.querier.Query(ctx, each, query, args...))
}

func (tx userTx) wrapConflict(err error) error {
	if err != nil && tx.dialect.Classify(err) == Conflict {
		return fmt.Errorf("%w: %w", ErrConflict, err)
	}
	return err
}

// IsSameTx reports whether two results of [Store.Querier], of any stores, run in the same transaction.
func IsSameTx(a, b Querier) bool { return a.(userTx).querier == b.(userTx).querier }
