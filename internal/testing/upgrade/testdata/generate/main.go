// Command generate leaves a message in every state, in a database and in a local transport's file. It uses
// only the public API, and generate.sh runs it inside a checkout of the release that is to write the fixtures.
//
//	generate DATABASE_URL QUEUE_FILE
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport/local"
)

type (
	event    struct{ Name, Key string }
	shipment event // has no subscriber, so it is held
	command  event // its listener keeps dead letters in a queue
)

func (event) MessageType() string    { return "Upgrade.Event" }
func (shipment) MessageType() string { return "Upgrade.Shipment" }
func (command) MessageType() string  { return "Upgrade.Command" }

const (
	century = 100 * 365 * 24 * time.Hour // keeps the fixtures valid as the date advances
	delay   = 20 * time.Second           // longer than this program runs
)

var (
	ctx          = context.Background()
	errTransient = errors.New("transient failure")
	errPermanent = errors.New("permanent failure")
)

func main() {
	db, err := dburl.Open(os.Args[1])
	exitOnError(err)
	db.MustExec("CREATE TABLE effects (name VARCHAR(100) NOT NULL)")
	writeConsumerStates(db)
	writeProducerStates(db)
	exitOnError(db.Close())
}

func writeConsumerStates(db *sqlx.DB) {
	b := newBus(db, outbox.RelayConfig{})
	bus.Handle(b.Listen(bus.Listener{Queue: "orders", Bind: []string{"events"}, Ordered: true, DeadLettersInTable: true}), handleEvent)
	bus.Handle(b.Listen(bus.Listener{Queue: "commands"}), func(context.Context, *sqlx.Tx, command) error { return errPermanent })
	exitOnError(b.Start(ctx))

	publishEvents(b, "a", "handled")
	publishEvents(b, "b", "parked", "inbox-waiting-1", "inbox-waiting-2")
	publishMessage(b, shipment{"held", "c"}, bus.WithKey("c"))
	publishEvents(b, "c", "outbox-waiting-1", "outbox-waiting-2")
	publishEvents(b, "d", "dead-letter-in-table")
	publishMessage(b, command{"dead-letter-in-queue", "e"})
	publishMessage(b, event{"scheduled", "f"}, bus.WithDelay(delay))
	publishMessage(b, event{"scheduled-next-century", "g"}, bus.WithDueTime(time.Now().Add(century)), bus.WithID("timer"))

	queues, err := dburl.Open("sqlite:" + os.Args[2])
	exitOnError(err)
	waitForRows(db, "effects", 1)
	waitForRows(db, "millbus_inbox WHERE line IS NOT NULL", 3)
	waitForRows(db, "millbus_outbox WHERE hold IS NOT NULL", 3)
	waitForRows(db, "millbus_dead_letters", 1)
	waitForRows(queues, "millbus_local_messages WHERE queue = 'commands.dead-letter'", 1)
	exitOnError(errors.Join(b.Stop(), queues.Close()))
}

func writeProducerStates(db *sqlx.DB) {
	b := newBus(db, outbox.RelayConfig{Disabled: true})
	exitOnError(b.Start(ctx))
	publishEvents(b, "a", "handled", "after-duplicate")
	publishEvents(b, "b", "queued-1", "queued-2")
	for db.QueryRow("SELECT 1 FROM millbus_outbox WHERE hold IS NULL").Scan(new(int)) == nil {
		_, err := b.RelayOnce(ctx)
		exitOnError(err)
	}
	publishEvents(b, "b", "pending-1", "pending-2")
	exitOnError(b.Stop())
}

func newBus(db *sqlx.DB, relay outbox.RelayConfig) *bus.Bus[*sqlx.Tx] {
	b, err := bus.New(dburl.Store(db), local.New(os.Args[2]), bus.Config{
		Service: "upgrade", Relay: relay, DedupeRetention: century,
		Retry: retry.Policy{retry.Is(errTransient).Cooldown(delay), retry.Any().DeadLetter()},
	})
	exitOnError(err)
	bus.Route[event](b, "events")
	bus.Route[shipment](b, "shipments")
	bus.RouteToQueue[command](b, "commands")
	return b
}

func handleEvent(ctx context.Context, tx *sqlx.Tx, e event) error {
	switch e.Name {
	case "parked":
		return errTransient
	case "dead-letter-in-table":
		return errPermanent
	}
	_, err := tx.ExecContext(ctx, tx.Rebind("INSERT INTO effects (name) VALUES (?)"), e.Name)
	return err
}

// publishEvents uses each name as the message's id.
func publishEvents(b *bus.Bus[*sqlx.Tx], key string, names ...string) {
	for _, name := range names {
		publishMessage(b, event{name, key}, bus.WithKey(key), bus.WithID(name))
	}
}

func publishMessage(b *bus.Bus[*sqlx.Tx], msg any, options ...bus.PublishOption) {
	exitOnError(b.InTx(ctx, func(ctx context.Context, tx *sqlx.Tx) error { return b.Publish(ctx, tx, msg, options...) }))
}

func waitForRows(db *sqlx.DB, from string, expected int) {
	deadline := time.Now().Add(delay / 2)
	for rowCount := -1; rowCount != expected; time.Sleep(10 * time.Millisecond) {
		exitOnError(db.Get(&rowCount, "SELECT COUNT(*) FROM "+from))
		if time.Now().After(deadline) {
			log.Fatalf("%s has %d rows, expected %d", from, rowCount, expected)
		}
	}
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
