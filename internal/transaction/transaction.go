// Package transaction erases the type of a store's transactions, and tracks the one that is open in a context.
package transaction

import (
	"context"
	"errors"
	"sync"

	"github.com/millbus/millbus/internal/sqldb"
)

// ErrNested is returned for a transaction that would begin inside another on the same pool.
var ErrNested = errors.New("millbus: a transaction is already open in this context; use that one")

// Tx is a transaction that Millbus will commit.
type Tx struct {
	// Value is what user code receives.
	Value   any
	Querier sqldb.Querier

	mu        sync.Mutex
	callbacks []func()
	ended     bool
}

// Runner runs work in a transaction, and commits if it returns nil.
type Runner func(ctx context.Context, options sqldb.TxOptions, work func(context.Context, *Tx) error) error

// contextKey is the same for all buses on one pool. With a nil pool it stands for the innermost transaction.
type contextKey struct{ pool any }

type txContext struct {
	context.Context
	pool any
	tx   *Tx
}

func (c *txContext) Value(key any) any {
	if own, ok := key.(contextKey); ok && (own.pool == nil || own.pool == c.pool) {
		return c.tx
	}
	return c.Context.Value(key)
}

// NewRunner returns the runner for a store.
func NewRunner[T any](s *sqldb.Store[T]) Runner {
	return func(ctx context.Context, options sqldb.TxOptions, work func(context.Context, *Tx) error) error {
		if FromContext(ctx, s.DB) != nil {
			return ErrNested
		}
		tx := &Tx{}
		committed := false
		defer func() { tx.end(committed) }()
		err := s.InTx(ctx, options, func(ctx context.Context, value T) (err error) {
			tx.Value = value
			if tx.Querier, err = s.Querier(value); err != nil {
				return err
			}
			return work(&txContext{ctx, s.PoolKey(), tx}, tx)
		})
		committed = err == nil
		return err
	}
}

// FromContext returns the transaction on db's pool that is open in ctx, or nil.
func FromContext(ctx context.Context, db *sqldb.DB) *Tx { return findOpen(ctx, db.PoolKey()) }

// IsOpen reports whether ctx has an open transaction on any pool.
func IsOpen(ctx context.Context) bool { return findOpen(ctx, nil) != nil }

func findOpen(ctx context.Context, pool any) *Tx {
	tx, ok := ctx.Value(contextKey{pool}).(*Tx)
	if !ok {
		return nil
	}
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if tx.ended {
		return nil
	}
	return tx
}

// AfterCommit has callback called once tx has committed.
func (tx *Tx) AfterCommit(callback func()) {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	tx.callbacks = append(tx.callbacks, callback)
}

func (tx *Tx) end(committed bool) {
	tx.mu.Lock()
	tx.ended = true
	callbacks := tx.callbacks
	tx.mu.Unlock()
	if committed {
		for _, callback := range callbacks {
			callback()
		}
	}
}
