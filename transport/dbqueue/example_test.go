package dbqueue_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport/dbqueue"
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

	s := sqlite.New(db)
	b, err := bus.New(s, dbqueue.New(s), bus.Config{Service: "shop"})
	check(err)
	bus.Route[OrderPlaced](b, "orders")
	shipped := make(chan string, 1)
	bus.Handle(b.Listen(bus.Listener{Queue: "shipping", Bind: []string{"orders"}}), func(_ context.Context, _ *sqlx.Tx, e OrderPlaced) error {
		shipped <- e.Item
		return nil
	})
	check(b.Start(ctx))
	defer b.Stop()
	check(b.InTx(ctx, func(ctx context.Context, tx *sqlx.Tx) error { return b.Publish(ctx, tx, OrderPlaced{Item: "Emma"}) }))
	fmt.Println(<-shipped)
	// Output: Emma
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
