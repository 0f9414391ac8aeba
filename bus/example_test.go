package bus_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport/local"
)

type ChargeOrder struct {
	OrderID string `json:"orderId"`
	Cents   int    `json:"cents"`
}

func (ChargeOrder) MessageType() string { return "Shop.ChargeOrder" }

type OrderPaid struct {
	OrderID string `json:"orderId"`
	Receipt string `json:"receipt"`
}

func (OrderPaid) MessageType() string { return "Shop.OrderPaid" }

// Gateway stands for a payment provider. It takes the money at once, but its first answer is lost.
type Gateway struct{ receipts map[string]string }

var ErrNoAnswer = errors.New("the gateway did not answer")

func (g *Gateway) Charge(_ context.Context, idempotencyKey string, cents int) (receipt string, err error) {
	if receipt, charged := g.receipts[idempotencyKey]; charged {
		return receipt, nil
	}
	fmt.Println("charged", cents)
	g.receipts[idempotencyKey] = "receipt-1"
	return "", ErrNoAnswer
}

// A payment handler calls a slow gateway with no transaction open. The gateway is called at least once,
// and the result is recorded and published exactly once.
func ExampleHandleNoTx() {
	dir, err := os.MkdirTemp("", "payments")
	check(err)
	defer os.RemoveAll(dir)
	db, err := sqlite.Open(filepath.Join(dir, "payments.db"))
	check(err)
	defer db.Close()
	db.MustExec("CREATE TABLE payments (order_id TEXT PRIMARY KEY, receipt TEXT)")
	gateway := &Gateway{map[string]string{}}

	b, err := bus.New(sqlite.New(db), local.New(filepath.Join(dir, "queues.db")),
		bus.Config{Service: "payments", Logger: slog.New(slog.DiscardHandler)})
	check(err)
	bus.RouteToQueue[ChargeOrder](b, "payments")
	bus.RouteToQueue[OrderPaid](b, "payments")
	l := b.Listen(bus.Listener{Queue: "payments"})

	bus.HandleNoTx(l, func(ctx context.Context, charge ChargeOrder) error {
		receipt, err := gateway.Charge(ctx, handler.DeliveryOf(ctx).ID, charge.Cents)
		if err != nil {
			return err
		}
		return b.Finish(ctx, func(ctx context.Context, tx *sqlx.Tx) error {
			if _, err := tx.ExecContext(ctx, "INSERT INTO payments VALUES (?, ?)", charge.OrderID, receipt); err != nil {
				return err
			}
			return b.Publish(ctx, tx, OrderPaid{charge.OrderID, receipt})
		})
	}, retry.Is(ErrNoAnswer).Backoff(8, 100*time.Millisecond, time.Minute))

	paid := make(chan OrderPaid, 1)
	bus.HandleNoTx(l, func(_ context.Context, e OrderPaid) error {
		paid <- e
		return nil
	})

	check(b.Start(context.Background()))
	defer func() { check(b.Stop()) }()
	check(b.InTx(context.Background(), func(ctx context.Context, tx *sqlx.Tx) error {
		return b.Publish(ctx, tx, ChargeOrder{"order-7", 1990})
	}))
	fmt.Printf("%+v\n", <-paid)
	// Output:
	// charged 1990
	// {OrderID:order-7 Receipt:receipt-1}
}
