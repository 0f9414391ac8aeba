// Package sqldb runs Millbus's statements and transactions on each database: dialects, drivers, migrations and
// query helpers. Package store is its public interface.
package sqldb

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"reflect"
)

// Store is a database whose transactions have the type Tx.
type Store[Tx any] struct {
	*DB
	querier func(Tx) Querier
	inTx    func(context.Context, TxOptions, func(context.Context, Tx) error) error
}

// Package store documents these errors.
var (
	ErrInterrupted = errors.New("database interrupted")
	ErrTxEnded     = errors.New("the transaction was ended or aborted before Millbus could commit it")
	ErrConflict    = errors.New("conflict with a concurrent transaction")
)

// Handle carries a Store inside a public type, and adds no exported field or method to that type.
type Handle[Tx any] struct{ store *Store[Tx] }

// NewHandle is the inverse of [Unwrap].
func NewHandle[Tx any](s *Store[Tx]) Handle[Tx] { return Handle[Tx]{s} }

func (h Handle[Tx]) unwrap() *Store[Tx] { return h.store }

// Unwrap returns the Store of a value that embeds a [Handle].
func Unwrap[Tx any](public interface{ unwrap() *Store[Tx] }) *Store[Tx] { return public.unwrap() }

// New returns a store on a driver.
func New[Tx any](dialect Dialect, driver Driver[Tx], settings Settings) *Store[Tx] {
	db := newDB(driver.Pool(), dialect, settings)
	db.readCommitted = func(ctx context.Context, work func(context.Context, Querier) error) error {
		options := TxOptions{Isolation: sql.LevelReadCommitted, Internal: true}
		return runTx(ctx, db, driver, options, nil, func(tx Tx) error { return work(ctx, driver.Querier(tx)) })
	}
	return newStore(db, driver)
}

func newStore[Tx any](db *DB, driver Driver[Tx]) *Store[Tx] {
	inTx := func(ctx context.Context, options TxOptions, work func(context.Context, Tx) error) error {
		if err := db.InspectOnce(ctx); err != nil {
			return fmt.Errorf("%w: %w", ErrInterrupted, err)
		}
		unlock, err := db.lockForWrite(ctx)
		if err != nil {
			return err
		}
		defer unlock()
		return runTx(ctx, db, driver, options, unlock, func(tx Tx) error { return work(ctx, tx) })
	}
	return &Store[Tx]{db, driver.Querier, inTx}
}

// Querier returns a way to run statements in tx.
func (s *Store[Tx]) Querier(tx Tx) (Querier, error) {
	if value := reflect.ValueOf(tx); value.IsValid() && (value.Kind() != reflect.Pointer || !value.IsNil()) {
		if q := s.querier(tx); q != nil {
			return userTx{q, s.dialect}, nil
		}
	}
	return nil, errors.New("the transaction is nil, or was never begun")
}

// InTx commits if work returns nil, and otherwise rolls back, also on a panic.
func (s *Store[Tx]) InTx(ctx context.Context, options TxOptions, work func(context.Context, Tx) error) error {
	return s.inTx(ctx, options, work)
}
