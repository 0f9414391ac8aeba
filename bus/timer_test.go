package bus_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/retry"
)

func publishWith(t *testing.T, s *testharness.Service, key string, options ...bus.PublishOption) error {
	return s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
		return s.Publish(ctx, tx, testharness.Event{Key: key}, options...)
	})
}

func TestScheduledMessagesSurviveARestartAndCanBeCancelled(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		first := w.Service(noRelay)
		w.Start(first)
		began := time.Now()
		for key, when := range map[string]bus.PublishOption{
			"delayed": bus.WithDelay(time.Second), "timed": bus.WithDueTime(began.Add(time.Second)), "overdue": bus.WithDueTime(began.Add(-time.Hour)),
			"cancelled": bus.WithDelay(time.Hour), "@a@later": bus.WithDueTime(time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)),
		} {
			require.NoError(t, publishWith(t, first, key, when, bus.WithID(key)))
		}
		require.ErrorContains(t, publishWith(t, first, "unset", bus.WithDueTime(time.Time{})), "year 1")
		cancel := func(s *testharness.Service, id string, outcome error) (cancelled bool) {
			require.ErrorIs(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				cancelled = testenv.Must(s.Cancel(ctx, tx, id))
				require.NoError(t, s.Publish(ctx, tx, testharness.Event{Key: "with " + id}, bus.WithDelay(time.Millisecond)))
				return outcome
			}), outcome)
			return cancelled
		}
		assert.True(t, cancel(first, "cancelled", nil))
		assert.True(t, cancel(first, "@a@later", errBoom), "but it is rolled back")
		assert.False(t, cancel(first, "overdue", errBoom), "a relay may have taken another route's copy")
		assert.Equal(t, outbox.Backlog{}, testenv.Must(first.Outbox().Backlog(t.Context())))
		require.NoError(t, first.Stop())

		s, _ := w.Consumer(bus.Listener{Ordered: true}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if e.Key == "delayed" || e.Key == "timed" {
				assert.Greater(t, time.Since(began), 990*time.Millisecond)
			}
			return testharness.Record(ctx, tx, e)
		})
		w.Publish(s, "@a@now")
		w.WaitForProcessedKeys("delayed", "timed", "overdue", "with cancelled", "@a@now")
		assert.False(t, cancel(s, "delayed", errBoom), "it has left")
		left := testenv.Must(s.Outbox().Scheduled(t.Context(), 0, 10))
		require.Len(t, left, 1)
		assert.Equal(t, []any{"@a@later", "a", true}, []any{left[0].ID, left[0].Key, left[0].DueIn > 24*time.Hour})
		testenv.WaitUntilEqual(t, 1, func() int { return w.Metric("outbox.scheduled").Total })
		testenv.WaitUntilEqual(t, bus.Healthy, statusOf(t, s))
	})
}

func TestScheduledMessagesNeedNoPollAndLeaveOnceOverManyRelays(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		keys := testharness.Keys(60)
		var relays []*testharness.Service
		for range 3 {
			relays = append(relays, w.Service(func(s *testharness.Settings) { s.Relay.PollInterval, s.Relay.BatchSize = time.Hour, 7 }))
			w.Start(relays[len(relays)-1])
		}
		due := bus.WithDueTime(time.Now().Add(time.Second))
		for i, key := range keys {
			require.NoError(t, publishWith(t, relays[i%3], key, due))
		}
		testenv.WaitUntilEqual(t, 0, func() int { return w.DB.Rows("millbus_scheduled")() + w.DB.Rows("millbus_outbox")() })
		testenv.WaitUntilEqual(t, len(keys), testharness.Depth(w.InQueue(w.Queue)))
	}, testenv.Engines...)
}

func TestExpiredMessageReachesNoHandler(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, l := w.Consumer(bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if e.Key == "cooling" {
				return errBoom
			}
			return testharness.Record(ctx, tx, e)
		})
		require.NoError(t, publishWith(t, s, "in time", bus.WithDeliverBy(time.Now().Add(time.Hour))))
		w.WaitForProcessedKeys("in time") // RabbitMQ would itself remove an expired message that no consumer is ready for
		require.NoError(t, publishWith(t, s, "late", bus.WithDeliverBy(time.Now())))
		foreign, unreadable := testharness.Envelope("foreign"), testharness.Envelope("unreadable")
		foreign.Headers[contracts.HeaderDeliverBy], unreadable.Headers[contracts.HeaderDeliverBy] = "2020-01-01T00:00:00+03:00", "soon"
		w.SendRaw(foreign, unreadable)
		w.WaitForProcessedKeys("in time", "unreadable")
		testenv.WaitUntilEqual(t, 2, w.Counted("expired"))

		deadline := time.Now().Add(2 * time.Second)
		require.NoError(t, publishWith(t, s, "cooling", bus.WithDeliverBy(deadline)))
		testenv.WaitUntilEqual(t, 3, func() int {
			if time.Now().After(deadline) {
				testenv.Must(l.Inbox.SkipCooldowns(t.Context()))
			}
			return w.Counted("expired")()
		})
		assert.Zero(t, testenv.Must(l.Inbox.Count(t.Context())))
		assert.Zero(t, w.Counted("dead_lettered")())
	}, testenv.Engines...)
}

func TestScheduledMessagesOfOneKeyKeepTheirOrder(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var s *testharness.Service
		order := newSequence(t)
		for range 3 {
			s, _ = w.Consumer(bus.Listener{Ordered: true, Retry: quickRetry}, order.handle, func(s *testharness.Settings) { s.Relay.BatchSize = 5 })
		}
		names := keyed(100, "a")
		events := make([]testharness.Event, len(names))
		for i, name := range names {
			events[i].Key = name
		}
		require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			return s.Publish(ctx, tx, bus.Many(events), bus.WithDelay(1500*time.Millisecond))
		}))
		w.WaitForProcessedKeys(names...)
	}, testenv.Postgres, testenv.MySQL)
}

func TestResettingTimersOfOtherIDsDoesNotWait(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		w.Start(s)
		require.NoError(t, publishWith(t, s, "", bus.WithID("a"), bus.WithDelay(time.Hour)))
		open := map[string]testharness.Tx{"a": testenv.Must(s.Begin(t.Context())), "b": testenv.Must(s.Begin(t.Context()))}
		for id, tx := range open {
			assert.Equal(t, id == "a", testenv.Must(s.Cancel(t.Context(), tx, id)))
		}
		for id, tx := range open {
			require.NoError(t, s.Publish(t.Context(), tx, testharness.Event{}, bus.WithID(id), bus.WithDelay(time.Hour)))
			require.NoError(t, tx.Commit())
		}
	}, testenv.Postgres, testenv.MySQL)
}

func TestCancelFailsIfACopyLeavesMeanwhile(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		w.Start(s)
		for range 2 { // as two routes would
			require.NoError(t, publishWith(t, s, "", bus.WithID("a"), bus.WithDelay(time.Hour)))
		}
		relay := w.DB.MustBegin()
		defer relay.Rollback()
		relay.MustExec("DELETE FROM millbus_scheduled WHERE seq = 1")
		result := make(chan error)
		go func() {
			result <- s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				_, err := s.Cancel(ctx, tx, "a")
				return err
			})
		}()
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"))
		require.NoError(t, relay.Commit())
		require.ErrorContains(t, testenv.Receive(t, result), "deleted 1 of 2 scheduled rows")
		assert.Equal(t, 1, w.DB.Rows("millbus_scheduled")())
	}, testenv.Postgres)
}

func TestCancelSeesPastTheTransactionsSnapshot(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		w.Start(s)
		cancelAfterSnapshot := func(id, firstStatement string) (cancelled bool, err error) {
			err = s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				require.NoError(t, tx.Exec(ctx, firstStatement))
				testenv.Must(tx.Number(ctx, "SELECT COUNT(*) FROM ledger"))
				require.NoError(t, publishWith(t, s, "", bus.WithID(id), bus.WithDelay(time.Hour)))
				cancelled, err = s.Cancel(ctx, tx, id)
				return err
			})
			return cancelled, err
		}
		assert.True(t, testenv.Must(cancelAfterSnapshot("a", "SELECT 1")))
		assert.Zero(t, w.DB.Rows("millbus_scheduled")())
		if w.DB.Store.IsPostgres() {
			_, err := cancelAfterSnapshot("b", "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
			require.ErrorContains(t, err, "after this transaction's snapshot")
		}
	}, testenv.Postgres, testenv.PostgresPgx, testenv.MySQL, testenv.MySQLPlain)
}
