package outbox_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport/local"
)

type OrderPlaced struct{ Item string }

func (OrderPlaced) MessageType() string { return "Shop.OrderPlaced" }

func ExampleOutbox_Pending() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	db, err := sqlite.Open(filepath.Join(dir, "shop.db"))
	check(err)
	defer db.Close()
	b, err := bus.New(sqlite.New(db), local.New(filepath.Join(dir, "queues.db")),
		bus.Config{Service: "shop", Relay: outbox.RelayConfig{Disabled: true}})
	check(err)
	bus.RouteToQueue[OrderPlaced](b, "shipping", bus.DeclareQueues("shipping"))
	check(b.Start(ctx))
	defer b.Stop()
	check(b.InTx(ctx, func(ctx context.Context, tx *sqlx.Tx) error { return b.Publish(ctx, tx, OrderPlaced{"Emma"}) }))

	pending, err := b.Outbox().Pending(ctx, 0, 100)
	check(err)
	for _, m := range pending {
		fmt.Println(m.Type, m.State == outbox.Due)
	}
	sentCount, err := b.RelayOnce(ctx)
	check(err)
	backlog, err := b.Outbox().Backlog(ctx)
	check(err)
	fmt.Println("sent", sentCount, "and left", backlog.Pending)
	// Output:
	// Shop.OrderPlaced true
	// sent 1 and left 0
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
