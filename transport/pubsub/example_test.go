package pubsub_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/transport/pubsub"
)

type OrderPlaced struct{ Item string }

func (OrderPlaced) MessageType() string { return "Shop.OrderPlaced" }

func Example() {
	ctx := context.Background()
	channel := gochannel.NewGoChannel(gochannel.Config{Persistent: true}, nil) // in memory; a real one stores messages
	defer channel.Close()
	broker := pubsub.New(channel, func(string) (message.Subscriber, error) { return channel, nil })

	b, err := bus.NewWithoutDB(broker, bus.Config{Service: "shop"})
	check(err)
	bus.Route[OrderPlaced](b, "orders")
	received := make(chan string, 1)
	bus.HandleNoTx(b.Listen(bus.Listener{Queue: "shipping", Bind: []string{"orders"}}), func(_ context.Context, e OrderPlaced) error {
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
