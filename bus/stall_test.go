package bus_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

func getProblems(t *testing.T, s *testharness.Service) func() string {
	return func() string { return strings.Join(s.Health(t.Context()).Problems, "; ") }
}

func TestHandlersThatIgnoreTheirContextStopNoOtherListener(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		const poolSize = 4
		s := w.Service(func(s *testharness.Settings) { s.PoolSize = poolSize })
		barrier := newBarrier()
		defer barrier.open()
		blocked := w.Listen(s, bus.Listener{Concurrency: poolSize, Timeout: 500 * time.Millisecond, Retry: noRetries, DeadLettersInTable: true})
		blocked.Handle(func(_ context.Context, tx testharness.Tx, e testharness.Event) error {
			if w.DB.Store.IsPostgres() && w.DB.Store != testenv.PgBouncer {
				_ = tx.Exec(context.Background(), "SELECT pg_sleep(100)")
			}
			_ = barrier.wait(context.Background())
			return testharness.Record(context.Background(), tx, e)
		})
		otherQueue := w.Broker.Name("other")
		bus.RouteToQueue[testharness.FollowUpEvent](s, otherQueue)
		w.Listen(s, bus.Listener{Queue: otherQueue, Bind: []string{}}).HandleFollowUp(func(ctx context.Context, tx testharness.Tx, e testharness.FollowUpEvent) error {
			return testharness.Record(ctx, tx, testharness.Event{Key: e.Key})
		})
		w.Start(s)
		w.Send(testharness.Keys(poolSize)...)

		testenv.WaitUntilEqual(t, "the listener on "+w.Queue+" has 4 handlers running past the timeout", getProblems(t, s))
		assert.Equal(t, poolSize, w.Logs.Count(`msg="handler ignores its context`))
		require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			return s.Publish(ctx, tx, testharness.FollowUpEvent{Key: "other"})
		}))
		w.WaitForProcessedKeys("other")
		assert.Equal(t, "millbus.Timeout", w.WaitForDeadLetters(blocked.DeadLetters(), poolSize)[0].ErrorType)

		barrier.open()
		testenv.WaitUntilEqual(t, "", getProblems(t, s))
		w.WaitForProcessedKeys("other")
	})
}

func TestSlowHandlersLeaveAConnectionForAnotherListener(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, barrier := w.Service(), newBarrier()
		defer barrier.open()
		w.Listen(s, bus.Listener{Timeout: time.Hour}).Handle(func(ctx context.Context, _ testharness.Tx, _ testharness.Event) error { return barrier.wait(ctx) })
		otherExchange := w.Broker.Name("other")
		w.Listen(s, bus.Listener{Queue: otherExchange, Bind: []string{otherExchange}}).Handle(testharness.Record)
		w.Start(s)
		w.Send(testharness.Keys(20)...)
		testenv.WaitUntilEqual(t, true, func() bool { return len(barrier.reached) >= 6 })
		w.Exchange = otherExchange
		w.Send("other")
		w.WaitForProcessedKeys("other")
	}, testenv.Postgres, testenv.MySQL)
}

func TestLeaseOfAHandlerThatIgnoresItsContextEnds(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, barrier := w.Service(), newBarrier()
		defer barrier.open()
		l := w.Listen(s, bus.Listener{Timeout: 100 * time.Millisecond, Retry: noRetries})
		lateErr := make(chan error, 1)
		bus.HandleNoTx(l, func(ctx context.Context, e testharness.Event) error {
			_ = barrier.wait(context.Background())
			lateErr <- s.Finish(context.WithoutCancel(ctx), func(ctx context.Context, tx testharness.Tx) error { return testharness.Record(ctx, tx, e) })
			return nil
		})
		w.Start(s)
		w.Send("a")
		assert.Equal(t, "millbus.Timeout", w.WaitForDeadLetters(l.DeadLetters(), 1)[0].ErrorType)
		barrier.open()
		assert.ErrorContains(t, testenv.Receive(t, lateErr), "lease was lost")
		assert.Empty(t, w.ListProcessedKeys())
	}, testenv.Engines...)
}

func TestLeaseIsRenewedAfterAFailedFinish(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var calls runs
		s, barrier := w.Service(func(s *testharness.Settings) { s.InboxLease = 6 * time.Second }), newBarrier()
		defer barrier.open()
		bus.HandleNoTx(w.Listen(s, bus.Listener{}), func(ctx context.Context, e testharness.Event) error {
			calls.add(ctx)
			assert.ErrorIs(t, s.Finish(ctx, func(context.Context, testharness.Tx) error { return errBoom }), errBoom)
			_ = barrier.wait(ctx)
			return s.Finish(ctx, func(ctx context.Context, tx testharness.Tx) error { return testharness.Record(ctx, tx, e) })
		})
		w.Start(s)
		w.Send("a")
		testenv.Receive(t, barrier.reached)
		firstLeaseEnd := w.DB.Number("SELECT due_at FROM millbus_inbox")
		testenv.WaitUntilEqual(t, true, func() bool { return w.DB.Number("SELECT due_at FROM millbus_inbox") > firstLeaseEnd })
		barrier.open()
		w.WaitForProcessedKeys("a")
		assert.Equal(t, []int{1}, calls.seen())
	}, testenv.Engines...)
}

func TestMessageWithUnfinishedAttemptsPausesNoListenerForLong(t *testing.T) {
	for name, leaseToken := range map[string]int{"lost connections": 0, "crashes": 7} {
		t.Run(name, func(t *testing.T) {
			testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
				barrier := newBarrier()
				defer barrier.open()
				var fixed atomic.Bool
				w.Consumer(bus.Listener{Timeout: time.Hour, Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
					switch {
					case e.Key == "slow":
						return barrier.wait(ctx)
					case !fixed.Load():
						return errBoom
					}
					return testharness.Record(ctx, tx, e)
				})
				w.Send("slow", "suspect")
				testenv.Receive(t, barrier.reached)
				testenv.WaitUntilEqual(t, 1, w.Counted("retried"))
				fixed.Store(true)
				w.DB.MustExec(w.DB.Rebind("UPDATE millbus_inbox SET due_at = 0, starts = 2, claim = ? WHERE message_key = ? AND listener = ? AND service = 'test'"),
					leaseToken, []byte("suspect"), w.Queue)
				w.WaitForProcessedKeys("suspect")
				assert.Equal(t, min(leaseToken, 1), w.Logs.Count("pausing other handlers"))
			}, testenv.Postgres, testenv.MySQL)
		})
	}
}

// startStalledKey returns once the first of a key's messages is in its handler, and the rest have left the prefetch.
func startStalledKey(t *testing.T, w *testharness.Fixture, messages []string, changes ...func(*testharness.Settings)) (*testharness.Service, *barrier) {
	w.Ordered = true
	barrier, order := newBarrier(), newSequence(t)
	t.Cleanup(barrier.open)
	s, _ := w.Consumer(bus.Listener{Timeout: time.Hour, Retry: quickRetry}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
		defer order.enter(e)()
		if e.Key == messages[0] {
			if err := barrier.wait(ctx); err != nil {
				return err
			}
		}
		return testharness.Record(ctx, tx, e)
	}, changes...)
	w.Send(messages[0])
	testenv.Receive(t, barrier.reached)
	w.Send(messages[1:]...)
	return s, barrier
}

func TestStalledKeyDelaysNoOtherKey(t *testing.T) {
	for _, c := range []struct {
		store     testenv.Store
		transport testenv.Transport
	}{{testenv.Postgres, testenv.Classic}, {testenv.MySQL, testenv.Quorum}, {testenv.Postgres, testenv.Local}} {
		t.Run(fmt.Sprint(c.store, "-", c.transport), func(t *testing.T) {
			t.Parallel()
			w := testharness.NewFixture(t, testenv.NewDatabase(t, c.store), testenv.NewBroker(t, c.transport))
			stalled, others := keyed(1100, "stalled"), keyed(1, testharness.Keys(25)...)
			_, barrier := startStalledKey(t, w, slices.Concat(stalled[:500], stalled[:1], stalled[500:]))
			w.Send(others...)
			w.WaitForProcessedKeys(others...)
			barrier.open()
			testenv.WaitUntilEqual(t, true, func() bool { return w.DB.Rows("ledger")() > 100 })
			assert.Zero(t, w.DB.Rows("millbus_inbox WHERE listener = ''")(), "the fence is removed")
		})
	}
}

func TestStalledKeyKeepsItsOrderAcrossAStopOrACrash(t *testing.T) {
	for _, crashes := range []bool{false, true} {
		t.Run(fmt.Sprint("crashes=", crashes), func(t *testing.T) {
			testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
				proxy := testenv.NewProxy(t, w.DB.URL)
				messages := keyed(50, "stalled")
				s, _ := startStalledKey(t, w, messages, func(s *testharness.Settings) {
					s.DatabaseURL, s.DrainTimeout, s.InboxLease = proxy.URL, time.Millisecond, 3*time.Second
				})
				testenv.WaitUntilEqual(t, len(messages)-1, w.DB.Rows("millbus_inbox WHERE line IS NOT NULL AND due_at IS NULL"))
				if crashes {
					proxy.Down()
				}
				require.ErrorIs(t, s.Stop(), bus.ErrDrainTimeout)
				w.Consumer(bus.Listener{Retry: quickRetry}, newSequence(t).handle)
				w.WaitForProcessedKeys(messages...)
				testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_inbox WHERE line IS NOT NULL"))
			}, testenv.Postgres, testenv.MySQL)
		})
	}
}

func TestOnePollServesAllListeners(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		first, _ := w.Consumer(bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}}, alwaysFail)
		w.Send("a")
		testenv.WaitUntilEqual(t, 1, w.Counted("retried"))
		require.NoError(t, first.Stop())

		s := w.Service()
		w.Listen(s, bus.Listener{}).Handle(testharness.Record)
		for _, name := range testharness.Keys(199) { // polls of their own would come every 100 s
			w.Listen(s, bus.Listener{Queue: name, Bind: []string{}, Concurrency: 1}).Handle(testharness.Record)
		}
		w.Start(s)
		w.Send("b")
		w.WaitForProcessedKeys("b")
		w.DB.MustExec("UPDATE millbus_inbox SET due_at = 0 WHERE due_at IS NOT NULL")
		w.WaitForProcessedKeys("a", "b")
	}, testenv.SQLite)
}

func TestResendsToAFullQueueBackOff(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		fullQueue, channel := w.Broker.Name("full"), w.Broker.Channel(t)
		testenv.Must(channel.QueueDeclare(fullQueue, true, false, false, false, map[string]any{"x-max-length": 0, "x-overflow": "reject-publish"}))
		require.NoError(t, channel.QueueBind(fullQueue, "", w.Exchange, false, nil))
		s := w.Service()
		w.Start(s)
		w.Publish(s, "a")
		copyCount := testharness.Depth(w.InQueue(w.Queue))
		testenv.WaitUntilEqual(t, 3, copyCount) // at once, after 2 s, and after 4 s more
		assert.Never(t, func() bool { return copyCount() > 3 }, 5*time.Second, 100*time.Millisecond)

		testenv.Must(channel.QueueDelete(fullQueue, false, false, false))
		w.Publish(s, "b")
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
	}, testenv.Postgres, testenv.MySQL)
}
