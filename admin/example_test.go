package admin_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport/local"
)

type OrderPlaced struct{ Item string }

func (OrderPlaced) MessageType() string { return "Shop.OrderPlaced" }

func Example() {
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

	service := b.Admin()
	status := service.Status(ctx)
	fmt.Println(status.Service, status.Outbox.Pending, status.Problems)
	_, err = admin.EachPage(ctx, service.Outbox.Pending, deadletter.Selection{Type: "Shop.OrderPlaced"}, func(page []outbox.Message) error {
		fmt.Println(page[0].Destination)
		return nil
	})
	check(err)
	// Output:
	// shop 1 []
	// queue/shipping?declare=shipping
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
