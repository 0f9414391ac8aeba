package data

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/recipes/data/shopdb"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/postgres"
)

// Queries is what sqlc generated, on one transaction.
type Queries struct {
	*shopdb.Queries
	Tx pgx.Tx
}

// SQLCStore is the store for sqlc.
func SQLCStore(pool *pgxpool.Pool) *store.Store[Queries] {
	return store.Adapt(postgres.NewPgx(pool), store.Adapter[Queries, pgx.Tx]{
		Wrap: func(ctx context.Context, tx pgx.Tx) (context.Context, Queries, error) {
			return ctx, Queries{shopdb.New(tx), tx}, nil
		},
		Unwrap: func(q Queries) pgx.Tx { return q.Tx },
	})
}

// SQLCPlace lets the bus begin and commit.
func SQLCPlace(ctx context.Context, b *bus.Bus[Queries], item string) error {
	return b.InTx(ctx, func(ctx context.Context, q Queries) error {
		if err := b.Publish(ctx, q, OrderPlaced{item}); err != nil {
			return err
		}
		return q.AddOrder(ctx, item)
	})
}

// SQLCShip is a handler.
func SQLCShip(ctx context.Context, q Queries, e OrderPlaced) error { return q.AddShipment(ctx, e.Item) }
