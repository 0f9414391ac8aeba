package bus_test

import (
	"context"
	"database/sql"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/store/mysql"
	"github.com/millbus/millbus/store/postgres"
	"github.com/millbus/millbus/store/sqlite"
)

const backlogSize = 40

// startOnBacklog starts a service with one worker, whose first call waits until a backlog has been prefetched.
func startOnBacklog[Tx any](t *testing.T, w *testharness.Fixture, s *store.Store[Tx], handle func(context.Context, Tx, testharness.Event) error) {
	w.Declare()
	w.Send(testharness.Keys(backlogSize)...)
	b := testenv.Must(bus.New(s, w.Broker, w.Config()))
	t.Cleanup(func() { assert.NoError(t, b.Stop()) })
	barrier := newBarrier()
	bus.Handle(b.Listen(w.Listener(bus.Listener{Concurrency: 1, Prefetch: backlogSize, Retry: noRetries})), func(ctx context.Context, tx Tx, e testharness.Event) error {
		return errors.Join(barrier.wait(ctx), handle(ctx, tx, e))
	})
	w.Start(b)
	testenv.WaitUntilEqual(t, 0, testharness.Depth(w.InQueue(w.Queue)))
	barrier.open()
}

func TestTransactionFailsAfterItsHandlerReturned(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		keys := testharness.Keys(backlogSize)
		w.Send(keys...)
		previous := make(chan testharness.Tx, 1)
		w.Consumer(bus.Listener{Concurrency: 1, Prefetch: backlogSize}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			select {
			case kept := <-previous:
				assert.Error(t, testharness.Record(ctx, kept, testharness.Event{Key: "late"}))
			default:
			}
			previous <- tx
			return testharness.Record(ctx, tx, e)
		})
		w.WaitForProcessedKeys(keys...)
	})
}

func TestBeginRunsForEveryTransaction(t *testing.T) {
	type unitOfWork struct {
		tx        *sql.Tx
		messageID string
	}
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		open := map[testenv.Store]func(*sql.DB, ...store.Option) *store.Store[*sql.Tx]{
			testenv.Postgres: postgres.NewSQL, testenv.MySQL: mysql.NewSQL, testenv.SQLite: sqlite.NewSQL,
		}[w.DB.Store]
		s := store.BegunBy(open(w.DB.DB.DB), func(ctx context.Context, options *sql.TxOptions) (*sql.Conn, unitOfWork, error) {
			conn, err := w.DB.Conn(ctx)
			if err != nil {
				return nil, unitOfWork{}, err
			}
			tx, err := conn.BeginTx(ctx, options)
			return conn, unitOfWork{tx, handler.DeliveryOf(ctx).ID}, err
		}, func(work unitOfWork) *sql.Tx { return work.tx })
		startOnBacklog(t, w, s, func(ctx context.Context, work unitOfWork, _ testharness.Event) error {
			_, err := work.tx.ExecContext(ctx, w.DB.Rebind("INSERT INTO ledger VALUES (?)"), work.messageID)
			return err
		})
		w.WaitForProcessedKeys(testharness.Keys(backlogSize)...)
	}, testenv.Engines...)
}

func TestWrapRunsFirstInEveryTransaction(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var transactionCount atomic.Int64
		s := store.Adapt(postgres.New(w.DB.DB), store.Adapter[*sqlx.Tx, *sqlx.Tx]{
			Wrap: func(ctx context.Context, tx *sqlx.Tx) (context.Context, *sqlx.Tx, error) {
				level := []string{"REPEATABLE READ", "READ COMMITTED"}[transactionCount.Add(1)%2]
				_, err := tx.ExecContext(ctx, "SET TRANSACTION ISOLATION LEVEL "+level)
				assert.NoError(t, err)
				return ctx, tx, err
			},
			Unwrap: func(tx *sqlx.Tx) *sqlx.Tx { return tx },
		})
		startOnBacklog(t, w, s, func(ctx context.Context, tx *sqlx.Tx, e testharness.Event) error {
			_, err := tx.ExecContext(ctx, "INSERT INTO ledger VALUES ($1)", e.Key)
			return err
		})
		w.WaitForProcessedKeys(testharness.Keys(backlogSize)...)
	}, testenv.Postgres)
}

func newBusOnPool(t *testing.T, w *testharness.Fixture, pool *sqlx.DB, config bus.Config) *bus.Bus[*sqlx.Tx] {
	b := testenv.Must(bus.New(dburl.Store(pool), w.Broker, config))
	t.Cleanup(func() { assert.NoError(t, b.Stop()) })
	return b
}

func TestEveryBusThatPublishesInATransactionIsWoken(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		sharedStore := dburl.Store(w.DB.DB)
		var buses []*bus.Bus[*sqlx.Tx]
		for _, service := range []string{"first", "second"} {
			config := w.Config()
			config.Service, config.Relay.PollInterval = service, time.Hour
			b := testenv.Must(bus.New(sharedStore, w.Broker, config))
			t.Cleanup(func() { assert.NoError(t, b.Stop()) })
			bus.Route[testharness.Event](b, w.Exchange)
			w.Start(b)
			buses = append(buses, b)
		}
		for round := range 5 { // a relay that has just started or sent polls once more by itself
			require.NoError(t, buses[0].InTx(t.Context(), func(ctx context.Context, tx *sqlx.Tx) error {
				return errors.Join(buses[0].Publish(ctx, tx, testharness.Event{}), buses[1].Publish(ctx, tx, testharness.Event{}))
			}))
			testenv.WaitUntilEqual(t, 2*(round+1), testharness.Depth(w.InQueue(w.Queue)))
		}
	}, testenv.Engines...)
}

func TestBusesOnOnePoolLeaveAConnectionFree(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		pool := testenv.Must(dburl.Open(w.DB.URL))
		t.Cleanup(func() { _ = pool.Close() })
		pool.SetMaxOpenConns(4)
		barrier := newBarrier()
		defer barrier.open()
		for _, service := range []string{"first", "second"} {
			config := w.Config()
			config.Service = service
			b := newBusOnPool(t, w, pool, config)
			bus.Handle(b.Listen(w.Listener(bus.Listener{Queue: w.Broker.Name(service)})), func(ctx context.Context, _ *sqlx.Tx, _ testharness.Event) error {
				return barrier.wait(ctx)
			})
			w.Start(b)
		}
		w.Send(testharness.Keys(10)...)
		testenv.WaitUntilEqual(t, true, func() bool { return len(barrier.reached) >= 3 })
		assert.Never(t, func() bool { return len(barrier.reached) > 3 }, time.Second, 50*time.Millisecond)
	}, testenv.Postgres, testenv.MySQL)
}
