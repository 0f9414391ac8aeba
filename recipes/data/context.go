package data

import (
	"context"
	"database/sql"
	"errors"

	"go.opentelemetry.io/otel/baggage"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/postgres"
)

type txKey struct{}

// TxFrom is how this team's repositories find their transaction.
func TxFrom(ctx context.Context) *sql.Tx {
	tx, _ := ctx.Value(txKey{}).(*sql.Tx)
	return tx
}

// ContextStore puts each transaction in the context, and sets the tenant for row-level security. Baggage
// carries the tenant from a publisher to the handlers.
func ContextStore(db *sql.DB) *store.Store[*sql.Tx] {
	return store.Adapt(postgres.NewSQL(db), store.Adapter[*sql.Tx, *sql.Tx]{
		Wrap: func(ctx context.Context, tx *sql.Tx) (context.Context, *sql.Tx, error) {
			if len(handler.Deliveries(ctx)) > 1 {
				return ctx, nil, errors.New("a batch can mix tenants") // the bus then splits it into single messages
			}
			_, err := tx.ExecContext(ctx, "SELECT set_config('shop.tenant', $1, true)", baggage.FromContext(ctx).Member("tenant").Value())
			return context.WithValue(ctx, txKey{}, tx), tx, err
		},
		Unwrap: func(tx *sql.Tx) *sql.Tx { return tx },
	})
}

// ContextPlace passes no transaction around.
func ContextPlace(ctx context.Context, b *bus.Bus[*sql.Tx], item string) error {
	return b.InTx(ctx, func(ctx context.Context, _ *sql.Tx) error {
		if err := b.Publish(ctx, TxFrom(ctx), OrderPlaced{item}); err != nil {
			return err
		}
		_, err := TxFrom(ctx).ExecContext(ctx, "INSERT INTO orders VALUES ($1)", item)
		return err
	})
}

// ContextShip is a handler.
func ContextShip(ctx context.Context, _ *sql.Tx, e OrderPlaced) error {
	_, err := TxFrom(ctx).ExecContext(ctx, "INSERT INTO shipments VALUES ($1)", e.Item)
	return err
}
