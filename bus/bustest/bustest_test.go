package bustest_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/bus/bustest"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/versioning"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var config = bus.Config{Service: "shop", Logger: slog.New(slog.DiscardHandler)}

type (
	Charge   struct{ Order, Card string }
	Paid     struct{ Order string }
	Reminder struct{ Order string }
)

func (Charge) MessageType() string   { return "Shop.Charge" }
func (c Charge) MessageKey() string  { return c.Order }
func (Paid) MessageType() string     { return "Shop.Paid" }
func (Reminder) MessageType() string { return "Shop.Reminder" }

func startPayments(k *bustest.Kit) {
	b := testenv.Must(bus.New(sqlite.New(k.DB()), k, config))
	bus.Route[Paid](b, "payments")
	bus.Route[Paid](b, "audit")
	bus.RouteToQueue[Reminder](b, "payments")
	l := b.Listen(bus.Listener{Queue: "payments", Ordered: true, Retry: retry.Policy{retry.Any().Cooldown(0, time.Hour)}})
	bus.Handle(l, func(ctx context.Context, tx *sqlx.Tx, c Charge) error {
		switch c.Card {
		case "declined":
			return errors.New("the card was declined")
		case "later":
			return b.Publish(ctx, tx, Reminder{c.Order}, bus.WithDelay(24*time.Hour))
		}
		return b.Publish(ctx, tx, Paid{c.Order})
	})
	bus.Handle(l, func(ctx context.Context, tx *sqlx.Tx, r Reminder) error { return b.Publish(ctx, tx, Paid(r)) })
	k.Start(b)
}

func TestRetriesEndInADeadLetter(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	startPayments(k)
	k.Deliver(Charge{Order: "1"})
	k.Deliver(Charge{Order: "2", Card: "declined"})
	assert.Equal(t, []int{1, 1, 0}, []int{k.SkipCooldowns(), k.SkipCooldowns(), k.SkipCooldowns()})
	assert.Equal(t, []Paid{{"1"}}, bustest.Published[Paid](k))
	assert.Equal(t, "the card was declined", k.DeadLetters()[0].Error)
}

func TestDuplicatesKeysAndTimers(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	startPayments(k)
	k.Deliver(Charge{"1", "declined"})
	for range 2 {
		k.Deliver(&Charge{Order: "1"}, bus.WithID("twice"))
	}
	k.Deliver(Charge{"2", "later"})
	assert.Empty(t, bustest.Published[Paid](k))
	assert.Equal(t, 1, k.Parked()[0].Behind)
	assert.Equal(t, "Shop.Reminder", k.Scheduled()[0].Type)

	k.SendScheduled(time.Hour)
	assert.Empty(t, bustest.Published[Reminder](k))
	k.SendScheduled(24 * time.Hour)
	assert.Equal(t, []*Paid{{"2"}}, bustest.Published[*Paid](k))
	assert.Equal(t, []int{1, 1, 0}, []int{k.SkipCooldowns(), k.SkipCooldowns(), k.SkipCooldowns()})
	assert.Equal(t, []Paid{{"2"}, {"1"}}, bustest.Published[Paid](k))
}

func TestServiceWithoutADatabaseBesideAnother(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	d := testenv.Must(bus.NewWithoutDB(k, config))
	var attempts []int
	bus.HandleNoTx(d.Listen(bus.Listener{Queue: "mail", Bind: []string{"audit"}}), func(ctx context.Context, _ Paid) error {
		attempts = append(attempts, handler.DeliveryOf(ctx).Attempt)
		return errors.New("no mail server")
	})
	k.Start(d)
	startPayments(k)
	k.Deliver(Charge{Order: "1"})
	assert.Equal(t, []int{1, 1, 1, 0}, []int{k.SkipCooldowns(), k.SkipCooldowns(), k.SkipCooldowns(), k.SkipCooldowns()})
	assert.Len(t, k.DeadLetters(), 1)
	assert.NoError(t, d.Stop())
	assert.Equal(t, []int{1, 2, 3, 4}, attempts)
}

type (
	Renamed  struct{ Version int64 }
	Repriced struct{ Version int64 }
)

func (Renamed) MessageType() string  { return "Shop.Renamed" }
func (Repriced) MessageType() string { return "Shop.Repriced" }

func newBookShuffle(titleVersion, priceVersion string) bustest.Shuffle {
	return bustest.Shuffle{Seed: 7, Rounds: 4, Events: []any{Renamed{1}, Repriced{2}, Repriced{3}}, Start: func(k *bustest.Kit) func() any {
		db := k.DB()
		db.MustExec("CREATE TABLE books (id, title, price, v1, v2); INSERT INTO books VALUES (1, 0, 0, 0, 0)")
		s := sqlite.New(db)
		apply := func(ctx context.Context, tx *sqlx.Tx, column, versionColumn string, version int64) error {
			field := versioning.New(s, versioning.Columns{Table: "books", Key: []string{"id"}, Version: versionColumn, Values: []string{column}})
			_, err := field.Apply(ctx, tx, versioning.Key{1}, version, version)
			return err
		}
		b := testenv.Must(bus.New(s, k, config))
		l := b.Listen(bus.Listener{Queue: "copy"})
		bus.Handle(l, func(ctx context.Context, tx *sqlx.Tx, e Renamed) error {
			return apply(ctx, tx, "title", titleVersion, e.Version)
		})
		bus.Handle(l, func(ctx context.Context, tx *sqlx.Tx, e Repriced) error {
			return apply(ctx, tx, "price", priceVersion, e.Version)
		})
		k.Start(b)
		return func() any { return testenv.Must(db.QueryRowx("SELECT title, price FROM books").SliceScan()) }
	}}
}

type failures struct {
	*testing.T
	strings.Builder
}

func (f *failures) Fatalf(format string, args ...any) { fmt.Fprintf(&f.Builder, format, args...) }

func TestShuffleCatchesOneVersionForTwoFields(t *testing.T) {
	t.Parallel()
	newBookShuffle("v1", "v2").Check(t)
	caught := &failures{T: t}
	newBookShuffle("v1", "v1").Check(caught)
	assert.Regexp(t, `(?s)seed 7, round 1 .*want \{Outcome:\[1 3\].*got  \{Outcome:\[0 3\].*Events\[2\] bustest_test.Repriced\{Version:3\}`, caught.String())
}

func TestShuffleFailsIfTheGivenOrderHasUnexpectedDeadLetters(t *testing.T) {
	t.Parallel()
	caught := &failures{T: t}
	newBookShuffle("no_such_column", "no_such_column").Check(caught)
	assert.Regexp(t, "cause 3 dead letters.*no such column", caught.String())
}

func TestDeliverFollowsTheRouteOfARoutedType(t *testing.T) {
	t.Parallel()
	for exchange, expectedFailure := range map[string]string{"payments": "^$", "paymnets": "leads to no listener.*payments"} {
		caught := &failures{T: t}
		k := bustest.New(caught)
		d := testenv.Must(bus.NewWithoutDB(k, config))
		bus.Route[Paid](d, "payments")
		var callCount atomic.Int32
		bus.HandleNoTx(d.Listen(bus.Listener{Queue: "mail", Bind: []string{exchange}}), func(context.Context, Paid) error {
			callCount.Add(1)
			return nil
		})
		k.Start(d)
		k.Deliver(Paid{})
		assert.Regexp(t, expectedFailure, caught.String())
		assert.Equal(t, exchange == "payments", callCount.Load() == 1)
	}
}

func TestTheExample(t *testing.T) { testShipping(t) }
