package inbox_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/retry"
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
	b, err := bus.New(sqlite.New(db), local.New(filepath.Join(dir, "queues.db")), bus.Config{Service: "shop"})
	check(err)
	bus.RouteToQueue[OrderPlaced](b, "shipping")
	l := b.Listen(bus.Listener{Queue: "shipping", Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}})
	bus.Handle(l, func(context.Context, *sqlx.Tx, OrderPlaced) error { return errors.New("out of stock") })
	check(b.Start(ctx))
	defer b.Stop()
	check(b.InTx(ctx, func(ctx context.Context, tx *sqlx.Tx) error { return b.Publish(ctx, tx, OrderPlaced{Item: "Emma"}) }))

	for range time.Tick(10 * time.Millisecond) { // until the first attempt has failed
		parked, err := l.Inbox().Parked(ctx, 100)
		check(err)
		if len(parked) > 0 {
			fmt.Println(parked[0].Type, parked[0].Attempts, parked[0].Reason)
			return
		}
	}
	// Output: Shop.OrderPlaced 1 out of stock
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
