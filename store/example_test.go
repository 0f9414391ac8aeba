package store_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport/local"
)

type OrderPlaced struct{ Item string }

func (OrderPlaced) MessageType() string { return "Shop.OrderPlaced" }

// Work is a team's own unit of work.
type Work struct{ tx *sqlx.Tx }

func (w Work) Ship(item string) error {
	_, err := w.tx.Exec("INSERT INTO shipments VALUES (?)", item)
	return err
}

func ExampleAdapt() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	db, err := sqlite.Open(filepath.Join(dir, "shop.db"))
	check(err)
	defer db.Close()
	db.MustExec("CREATE TABLE shipments (item)")

	s := store.Adapt(sqlite.New(db), store.Adapter[Work, *sqlx.Tx]{
		Wrap:   func(ctx context.Context, tx *sqlx.Tx) (context.Context, Work, error) { return ctx, Work{tx}, nil },
		Unwrap: func(w Work) *sqlx.Tx { return w.tx },
	})
	b, err := bus.New(s, local.New(filepath.Join(dir, "queues.db")), bus.Config{Service: "shop"})
	check(err)
	bus.RouteToQueue[OrderPlaced](b, "shipping")
	handling := make(chan struct{})
	bus.Handle(b.Listen(bus.Listener{Queue: "shipping"}), func(_ context.Context, w Work, e OrderPlaced) error {
		close(handling)
		return w.Ship(e.Item)
	})
	check(b.Start(ctx))
	check(b.InTx(ctx, func(ctx context.Context, w Work) error { return b.Publish(ctx, w, OrderPlaced{Item: "Emma"}) }))
	<-handling
	check(b.Stop()) // waits for the handler's commit
	fmt.Println(db.QueryRowx("SELECT item FROM shipments").SliceScan())
	// Output: [Emma] <nil>
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
