package bus_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/retry"
)

// keyed returns count events for each key, interleaved. Their names sort in their order.
func keyed(count int, keys ...string) (names []string) {
	for n := range count {
		for _, key := range keys {
			names = append(names, fmt.Sprintf("@%s@%04d", key, n))
		}
	}
	return names
}

// sequence is a handler that fails its test if runs of one key overlap or go backwards.
type sequence struct {
	t       *testing.T
	mu      sync.Mutex
	last    map[string]string
	running map[string]bool
}

func newSequence(t *testing.T) *sequence {
	return &sequence{t: t, last: map[string]string{}, running: map[string]bool{}}
}

func (s *sequence) enter(e testharness.Event) (leave func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	key := e.MessageKey()
	assert.False(s.t, s.running[key], "%s overlaps another run", e.Key)
	assert.GreaterOrEqual(s.t, e.Key, s.last[key])
	s.running[key], s.last[key] = true, e.Key
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.running[key] = false
	}
}

// handle fails the first run of one event in ten.
func (s *sequence) handle(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
	defer s.enter(e)()
	if strings.HasSuffix(e.Key, "3") && handler.DeliveryOf(ctx).Attempt == 1 {
		return errBoom
	}
	return testharness.Record(ctx, tx, e)
}

var quickRetry = retry.Policy{retry.Any().Cooldown(10 * time.Millisecond)}

func TestKeysKeepTheirOrderAcrossRelaysReplicasAndRetries(t *testing.T) {
	test := func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		order := newSequence(t)
		var replicas []*testharness.Service
		for range 3 {
			s, _ := w.Consumer(bus.Listener{Retry: quickRetry}, order.handle, func(s *testharness.Settings) { s.Relay.BatchSize = 25 })
			replicas = append(replicas, s)
		}
		names := slices.Concat(keyed(70, "hot"), keyed(6, testharness.Keys(30)...))
		for i, some := range slices.Collect(slices.Chunk(names, 80)) {
			w.Publish(replicas[i%3], some...)
		}
		testenv.WaitUntilEqual(t, true, func() bool { return w.DB.Rows("ledger")() > len(names)/2 })
		require.NoError(t, replicas[0].Stop())
		w.WaitForProcessedKeys(names...)
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_inbox WHERE line IS NOT NULL"))
	}
	t.Parallel()
	t.Run("stores", func(t *testing.T) { testharness.EachStore(t, test) })
	t.Run("transports", func(t *testing.T) { testharness.EachTransport(t, test, testenv.QueueTypes...) })
}

func TestEveryKindOfHandlerKeepsOrder(t *testing.T) {
	testenv.Each(t, []testharness.Mode{testharness.Batches, testharness.NoTx}, func(t *testing.T, mode testharness.Mode) {
		w := testharness.OnStore(t, testenv.Postgres)
		w.Ordered = true
		s, order := w.Service(), newSequence(t)
		l := w.Listen(s, bus.Listener{Retry: quickRetry})
		if mode == testharness.NoTx {
			bus.HandleNoTx(l, func(ctx context.Context, e testharness.Event) error {
				return s.Finish(ctx, func(ctx context.Context, tx testharness.Tx) error { return order.handle(ctx, tx, e) })
			})
		} else {
			l.HandleBatch(func(ctx context.Context, tx testharness.Tx, events []testharness.Event) error {
				for _, e := range events {
					defer order.enter(e)()
				}
				return testharness.RecordAll(ctx, tx, events)
			})
		}
		w.Start(s)
		names := keyed(15, testharness.Keys(10)...)
		w.Publish(s, names...)
		w.WaitForProcessedKeys(names...)
	})
}

func TestCooldownDelaysOnlyItsKeyAndADeadLetterReleasesIt(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		var fixed atomic.Bool
		handle := func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if e.Key == "@stuck@0000" && !fixed.Load() {
				return errBoom
			}
			return testharness.Record(ctx, tx, e)
		}
		settings := bus.Listener{Prefetch: 8, DeadLettersInTable: true, Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}}
		first, l := w.Consumer(settings, handle)
		stuck, others := keyed(30, "stuck"), append(keyed(2, "free"), "unkeyed")
		w.Send(slices.Concat(stuck, stuck[5:7], others)...)
		w.WaitForProcessedKeys(others...)
		testenv.WaitUntilEqual(t, 29, func() int { return testenv.Must(l.Inbox.Count(t.Context())).Waiting })
		assert.Equal(t, 29, testenv.Must(l.Inbox.Parked(t.Context(), 5))[0].Behind)
		testenv.WaitUntilEqual(t, 1, w.Counted("retried"))
		require.NoError(t, first.Stop())

		w.Ordered = false // what is stored keeps its order even so
		_, l = w.Consumer(settings, handle)
		assert.Equal(t, 1, testenv.Must(l.Inbox.SkipCooldowns(t.Context())))
		w.WaitForDeadLetters(l.DeadLetters(), 1)
		w.WaitForProcessedKeys(slices.Concat(stuck[1:], others)...)
		fixed.Store(true)
		testenv.Must(l.DeadLetters().Replay(t.Context(), deadletter.Selection{All: true}))
		w.WaitForProcessedKeys(slices.Concat(stuck, others)...)
	}, testenv.Engines...)
}

func TestKeyThatACrashLeftBlockedIsRecovered(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		first, _ := w.Consumer(bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}}, alwaysFail)
		names := keyed(3, "a")
		w.Send(names...)
		testenv.WaitUntilEqual(t, 3, w.DB.Rows("millbus_inbox"))
		require.NoError(t, first.Stop())
		w.DB.MustExec("DELETE FROM millbus_inbox WHERE due_at IS NOT NULL")
		w.Consumer(bus.Listener{}, testharness.Record)
		w.WaitForProcessedKeys(names[1:]...)
	}, testenv.Engines...)
}

func TestHeldMessageDelaysOnlyItsKey(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		bus.RouteToQueue[testharness.FollowUpEvent](s, w.Broker.Name("missing"))
		w.Listen(s, bus.Listener{Ordered: true}).Handle(newSequence(t).handle, quickRetry...)
		w.Start(s)
		require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			return s.Publish(ctx, tx, testharness.FollowUpEvent{}, bus.WithKey("stuck"))
		}))
		w.Logs.WaitForText(t, "message held in the outbox")
		w.Publish(s, keyed(70, "stuck", "free")...)
		w.WaitForProcessedKeys(keyed(70, "free")...)
		testenv.WaitUntilEqual(t, [2]int{1, 70}, func() [2]int {
			backlog := testenv.Must(s.Outbox().Backlog(t.Context()))
			return [2]int{backlog.Held, backlog.Waiting}
		})
		waiting := testenv.Must(s.Outbox().Waiting(t.Context(), 0, 1))[0]
		assert.Equal(t, []any{"stuck", outbox.Waiting}, []any{waiting.Key, waiting.State})

		assert.Equal(t, 1, testenv.Must(s.Admin().DiscardHeld(t.Context(), deadletter.Selection{All: true})))
		w.WaitForProcessedKeys(keyed(70, "stuck", "free")...)
	}, testenv.Engines...)
}

func TestHeldMessagesStopTheirKeysInABacklog(t *testing.T) {
	t.Parallel()
	for name, count := range map[string]int{"few": 12, "many": 150} {
		t.Run(name, func(t *testing.T) {
			testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
				stuck, free := testharness.Keys(count), keyed(12, strings.Split("abcdefghijklmnop", "")...)
				writer := w.Service(func(s *testharness.Settings) { s.Relay.Disabled = true })
				bus.RouteToQueue[testharness.FollowUpEvent](writer, w.Broker.Name("missing"))
				w.Start(writer)
				require.NoError(t, writer.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) (err error) {
					for _, key := range stuck {
						err = errors.Join(err, writer.Publish(ctx, tx, testharness.FollowUpEvent{}, bus.WithKey(key)))
					}
					return err
				}))
				w.Publish(writer, slices.Concat(keyed(1, stuck...), free)...)

				w.Consumer(bus.Listener{Ordered: true, Retry: quickRetry}, newSequence(t).handle, func(s *testharness.Settings) { s.Relay.BatchSize = 10 })
				w.WaitForProcessedKeys(free...)
				testenv.WaitUntilEqual(t, [2]int{2 * count, count}, func() [2]int {
					backlog := testenv.Must(writer.Outbox().Backlog(t.Context()))
					return [2]int{backlog.Pending, backlog.Waiting}
				})
			}, testenv.Engines...)
		})
	}
}

func TestStuckRelaysRowsDelayOnlyTheirKeysInABacklog(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		stuck, free := keyed(2, testharness.Keys(12)...), keyed(12, strings.Split("abcdefghijklmnop", "")...)
		writer := w.Service(func(s *testharness.Settings) { s.Relay.Disabled = true })
		w.Start(writer)
		w.Publish(writer, stuck[:12]...)
		w.DB.MustExec(fmt.Sprintf("UPDATE millbus_outbox SET claim = %d, lease_end = %[1]d", math.MaxInt64-math.MaxInt32)) // the highest rank
		claimAgain := fmt.Sprintf("UPDATE millbus_outbox SET claim = claim + 1 WHERE seq = %d", w.DB.Number("SELECT MIN(seq) FROM millbus_outbox"))
		w.Publish(writer, slices.Concat(stuck[12:], free)...)

		w.Consumer(bus.Listener{Ordered: true, Retry: quickRetry}, newSequence(t).handle, func(s *testharness.Settings) { s.Relay.BatchSize = 10 })
		testenv.WaitUntilEqual(t, len(free), func() int {
			w.DB.MustExec(claimAgain)
			return w.DB.Rows("ledger")()
		})
		w.WaitForProcessedKeys(free...)
		w.DB.MustExec("UPDATE millbus_outbox SET lease_end = 0")
		w.WaitForProcessedKeys(slices.Concat(stuck, free)...)
	}, testenv.Engines...)
}

func TestNextReplicaWaitsForTheDeliveriesOfTheLast(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		held, order := newBarrier(), newSequence(t)
		start := func(s *testharness.Service) {
			bus.HandleNoTx(w.Listen(s, bus.Listener{Concurrency: 1, Prefetch: 16}), func(ctx context.Context, e testharness.Event) error {
				if e.MessageKey() == "" {
					return held.wait(ctx)
				}
				defer order.enter(e)()
				return s.Finish(ctx, func(ctx context.Context, tx testharness.Tx) error { return testharness.Record(ctx, tx, e) })
			})
			w.Start(s)
		}
		first := w.Service()
		start(first)
		w.Send("blocks the one worker")
		testenv.Receive(t, held.reached)
		names := keyed(30, "a")
		w.Send(names...)
		testenv.WaitUntilEqual(t, true, func() bool { return testharness.Depth(w.InQueue(w.Queue))() < len(names) }, "the first has deliveries")
		start(w.Service())

		stopped := make(chan error)
		go func() { stopped <- first.Stop() }()
		assert.Never(t, func() bool { return len(w.ListProcessedKeys()) > 0 }, time.Second, 50*time.Millisecond)
		held.open()
		require.NoError(t, testenv.Receive(t, stopped))
		w.WaitForProcessedKeys(names...)
	})
}

func TestOrderOnQueuesAsTheyWereDeclared(t *testing.T) {
	t.Parallel()
	extras := amqp.Table{"x-dead-letter-exchange": "elsewhere", "x-max-length": int32(5000), "x-overflow": "reject-publish"}
	for name, c := range map[string]struct {
		arguments amqp.Table
		refusal   string
	}{
		"classic":               {amqp.Table{}, ""},
		"classic, one consumer": {amqp.Table{"x-single-active-consumer": true}, ""},
		"quorum, one consumer":  {amqp.Table{"x-queue-type": "quorum", "x-single-active-consumer": true}, ""},
		"quorum":                {amqp.Table{"x-queue-type": "quorum"}, "cannot keep order"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := testharness.NewFixture(t, testenv.NewDatabase(t, testenv.SQLite), testenv.NewBroker(t, testenv.Classic))
			maps.Copy(c.arguments, extras)
			testenv.Must(w.Broker.Channel(t).QueueDeclare(w.Queue, true, false, false, false, c.arguments))
			s := w.Service()
			w.Listen(s, bus.Listener{Ordered: true}).Handle(testharness.Record)
			if err := s.Start(t.Context()); c.refusal != "" {
				require.ErrorContains(t, err, c.refusal)
			} else {
				require.NoError(t, err)
				w.Send("@a@1")
				w.WaitForProcessedKeys("@a@1")
			}
		})
	}
}

func TestWithoutADatabaseKeysAreSentInOrderButNotHandledInOrder(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		d := testenv.Must(bus.NewWithoutDB(w.Broker, w.Config()))
		defer d.Stop()
		bus.HandleNoTx(d.Listen(bus.Listener{Queue: "q", Ordered: true}), func(context.Context, testharness.Event) error { return nil })
		require.ErrorContains(t, d.Start(t.Context()), "Listener.Ordered needs a bus with a database")

		d = testenv.Must(bus.NewWithoutDB(w.Broker, w.Config()))
		defer d.Stop()
		bus.Route[testharness.Event](d, w.Exchange)
		w.Consumer(bus.Listener{Ordered: true}, newSequence(t).handle)
		require.NoError(t, d.Publish(t.Context(), bus.Many([]testharness.Event{{Key: "@a@1"}, {Key: "@b@1"}, {Key: "@a@2"}})))
		w.WaitForProcessedKeys("@a@1", "@b@1", "@a@2")
		require.ErrorContains(t, d.Publish(t.Context(), testharness.Event{}, bus.WithDelay(time.Second)), "require a bus with a database")
	})
}

func TestReplicasWithOtherPrefetchesKeepOrder(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		w.Declare()
		names := keyed(40, "a")
		for i, prefetch := range []int{16, 4} {
			held := newBarrier()
			s, _ := w.Consumer(bus.Listener{Prefetch: prefetch, Concurrency: 1}, func(ctx context.Context, _ testharness.Tx, _ testharness.Event) error { return held.wait(ctx) },
				func(s *testharness.Settings) { s.DrainTimeout = time.Millisecond })
			w.Send(fmt.Sprint("blocks the worker ", i))
			if testenv.Receive(t, held.reached); i == 0 {
				w.Send(names...)
			}
			assert.Never(t, func() bool { return len(w.ListProcessedKeys()) > 0 }, 300*time.Millisecond, 50*time.Millisecond)
			require.ErrorIs(t, s.Stop(), bus.ErrDrainTimeout)
		}
		order := newSequence(t)
		w.Consumer(bus.Listener{Retry: quickRetry}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if e.MessageKey() == "" {
				return nil
			}
			return order.handle(ctx, tx, e)
		})
		w.WaitForProcessedKeys(names...)
	}, testenv.QueueTypes...)
}

func TestBlockedKeysDoNotProlongAnOutage(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.Postgres)
	w.Declare()
	proxy := testenv.NewProxy(t, w.Broker.URL)
	s := w.Service(func(s *testharness.Settings) { s.Transport = w.Broker.Kind.Open(proxy.URL) })
	w.Start(s)
	proxy.Down()
	w.Publish(s, "first")
	w.Logs.WaitForText(t, "outage started")
	w.Publish(s, keyed(1, testharness.Keys(200)...)...)
	w.DB.MustExec("UPDATE millbus_outbox SET hold = 'refused', due_at = NULL")
	w.Publish(s, append(keyed(1, testharness.Keys(200)...), "unkeyed")...)
	proxy.Up()
	testenv.WaitUntilEqual(t, true, func() bool { return testharness.Depth(w.InQueue(w.Queue))() > 0 })
}
