package bus_test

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
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport/dbqueue"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// newExampleBus returns a bus with its queues in a temporary SQLite database, and a listener that gets ChargeOrder.
func newExampleBus(config bus.Config) (b *bus.Bus[*sqlx.Tx], l *bus.TxConsumer[*sqlx.Tx], stop func()) {
	dir, err := os.MkdirTemp("", "payments")
	check(err)
	db, err := sqlite.Open(filepath.Join(dir, "payments.db"))
	check(err)
	s := sqlite.New(db)
	b, err = bus.New(s, dbqueue.New(s), config)
	check(err)
	bus.RouteToQueue[ChargeOrder](b, "payments")
	return b, b.Listen(bus.Listener{Queue: "payments"}), func() { check(errors.Join(b.Stop(), db.Close(), os.RemoveAll(dir))) }
}

// The second request has the same id, so it gets the stored reply.
func ExampleHandleRequest() {
	b, l, stop := newExampleBus(bus.Config{Service: "payments"})
	defer stop()
	bus.HandleRequest(l, func(_ context.Context, _ *sqlx.Tx, charge ChargeOrder) (OrderPaid, error) {
		fmt.Println("charged", charge.Cents)
		return OrderPaid{charge.OrderID, "receipt-1"}, nil
	})
	check(b.Start(context.Background()))

	for range 2 {
		paid, err := b.Request[OrderPaid](context.Background(), ChargeOrder{"order-7", 1990}, bus.WithID("charge order-7"))
		fmt.Println(paid.Receipt, err)
	}
	// Output:
	// charged 1990
	// receipt-1 <nil>
	// receipt-1 <nil>
}

func ExampleBus_Schedule() {
	b, l, stop := newExampleBus(bus.Config{Service: "payments"})
	defer stop()
	b.Schedule(bus.Schedule{Name: "subscription", Cron: "0 9 1 * *"}, func(dueAt time.Time) ChargeOrder {
		return ChargeOrder{OrderID: dueAt.Format("2006-01"), Cents: 990}
	})
	charges := make(chan int, 1)
	bus.Handle(l, func(_ context.Context, _ *sqlx.Tx, charge ChargeOrder) error {
		charges <- charge.Cents
		return nil
	})
	check(b.Start(context.Background()))

	check(b.Admin().RunSchedule(context.Background(), "subscription")) // as "millbus schedule run" does
	fmt.Println("charged", <-charges)
	// Output: charged 990
}

func ExampleWithTimerName() {
	b, l, stop := newExampleBus(bus.Config{Service: "payments"})
	defer stop()
	charges := make(chan int, 1)
	bus.Handle(l, func(_ context.Context, _ *sqlx.Tx, charge ChargeOrder) error {
		charges <- charge.Cents
		return nil
	})
	check(b.Start(context.Background()))

	check(b.InTx(context.Background(), func(ctx context.Context, tx *sqlx.Tx) error {
		return errors.Join(
			b.Publish(ctx, tx, ChargeOrder{Cents: 1990}, bus.WithDelay(time.Hour), bus.WithTimerName("charge/7")),
			b.Publish(ctx, tx, ChargeOrder{Cents: 990}, bus.WithDelay(time.Millisecond), bus.WithTimerName("charge/7")), // replaces the first
		)
	}))
	fmt.Println("charged", <-charges)
	// Output: charged 990
}

// Each tenant has its own ids, so neither message is a duplicate.
func ExampleWithTenant() {
	b, l, stop := newExampleBus(bus.Config{Service: "payments", MultiTenant: true})
	defer stop()
	tenants := make(chan string, 1)
	bus.Handle(l, func(ctx context.Context, _ *sqlx.Tx, _ ChargeOrder) error {
		tenants <- bus.TenantOf(ctx)
		return nil
	})
	check(b.Start(context.Background()))

	for _, tenant := range []string{"acme", "globex"} {
		check(b.InTx(bus.WithTenant(context.Background(), tenant), func(ctx context.Context, tx *sqlx.Tx) error {
			return b.Publish(ctx, tx, ChargeOrder{Cents: 1990}, bus.WithID("order-7"))
		}))
		fmt.Println("charged", <-tenants)
	}
	// Output:
	// charged acme
	// charged globex
}

type ChargeOrderV1 struct{ Lira int }

func (ChargeOrderV1) MessageType() string { return "Shop.ChargeOrder.V1" }

func ExampleUpcast() {
	b, l, stop := newExampleBus(bus.Config{Service: "payments"})
	defer stop()
	bus.Upcast(b, func(old ChargeOrderV1) (ChargeOrder, error) { return ChargeOrder{Cents: 100 * old.Lira}, nil })
	charges := make(chan int, 1)
	bus.Handle(l, func(_ context.Context, _ *sqlx.Tx, charge ChargeOrder) error {
		charges <- charge.Cents
		return nil
	})
	bus.RouteToQueue[ChargeOrderV1](b, "payments") // as an older sender would
	check(b.Start(context.Background()))

	check(b.InTx(context.Background(), func(ctx context.Context, tx *sqlx.Tx) error { return b.Publish(ctx, tx, ChargeOrderV1{Lira: 20}) }))
	fmt.Println("charged", <-charges)
	// Output: charged 2000
}
