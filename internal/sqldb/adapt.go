package sqldb

import (
	"context"
	"database/sql"
)

// Adapt returns a store on the same database, whose transactions are converted by wrap and unwrap.
func Adapt[Tx, Inner any](inner *Store[Inner], wrap func(context.Context, Inner) (context.Context, Tx, error), unwrap func(Tx) Inner) *Store[Tx] {
	return &Store[Tx]{
		DB: inner.DB,
		querier: func(tx Tx) Querier {
			q, _ := inner.Querier(unwrap(tx))
			unwrapped, _ := q.(userTx)
			return unwrapped.querier // nil if there is no transaction
		},
		inTx: func(ctx context.Context, options TxOptions, work func(context.Context, Tx) error) error {
			options.First = nil // wrap may set the transaction's role or isolation, so it comes first
			return inner.inTx(ctx, options, func(ctx context.Context, plain Inner) error {
				ctx, tx, err := wrap(ctx, plain)
				if err != nil {
					return err
				}
				return work(ctx, tx)
			})
		},
	}
}

// BegunBy returns a store on the same database, whose transactions are opened by begin.
func BegunBy[Tx any](inner *Store[*sql.Tx], begin func(context.Context, *sql.TxOptions) (*sql.Conn, Tx, error), unwrap func(Tx) *sql.Tx) *Store[Tx] {
	return newStore(inner.DB, &sqlDriver[Tx]{dialect: *inner.dialect, begin: begin, unwrap: unwrap})
}
