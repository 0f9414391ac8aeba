package bus_test

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/transport"
)

func TestMessageExistsOnlyIfItsTransactionCommits(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, _ := w.Consumer(bus.Listener{}, testharness.Record)
		publishThen := func(key string, end func() error) testharness.Work {
			return func(ctx context.Context, tx testharness.Tx) error {
				require.NoError(t, s.Publish(ctx, tx, testharness.Event{Key: key}))
				return end()
			}
		}
		require.ErrorIs(t, s.InTx(t.Context(), publishThen("failed", func() error { return errBoom })), errBoom)
		require.Panics(t, func() { _ = s.InTx(t.Context(), publishThen("panicked", func() error { panic("boom") })) })
		require.NoError(t, s.InTx(t.Context(), publishThen("committed", func() error { return nil })))

		own := testenv.Must(s.Begin(t.Context()))
		require.NoError(t, publishThen("own, rolled back", own.Rollback)(t.Context(), own))
		own = testenv.Must(s.Begin(t.Context()))
		require.NoError(t, publishThen("own, committed", own.Commit)(t.Context(), own))

		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
		w.WaitForProcessedKeys("committed", "own, committed")
	})
}

// MySQL and SQLite end a transaction by themselves, as after a deadlock or a full disk.
func TestPublishRefusesATransactionThatTheServerRolledBack(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service(noRelay)
		w.Start(s)
		for _, delay := range []time.Duration{0, time.Hour} {
			require.ErrorIs(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				require.NoError(t, tx.Exec(ctx, "ROLLBACK"))
				return s.Publish(ctx, tx, testharness.Event{}, bus.WithDelay(delay))
			}), store.ErrTxEnded)
		}
		assert.Zero(t, w.DB.Rows("millbus_outbox")()+w.DB.Rows("millbus_scheduled")())
	})
}

func TestTransactionsAreNotMisused(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		w.Start(s)
		require.ErrorContains(t, s.Publish(t.Context(), testharness.Tx{}, testharness.Event{}), "the transaction is nil")
		require.ErrorContains(t, s.Finish(t.Context(), nil), "HandleNoTx")
		var inside context.Context
		require.ErrorContains(t, s.InTx(t.Context(), func(ctx context.Context, _ testharness.Tx) error {
			inside = ctx
			return s.InTx(ctx, nil)
		}), "already open")
		require.NoError(t, s.InTx(inside, func(context.Context, testharness.Tx) error { return nil }), "its transaction is over")

		require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			ended, cancel := context.WithCancel(ctx)
			cancel()
			require.ErrorIs(t, s.Publish(ended, tx, testharness.Event{}), context.Canceled)
			return nil
		}))
	})
}

func TestMessageThatNoQueueTakesWaitsForOne(t *testing.T) {
	test := func(t *testing.T, w *testharness.Fixture) {
		s := w.Service(func(s *testharness.Settings) { s.Relay.BatchSize = 10 })
		w.Start(s)
		keys := testharness.Keys(75)
		w.Publish(s, keys...)
		testenv.WaitUntilEqual(t, len(keys), func() int { return testenv.Must(s.Outbox().Backlog(t.Context())).Held })
		held := testenv.Must(s.Outbox().Held(t.Context(), 0, 1))[0]
		assert.Equal(t, outbox.NotTaken, held.State)
		assert.Equal(t, testharness.EventType, held.Type)
		assert.Contains(t, held.Reason, w.Exchange)

		w.Consumer(bus.Listener{}, testharness.Record, noRelay)
		testenv.WaitUntilEqualWithin(t, testenv.DefaultTimeout, 0, w.DB.Rows("millbus_outbox"), "one row a probe would take 150 s")
		w.WaitForProcessedKeys(keys...)
	}
	t.Run("stores", func(t *testing.T) { testharness.EachStore(t, test) })
	t.Run("transports", func(t *testing.T) { testharness.EachTransport(t, test, testenv.Quorum) })
}

type (
	optional struct{}
	command  struct{}
	declared struct{}
)

func TestRoutes(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		first, second := w.Broker.Name("first"), w.Broker.Name("second")
		bus.Route[optional](s, w.Broker.Name("nobody"), bus.AllowNoSubscriber())
		bus.RouteToQueue[command](s, w.Queue)
		bus.Route[*declared](s, w.Broker.Name("fanout"), bus.DeclareQueues(first, second))
		bus.RouteToQueue[declared](s, w.Queue)
		bus.Name[optional](s, "Optional") // after its route, which must not matter
		bus.Name[*command](s, "Command")
		bus.Name[declared](s, "Declared")
		w.Declare()
		w.Start(s)

		require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			return s.Publish(ctx, tx, bus.Messages{optional{}, &command{}, declared{}})
		}))
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
		direct := w.WaitForDeadLetters(w.InQueue(w.Queue), 2)
		assert.Equal(t, []string{"Command", "Declared"}, []string{direct[0].Type(), direct[1].Type()})
		assert.Equal(t, direct[1].ID, w.WaitForDeadLetters(w.InQueue(first), 1)[0].ID)
		assert.Equal(t, direct[1].ID, w.WaitForDeadLetters(w.InQueue(second), 1)[0].ID)
	})
}

func TestBrokerOutageFailsNoWriteAndHoldsNoMessage(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		broker := testenv.NewBroker(t, testenv.Classic)
		proxy := testenv.NewProxy(t, broker.URL)
		proxy.Down()
		sender := w.Service(func(s *testharness.Settings) { s.Transport = testenv.Classic.Open(proxy.URL) })
		w.Queue = broker.Name("queue")
		bus.RouteToQueue[testharness.FollowUpEvent](sender, w.Queue)
		w.Listen(sender, bus.Listener{Bind: []string{}}).HandleFollowUp(func(ctx context.Context, tx testharness.Tx, e testharness.FollowUpEvent) error {
			return testharness.Record(ctx, tx, testharness.Event{Key: e.Key})
		})
		w.Start(sender)

		keys := testharness.Keys(20)
		for _, key := range keys {
			require.NoError(t, sender.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				return sender.Publish(ctx, tx, testharness.FollowUpEvent{Key: key})
			}))
		}
		w.Logs.WaitForText(t, `"outage started" service=test server=broker`)
		backlog := testenv.Must(sender.Outbox().Backlog(t.Context()))
		assert.Equal(t, len(keys), backlog.Pending)
		assert.Zero(t, backlog.Held)
		assert.Positive(t, backlog.OldestAge)

		proxy.Up()
		w.WaitForProcessedKeys(keys...)
		w.Logs.WaitForText(t, `"outage ended" service=test server=broker`)
		assert.Equal(t, 1, w.Logs.Count(`"outage started" service=test server=broker`))
	}, testenv.Engines...)
}

func TestRowLeavesOnlyOnceConfirmed(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		proxy := testenv.NewProxy(t, w.Broker.URL)
		s := w.Service(noRelay, func(s *testharness.Settings) { s.Transport = w.Broker.Kind.Open(proxy.URL) })
		w.Start(s)
		w.Publish(s, "unconfirmed")

		proxy.CutAfter("unconfirmed")
		sent, err := s.RelayOnce(t.Context())
		require.ErrorIs(t, err, transport.ErrUnavailable)
		assert.Zero(t, sent)
		assert.Equal(t, 1, w.DB.Rows("millbus_outbox WHERE hold IS NULL")())

		assert.Equal(t, 1, testenv.Must(s.RelayOnce(t.Context())))
		assert.Zero(t, w.DB.Rows("millbus_outbox")())
	}, testenv.QueueTypes...)
}

func TestRelaysShareTheOutbox(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		var services []*testharness.Service
		for range 4 {
			services = append(services, w.Service(noRelay, func(s *testharness.Settings) { s.Relay.BatchSize, s.Relay.Lease = 25, time.Minute }))
			w.Start(services[len(services)-1])
		}
		const total = 1200
		w.Publish(services[0], testharness.Keys(total)...)
		var relays sync.WaitGroup
		sent := make([]int, len(services))
		for i, s := range services {
			relays.Go(func() { sent[i] = testenv.Must(s.RelayOnce(t.Context())) })
		}
		relays.Wait()
		assert.Equal(t, total, sent[0]+sent[1]+sent[2]+sent[3]+testenv.Must(services[0].RelayOnce(t.Context())))
		testenv.WaitUntilEqual(t, total, testharness.Depth(w.InQueue(w.Queue)))
	})
}

func TestOpenTransactionsDelayNothingAndAreNotSkipped(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.DB.MustExec("CREATE TABLE unrelated (n INTEGER)")
		s, _ := w.Consumer(bus.Listener{}, testharness.Record)
		unrelated := testenv.Must(s.Begin(t.Context()))
		defer unrelated.Rollback() // only frees the connection
		require.NoError(t, unrelated.Exec(t.Context(), "INSERT INTO unrelated VALUES (1)"))
		early := testenv.Must(s.Begin(t.Context()))
		require.NoError(t, s.Publish(t.Context(), early, testharness.Event{Key: "early"}))
		require.NoError(t, s.Publish(t.Context(), early, testharness.Event{Key: "early timer"}, bus.WithDelay(time.Millisecond)))

		late := testharness.Keys(200) // most of each table, which tempts a planner to scan it
		w.Publish(s, late...)
		require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			return s.Publish(ctx, tx, bus.Many(slices.Repeat([]testharness.Event{{Key: "timer"}}, 50)), bus.WithDelay(time.Millisecond))
		}))
		late = append(late, slices.Repeat([]string{"timer"}, 50)...)
		w.WaitForProcessedKeys(late...)
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
		require.NoError(t, early.Commit())
		w.WaitForProcessedKeys(append(late, "early", "early timer")...)
		assert.Zero(t, w.Logs.Count("outage"))
	}, testenv.Postgres, testenv.PostgresPgx, testenv.PgBouncer, testenv.MySQL)
}

type unrouted struct{}

func (unrouted) MessageType() string { return "Unrouted" }

func TestPublishRefusesWhatTheBrokerNeverWould(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service(noRelay, func(s *testharness.Settings) { s.MaxBodyBytes = 1000 })
		w.Start(s)
		long := strings.Repeat("x", 256)
		for cause, call := range map[string]struct {
			msg    any
			option bus.PublishOption
		}{
			"has no route":                 {msg: unrouted{}},
			"pass bus.Many":                {msg: []testharness.Event{{}}},
			"the message is nil":           {},
			"null is not a message":        {msg: (*testharness.Event)(nil)},
			"over the limit of 1000":       {msg: bus.Many([]testharness.Event{{}, {Data: strings.Repeat("x", 1000)}})},
			"header key":                   {testharness.Event{}, bus.WithHeader(long, "")},
			"headers are":                  {testharness.Event{}, bus.WithHeader("big", strings.Repeat("x", 128<<10))},
			"message id":                   {testharness.Event{}, bus.WithID(long)},
			"correlation id":               {testharness.Event{}, bus.WithCorrelationID(long)},
			"WithID is empty":              {testharness.Event{}, bus.WithID("")},
			"exactly one message, got 2":   {bus.Many(make([]testharness.Event, 2)), bus.WithID("one")},
			`"Source" is empty or reserve`: {testharness.Event{}, bus.WithHeader("Source", "")},
			`"BCC" is empty or reserved`:   {testharness.Event{}, bus.WithHeader("BCC", "")},
			`"attempts" is empty or reser`: {testharness.Event{}, bus.WithHeader("attempts", "")},
		} {
			require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				var options []bus.PublishOption
				if call.option != nil {
					options = append(options, call.option)
				}
				assert.ErrorContains(t, s.Publish(ctx, tx, call.msg, options...), cause)
				return nil
			}), "the transaction is still good")
		}
		assert.Zero(t, w.DB.Rows("millbus_outbox")())
	}, testenv.Engines...)
}

func TestDirectPublishReturnsOnceConfirmed(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		d := testenv.Must(bus.NewWithoutDB(w.Broker, w.Config()))
		defer d.Stop() // stopped below
		bus.Route[testharness.Event](d, w.Exchange)
		require.ErrorIs(t, d.Publish(t.Context(), testharness.Event{}), transport.ErrNotTaken)

		w.Declare()
		require.NoError(t, d.Publish(t.Context(), bus.Many(make([]testharness.Event, 3))))
		testenv.WaitUntilEqual(t, 3, testharness.Depth(w.InQueue(w.Queue)))

		require.NoError(t, d.Stop())
		require.ErrorIs(t, d.Publish(t.Context(), testharness.Event{}), transport.ErrUnavailable)
	})
}

func TestOnlyALeaseCommitsWithoutAFlush(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		s := w.Service(func(s *testharness.Settings) { s.PoolSize = 1 })
		w.Start(s)
		w.DB.MustExec(`CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
			$$ BEGIN INSERT INTO ledger VALUES (TG_OP || ' ' || current_setting('synchronous_commit')); RETURN NULL; END $$`)
		w.DB.MustExec("CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON millbus_outbox FOR EACH ROW EXECUTE FUNCTION note()")
		for range 2 {
			w.Publish(s, "a")
			testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
		}
		assert.Equal(t, []string{"DELETE on", "INSERT on", "UPDATE off"}, slices.Compact(w.ListProcessedKeys()))
	}, testenv.Postgres, testenv.PostgresPgx, testenv.PgBouncer)
}
