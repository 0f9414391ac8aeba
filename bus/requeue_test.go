package bus_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

const requeueCycles = 25

func newWorldWithDeliveryLimit(t *testing.T, store testenv.Store, ordered bool) *testharness.Fixture {
	w := testharness.NewFixture(t, testenv.NewDatabase(t, store), testenv.NewBroker(t, testenv.Quorum))
	w.Ordered = ordered
	arguments := map[string]any{"x-queue-type": "quorum", "x-delivery-limit": 5, "x-single-active-consumer": ordered}
	testenv.Must(w.Broker.Channel(t).QueueDeclare(w.Queue, true, false, false, false, arguments))
	w.Declare()
	return w
}

func TestRestartsNeverExhaustADeliveryLimit(t *testing.T) {
	for _, ordered := range []bool{false, true} {
		t.Run(fmt.Sprint("ordered=", ordered), func(t *testing.T) {
			testenv.Each(t, []testenv.Store{testenv.Postgres, testenv.MySQL}, func(t *testing.T, store testenv.Store) {
				w := newWorldWithDeliveryLimit(t, store, ordered)
				messages := keyed(10, testharness.Keys(20)...)
				w.Send(messages...)
				for range requeueCycles {
					barrier := newBarrier()
					s, _ := w.Consumer(bus.Listener{Concurrency: 1, Prefetch: 100}, func(ctx context.Context, _ testharness.Tx, _ testharness.Event) error { return barrier.wait(ctx) },
						func(s *testharness.Settings) { s.DrainTimeout = 50 * time.Millisecond })
					testenv.Receive(t, barrier.reached)
					require.ErrorIs(t, s.Stop(), bus.ErrDrainTimeout)
					s.ClosePool()
				}
				order := newSequence(t)
				w.Consumer(bus.Listener{}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
					if ordered {
						defer order.enter(e)()
					}
					return testharness.Record(ctx, tx, e)
				})
				w.WaitForProcessedKeys(messages...)
			})
		})
	}
}

func TestRestartsWithoutADatabaseNeverExhaustADeliveryLimit(t *testing.T) {
	t.Parallel()
	w := newWorldWithDeliveryLimit(t, testenv.SQLite, false)
	keys := testharness.Keys(10)
	w.Send(keys...)
	for range requeueCycles {
		config := w.Config()
		config.DrainTimeout = time.Millisecond
		d, barrier := testenv.Must(bus.NewWithoutDB(w.Broker, config)), newBarrier()
		t.Cleanup(func() { _ = d.Stop() })
		bus.HandleNoTx(d.Listen(w.Listener(bus.Listener{})), func(ctx context.Context, _ testharness.Event) error { return barrier.wait(ctx) })
		w.Start(d)
		for range keys {
			testenv.Receive(t, barrier.reached)
		}
		require.ErrorIs(t, d.Stop(), bus.ErrDrainTimeout)
	}
	w.Consumer(bus.Listener{}, testharness.Record)
	w.WaitForProcessedKeys(keys...)
}
