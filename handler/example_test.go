package handler_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/transport/local"
)

type OrderPlaced struct{ Item string }

func (OrderPlaced) MessageType() string { return "Shop.OrderPlaced" }

func ExampleDeliveryOf() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	b, err := bus.NewWithoutDB(local.New(filepath.Join(dir, "queues.db")), bus.Config{Service: "shop"})
	check(err)
	bus.RouteToQueue[OrderPlaced](b, "shipping")
	handled := make(chan struct{})
	bus.HandleNoTx(b.Listen(bus.Listener{Queue: "shipping"}), func(ctx context.Context, _ OrderPlaced) error {
		delivery := handler.DeliveryOf(ctx)
		fmt.Println(delivery.ID, delivery.Type, delivery.Attempt, delivery.Header("region"))
		close(handled)
		return nil
	})
	check(b.Start(ctx))
	defer b.Stop()
	check(b.Publish(ctx, OrderPlaced{}, bus.WithID("order-7"), bus.WithHeader("region", "eu")))
	<-handled
	// Output: order-7 Shop.OrderPlaced 1 eu
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
