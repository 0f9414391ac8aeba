package bustest_test

import (
	"context"
	"testing"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/bus/bustest"
	"github.com/millbus/millbus/store/sqlite"
)

type OrderPlaced struct{ Item string }

func (OrderPlaced) MessageType() string { return "Shop.OrderPlaced" }

type OrderShipped struct{ Item string }

func (OrderShipped) MessageType() string { return "Shop.OrderShipped" }

func testShipping(t *testing.T) {
	k := bustest.New(t)
	b, err := bus.New(sqlite.New(k.DB()), k, bus.Config{Service: "shipping"})
	if err != nil {
		t.Fatal(err)
	}
	bus.Route[OrderShipped](b, "shipments")
	bus.Handle(b.Listen(bus.Listener{Queue: "shipping"}), func(ctx context.Context, tx *sqlx.Tx, e OrderPlaced) error {
		return b.Publish(ctx, tx, OrderShipped(e))
	})
	k.Start(b)

	k.Deliver(OrderPlaced{Item: "Emma"})
	if shipped := bustest.Published[OrderShipped](k); len(shipped) != 1 {
		t.Errorf("published %v; dead letters: %v", shipped, k.DeadLetters())
	}
}

func Example() {
	_ = testShipping // name it TestShipping, and go test runs it
}
