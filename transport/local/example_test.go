package local_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/transport/local"
)

type OrderPlaced struct{ Item string }

func (OrderPlaced) MessageType() string { return "Shop.OrderPlaced" }

func Example() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	b, err := bus.NewWithoutDB(local.New(filepath.Join(dir, "queues.db")), bus.Config{Service: "shop"})
	check(err)
	bus.Route[OrderPlaced](b, "orders", bus.TopicKey("order.placed"))
	received := make(chan string, 1)
	l := b.Listen(bus.Listener{Queue: "shipping", BindTopic: map[string][]string{"orders": {"order.*"}}})
	bus.HandleNoTx(l, func(_ context.Context, e OrderPlaced) error {
		received <- e.Item
		return nil
	})
	check(b.Start(ctx))
	defer b.Stop()
	check(b.Publish(ctx, OrderPlaced{Item: "Emma"}))
	fmt.Println(<-received)
	// Output: Emma
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
