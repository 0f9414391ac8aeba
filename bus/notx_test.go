package bus_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testhook"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

func TestHandlerWithoutATransactionKeepsDedupeAndRetries(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var calls runs
		s := w.Service()
		bus.HandleNoTx(w.Listen(s, bus.Listener{}), func(ctx context.Context, _ testharness.Event) error {
			if calls.add(ctx) == 1 {
				return errBoom
			}
			return nil
		})
		w.Start(s)
		w.Send("a")
		testenv.WaitUntilEqual(t, 1, w.Counted("handled"))
		w.Send("a")
		testenv.WaitUntilEqual(t, 1, w.Counted("repeated"))
		assert.Equal(t, []int{1, 2}, calls.seen())
		assert.Equal(t, 1, w.DB.Rows("millbus_inbox WHERE body IS NULL")())
	})
}

func TestFinishRecordsTheResultOnce(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var calls runs
		s := w.Service()
		bus.HandleNoTx(w.Listen(s, bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(0, 0)}}), func(ctx context.Context, e testharness.Event) error {
			record := func(result error) error {
				return s.Finish(ctx, func(ctx context.Context, tx testharness.Tx) error {
					assert.NoError(t, testharness.Record(ctx, tx, e))
					return result
				})
			}
			if calls.add(ctx) == 1 {
				_ = record(errBoom)
				return nil // forgets that nothing was recorded
			}
			assert.NoError(t, record(nil))
			assert.ErrorContains(t, record(nil), "already committed")
			return errBoom // too late to matter
		})
		w.Start(s)
		w.Send("a")
		testenv.WaitUntilEqual(t, 1, w.Counted("handled"))
		w.WaitForProcessedKeys("a")
		assert.Equal(t, []int{1, 2}, calls.seen())
	})
}

func TestSlowHandlerKeepsItsLeaseAndNoConnection(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var calls runs
		slow := newBarrier()
		var services []*testharness.Service
		for range 2 {
			s := w.Service(func(s *testharness.Settings) { s.PoolSize, s.InboxLease = 1, 6*time.Second })
			bus.HandleNoTx(w.Listen(s, bus.Listener{}), func(ctx context.Context, _ testharness.Event) error {
				calls.add(ctx)
				return slow.wait(ctx)
			})
			w.Start(s)
			services = append(services, s)
		}
		w.Send("a")
		testenv.Receive(t, slow.reached)
		firstLease := w.DB.Number("SELECT due_at FROM millbus_inbox")
		testenv.WaitUntilEqual(t, true, func() bool { return w.DB.Number("SELECT due_at FROM millbus_inbox") > firstLease+7_000_000 })
		for _, s := range services {
			assert.NoError(t, s.DB.Ping(t.Context()), "the pool's one connection is free")
		}
		slow.open()
		testenv.WaitUntilEqual(t, 1, w.Counted("handled"))
		assert.Equal(t, []int{1}, calls.seen())
	}, testenv.Engines...)
}

// Otherwise a message that ends the process would stay with the broker, and run again after its dead letter.
func TestBrokerHasTheAckBeforeAHandlerWithoutATransactionRuns(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		broker := w.Broker.Client(t).(testhook.Counter)
		s := w.Service()
		bus.HandleNoTx(w.Listen(s, bus.Listener{}), func(ctx context.Context, _ testharness.Event) error {
			assert.Zero(t, testenv.Must(broker.Unsettled(ctx, w.Queue)))
			return nil
		})
		w.Start(s)
		w.Send("a")
		testenv.WaitUntilEqual(t, 1, w.Counted("handled"))
	}, testenv.SQLite)
}
