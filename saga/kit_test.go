package saga_test

import (
	"bytes"
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/bus/bustest"
	"github.com/millbus/millbus/bus/bustest/pgtest"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/saga"
	"github.com/millbus/millbus/store/postgres"
	"github.com/millbus/millbus/store/sqlite"
)

type (
	trip     struct{ Booked, Paid bool }
	book     struct{ Trip string }
	pay      struct{ Trip string }
	reserve  struct{}
	reserved struct{}
	expired  struct{}
)

func (book) MessageType() string     { return "Book" }
func (pay) MessageType() string      { return "Pay" }
func (reserve) MessageType() string  { return "Reserve" }
func (reserved) MessageType() string { return "Reserved" }
func (expired) MessageType() string  { return "Expired" }

func newKitBus(k *bustest.Kit, db *sqlx.DB, service string) *bus.Bus[*sqlx.Tx] {
	return testenv.Must(bus.New(sqlite.New(db), k, bus.Config{Service: service, Logger: slog.New(slog.DiscardHandler)}))
}

func readState(b interface{ Admin() *admin.Service }, id string) string {
	instances := testenv.Must(b.Admin().ListSagaInstances(context.Background(), admin.SagaFilter{ID: id}))
	if len(instances) == 0 {
		return ""
	}
	return instances[0].Status.String() + " " + string(instances[0].State)
}

// defineTrip starts on either of two types, and completes on the reply to its own message, or on a timeout.
func defineTrip[Tx any](b *bus.Bus[Tx]) {
	bus.RouteToQueue[reserve](b, "hotel")
	trips := saga.New[trip](b.Listen(bus.Listener{Queue: "trips"}), "trip")
	trips.StartOn(func(m book) string { return m.Trip }, func(ctx context.Context, tx Tx, s *saga.Instance[trip], _ book) error {
		s.State.Booked = true
		s.SetTimeout("hotel", 48*time.Hour, &expired{})
		return b.Publish(ctx, tx, reserve{})
	})
	trips.StartOn(func(m *pay) string { return m.Trip }, func(_ context.Context, _ Tx, s *saga.Instance[trip], _ *pay) error {
		s.State.Paid = true
		return nil
	})
	trips.On(nil, func(_ context.Context, _ Tx, s *saga.Instance[trip], _ reserved) error {
		s.Complete()
		return nil
	})
	trips.OnTimeout(func(_ context.Context, _ Tx, s *saga.Instance[trip], _ expired) error {
		s.State.Booked = false
		s.Complete()
		return nil
	})
}

func TestReplyFindsItsInstanceByTheHeader(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	b, hotel := newKitBus(k, k.DB(), "trips"), newKitBus(k, k.DB(), "hotel")
	defineTrip(b)
	bus.RouteToQueue[reserved](hotel, "trips")
	bus.Handle(hotel.Listen(bus.Listener{Queue: "hotel"}), func(ctx context.Context, tx *sqlx.Tx, _ reserve) error { return hotel.Publish(ctx, tx, reserved{}) })
	k.Start(b, hotel)
	k.Deliver(pay{"rome"})
	k.Deliver(book{"rome"})
	assert.Equal(t, `completed {"Booked":true,"Paid":true}`, readState(b, "rome"))
	assert.Empty(t, k.Scheduled())

	k.Deliver(reserved{})
	require.Len(t, k.DeadLetters(), 1)
	assert.Contains(t, k.DeadLetters()[0].Error, "the saga-id header is empty")
}

func TestKitListsOnceWhatReplicasShare(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	db := k.DB()
	replicas := []*bus.Bus[*sqlx.Tx]{newKitBus(k, db, "trips"), newKitBus(k, db, "trips"), newKitBus(k, db, "trips")}
	for _, b := range replicas {
		defineTrip(b)
		k.Start(b)
	}
	require.NoError(t, replicas[0].Stop())
	k.Deliver(book{"rome"})
	k.Deliver(reserved{})
	k.Deliver(reserved{}, bus.WithHeader("saga-id", "oslo"))
	assert.Len(t, k.Scheduled(), 1)
	assert.Len(t, k.DeadLetters(), 1)
	assert.Len(t, k.Parked(), 1)
}

func TestParkedRequestIsNotReportedAsHandled(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	b := newKitBus(k, k.DB(), "trips")
	defineTrip(b)
	bus.RouteToQueue[reserved](b, "trips")
	k.Start(b)
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := b.Request[expired](ctx, reserved{}, bus.WithHeader("saga-id", "oslo"))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestVirtualClockDrivesSagasOnPostgreSQL(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	pool := pgtest.NewPool(t, testenv.RequireEnv(t, servers.PostgresVariable))
	b := testenv.Must(bus.New(postgres.NewPgx(pool), k, bus.Config{Service: "trips", MultiTenant: true, Logger: slog.New(slog.DiscardHandler)}))
	defineTrip(b)
	k.Start(b)
	acme := k.ForTenant("acme")
	acme.Deliver(book{"rome"})
	k.ForTenant("other").Deliver(reserved{}, bus.WithHeader("saga-id", "rome"))
	assert.Len(t, bustest.Published[reserve](acme), 1)
	assert.Empty(t, bustest.Published[reserve](k.ForTenant("other")))
	assert.Zero(t, k.SkipCooldowns(), "an early message has no cooldown")

	k.Advance(time.Hour - time.Second)
	assert.Empty(t, k.DeadLetters())
	k.Advance(time.Second)
	assert.Len(t, k.DeadLetters(), 1)
	k.Advance(47*time.Hour - time.Second)
	assert.Equal(t, `running {"Booked":true,"Paid":false}`, readState(b, "rome"))
	k.Advance(time.Second)
	assert.Equal(t, `completed {"Booked":false,"Paid":false}`, readState(b, "rome"))
	k.Advance(30 * 24 * time.Hour)
	acme.Deliver(pay{"rome"})
	assert.Equal(t, `running {"Booked":false,"Paid":true}`, readState(b, "rome"), "the retention has ended")
}

func TestShuffleWorksOnASaga(t *testing.T) {
	t.Parallel()
	type tally struct{ Count int }
	bustest.Shuffle{Rounds: 5, Events: []any{book{"a"}, pay{"a"}, pay{"a"}}, Start: func(k *bustest.Kit) func() any {
		b := newKitBus(k, k.DB(), "trips")
		s := saga.New[tally](b.Listen(bus.Listener{Queue: "trips"}), "tally")
		s.StartOn(func(m book) string { return m.Trip }, func(context.Context, *sqlx.Tx, *saga.Instance[tally], book) error { return nil })
		s.On(func(m pay) string { return m.Trip }, func(_ context.Context, _ *sqlx.Tx, i *saga.Instance[tally], _ pay) error {
			i.State.Count++
			return nil
		})
		k.Start(b)
		return func() any {
			assert.Equal(t, `running {"Count":2}`, readState(b, "a"))
			return nil
		}
	}}.Check(t)
}

// startVersion runs a replica whose handler applies change to the state of the instance "a".
func startVersion[S any](k *bustest.Kit, db *sqlx.DB, change func(*S), options ...saga.Option) *bus.Bus[*sqlx.Tx] {
	b := newKitBus(k, db, "trips")
	s := saga.New[S](b.Listen(bus.Listener{Queue: "trips"}), "trip", options...)
	handle := func(_ context.Context, _ *sqlx.Tx, instance *saga.Instance[S], _ book) error {
		change(&instance.State)
		return nil
	}
	s.StartOn(func(book) string { return "a" }, handle)
	s.On(nil, handle)
	k.Start(b)
	return b
}

func TestOlderReplicaKeepsNewerState(t *testing.T) {
	t.Parallel()
	type (
		original struct{ Count int }
		extended struct {
			Count int
			Note  string
		}
		renamed struct{ Total int }
	)
	k := bustest.New(t)
	db := k.DB()
	deliverTo := func(b *bus.Bus[*sqlx.Tx]) string {
		k.Deliver(book{})
		require.NoError(t, b.Stop())
		return readState(b, "a")
	}
	increment := func(s *original) { s.Count++ }
	deliverTo(startVersion(k, db, func(s *extended) { s.Note = "new" }))
	assert.Equal(t, `running {"Count":1,"Note":"new"}`, deliverTo(startVersion(k, db, increment)))

	version2 := saga.Version(2, func(_ int, state []byte) ([]byte, error) {
		return bytes.Replace(state, []byte("Count"), []byte("Total"), 1), nil
	})
	assert.Equal(t, `running {"Total":11}`, deliverTo(startVersion(k, db, func(s *renamed) { s.Total += 10 }, version2)))
	assert.Equal(t, `running {"Total":11}`, deliverTo(startVersion(k, db, increment)))
	assert.Zero(t, k.Parked()[0].Attempts)
	b := startVersion(k, db, func(s *renamed) { s.Total += 10 }, version2)
	k.Advance(time.Minute)
	assert.Equal(t, `running {"Total":21}`, readState(b, "a"))
}

func TestStartReportsEachError(t *testing.T) {
	t.Parallel()
	type hidden struct {
		Shown  int
		secret int //nolint:unused // it would be lost
	}
	k := bustest.New(t)
	b := newKitBus(k, k.DB(), "trips")
	l := b.Listen(bus.Listener{Queue: "trips"})
	handle := func(context.Context, *sqlx.Tx, *saga.Instance[trip], book) error { return nil }
	s := saga.New[trip](l, "trip", saga.Retention(0), saga.Version(2, nil))
	s.StartOn(nil, handle)
	s.On(nil, handle)
	s.On(nil, handle)
	saga.New[hidden](l, "trip")
	saga.New[[]string](l, "")
	err := b.Start(t.Context())
	for _, expected := range []string{
		"saga/kit_test.go:", "Retention is 0s", "Version is 2", "StartOn requires a function", "already has an On handler", "has no StartOn handler",
		"field secret", `already has a saga named "trip"`, "must be a struct", "the saga's name is empty",
	} {
		assert.ErrorContains(t, err, expected)
	}
}
