package bus_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/baggage"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transport"
)

func TestDedupeRecordWritesAndOnwardMessagesCommitTogether(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, echoes := w.Service(), w.Broker.Name("echoes")
		bus.RouteToQueue[testharness.FollowUpEvent](s, echoes, bus.DeclareQueues(echoes))
		var calls runs
		w.Listen(s, bus.Listener{}).Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			assert.NoError(t, testharness.Record(ctx, tx, e))
			assert.NoError(t, s.Publish(ctx, tx, testharness.FollowUpEvent{Key: e.Key}))
			if calls.add(ctx) == 1 {
				return errBoom
			}
			return nil
		})
		w.Start(s)

		w.Send("a")
		w.WaitForProcessedKeys("a")
		w.Send("a", "a")
		testenv.WaitUntilEqual(t, 2, w.Counted("repeated"))
		assert.Equal(t, []int{1, 2}, calls.seen())
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
		w.WaitForDeadLetters(w.InQueue(echoes), 1)
		w.WaitForProcessedKeys("a")
	})
}

func TestOneIDOnTwoReplicasAtOnce(t *testing.T) {
	for name, firstResult := range map[string]error{"first commits": nil, "first rolls back": errBoom} {
		t.Run(name, func(t *testing.T) {
			testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
				var calls runs
				var inside, arrived atomic.Int32
				slow := newBarrier()
				count := func(next message.HandlerFunc) message.HandlerFunc {
					return func(m *message.Message) ([]*message.Message, error) {
						arrived.Add(1)
						return next(m)
					}
				}
				for range 2 {
					w.Consumer(bus.Listener{Prefetch: 1, Middleware: []message.HandlerMiddleware{count}}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
						assert.EqualValues(t, 1, inside.Add(1), "runs overlap")
						defer inside.Add(-1)
						assert.NoError(t, testharness.Record(ctx, tx, e))
						if calls.add(ctx) == 1 {
							assert.NoError(t, slow.wait(ctx))
							return firstResult
						}
						return nil
					})
				}
				w.Send("a", "a")
				testenv.Receive(t, slow.reached)
				testenv.WaitUntilEqual(t, 2, arrived.Load)
				slow.open()
				testenv.WaitUntilEqual(t, 1, w.Counted("repeated"))
				w.WaitForProcessedKeys("a")
			})
		})
	}
}

func TestEachListenerAndEachServiceHandlesAMessageOnce(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		w.Listen(s, bus.Listener{}).Handle(testharness.Record)
		w.Listen(s, bus.Listener{Queue: w.Broker.Name("Queue")}).Handle(testharness.Record) // differs only in case
		w.Start(s)
		w.Send("a", "a")
		testenv.WaitUntilEqual(t, 2, w.Counted("repeated"))
		w.WaitForProcessedKeys("a", "a")
	})
}

func TestAnyIDIsAnID(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Consumer(bus.Listener{}, testharness.Record)
		long := strings.Repeat("x", 5000)
		ids := []string{"id", "ID", "id ", "id\x00", "\xff", "\xfe", "é", "e", "'; --", long + "1", long + "2", long[:255], long[:256]}
		keys := testharness.Keys(len(ids) + 2)
		for range 2 {
			for i, id := range ids {
				e := testharness.Envelope(keys[i])
				e.ID = id
				w.SendRaw(e)
			}
		}
		for _, key := range keys[len(ids):] {
			e := testharness.Envelope(key)
			e.ID = ""
			w.SendRaw(e)
		}
		testenv.WaitUntilEqual(t, len(ids), w.Counted("repeated"))
		w.WaitForProcessedKeys(keys...)
	})
}

func TestMarksArePrunedAfterTheirRetention(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Consumer(bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if e.Key == "parked" {
				return errBoom
			}
			return testharness.Record(ctx, tx, e)
		}, func(s *testharness.Settings) { s.DedupeRetention = time.Second })
		w.Consumer(bus.Listener{Queue: w.Broker.Name("other")}, func(context.Context, testharness.Tx, testharness.Event) error { return nil },
			func(s *testharness.Settings) { s.Service = "other" })
		w.Send("a", "parked")
		w.WaitForProcessedKeys("a")
		testenv.WaitUntilEqual(t, 1, w.Counted("retried"))
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_inbox WHERE service = 'test'"))
		assert.Equal(t, 1, w.DB.Rows("millbus_inbox WHERE due_at IS NOT NULL")())
		testenv.WaitUntilEqual(t, 2, w.DB.Rows("millbus_inbox WHERE service = 'other'"))
	})
}

func TestUndeliverableMessagesAreDeadLetteredAtOnce(t *testing.T) {
	test := func(t *testing.T, w *testharness.Fixture) {
		_, l := w.Consumer(bus.Listener{Ignore: []string{"Boring"}, Retry: retry.Policy{retry.Any().Discard()}}, testharness.Record,
			func(s *testharness.Settings) { s.MaxBodyBytes = 100_000 })
		typed := func(id, messageType, body string) contracts.Envelope {
			return contracts.Envelope{ID: id, Headers: contracts.Headers{contracts.HeaderType: messageType, "tenant": "t\x00\xff"}, Body: []byte(body)}
		}
		bad := map[string]struct{ messageType, body, errorType string }{
			"broken":   {testharness.EventType, `{"key": `, "millbus.BadBody"},
			"binary":   {testharness.EventType, "\x00\xff\xfe", "millbus.BadBody"},
			"mistyped": {testharness.EventType, `{"key": 1}`, "millbus.BadBody"},
			"empty":    {testharness.EventType, "", "millbus.BadBody"},
			"null":     {testharness.EventType, " null\n", "millbus.BadBody"},
			"deep":     {testharness.EventType, `{"x":` + strings.Repeat("[", 10_001) + strings.Repeat("]", 10_001) + "}", "millbus.BadBody"},
			"large":    {testharness.EventType, `{"data":"` + strings.Repeat("x", 100_000) + `"}`, "millbus.TooLarge"},
			"untyped":  {"", `{}`, "millbus.MissingType"},
			"unknown":  {"Other\x00\xff", `{}`, "millbus.NoHandler"},
		}
		for id, m := range bad {
			w.SendRaw(typed(id, m.messageType, m.body))
		}
		w.SendRaw(typed("1", "Boring", ""), typed("2", "wolverine-ping", "\x01"), typed("3", testharness.EventType, "\uFEFF"+`{"KEY": "good", "more": 1}`))

		for _, letter := range w.WaitForDeadLetters(l.DeadLetters(), len(bad)) {
			sent := bad[letter.ID]
			assert.Equal(t, sent.body, string(letter.Body), letter.ID)
			assert.Equal(t, sent.messageType, letter.Type(), letter.ID)
			assert.Equal(t, sent.errorType, letter.ErrorType, letter.ID)
			assert.Equal(t, "0", letter.Headers["attempts"], letter.ID)
			assert.Equal(t, "t\x00\xff", letter.Headers["tenant"], letter.ID)
			assert.Equal(t, w.Queue, letter.Queue(), letter.ID)
			assert.WithinDuration(t, time.Now(), letter.FailedAt, testenv.DefaultTimeout)
		}
		w.WaitForProcessedKeys("good")
		testenv.WaitUntilEqual(t, 2, w.Counted("ignored"))
	}
	t.Run("stores", func(t *testing.T) { testharness.EachStore(t, test) })
	t.Run("transports", func(t *testing.T) { testharness.EachTransport(t, test, testenv.Quorum) })
}

func TestIgnoreUnknownStillDeadLettersAMissingType(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		_, l := w.Consumer(bus.Listener{IgnoreUnknown: true}, testharness.Record)
		w.SendRaw(contracts.Envelope{ID: "unknown", Headers: contracts.Headers{contracts.HeaderType: "Other"}}, contracts.Envelope{ID: "untyped"})
		testenv.WaitUntilEqual(t, 1, w.Counted("ignored"))
		assert.Equal(t, "untyped", w.WaitForDeadLetters(l.DeadLetters(), 1)[0].ID)
	}, testenv.Local)
}

func TestContextTravelsFromPublisherToHandlerAndOnward(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		bus.Route[testharness.FollowUpEvent](s, w.Exchange)
		l := w.Listen(s, bus.Listener{})
		deliveries := make(chan handler.Delivery, 2)
		l.Handle(func(ctx context.Context, tx testharness.Tx, _ testharness.Event) error {
			deliveries <- handler.DeliveryOf(ctx)
			handler.Logger(ctx).Info("inside")
			return s.Publish(ctx, tx, testharness.FollowUpEvent{})
		})
		l.HandleFollowUp(func(ctx context.Context, _ testharness.Tx, _ testharness.FollowUpEvent) error {
			assert.Equal(t, "acme", baggage.FromContext(ctx).Member("tenant").Value())
			deliveries <- handler.DeliveryOf(ctx)
			return nil
		})
		w.Start(s)

		ctx := baggage.ContextWithBaggage(t.Context(), testenv.Must(baggage.Parse("tenant=acme")))
		require.NoError(t, s.InTx(ctx, func(ctx context.Context, tx testharness.Tx) error {
			return s.Publish(ctx, tx, &testharness.Event{}, bus.WithHeader("region", "eu"), bus.WithCorrelationID("request-1"))
		}))
		first, second := testenv.Receive(t, deliveries), testenv.Receive(t, deliveries)
		assert.Regexp(t, `^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`, first.ID)
		assert.Equal(t, testharness.EventType, first.Type)
		assert.Equal(t, 1, first.Attempt)
		assert.Equal(t, "eu", first.Header("region"))
		assert.Equal(t, "test", first.Header("source"))
		assert.WithinDuration(t, time.Now(), testenv.Must(contracts.ParseTime(first.Header("sent-at"))), testenv.DefaultTimeout)
		assert.NotEqual(t, first.ID, second.ID)
		assert.Equal(t, "request-1", second.CorrelationID)
		assert.Equal(t, first.ID, second.Header("conversation-id"))
		assert.Empty(t, second.Header("region"))
		assert.Contains(t, w.Logs.String(), fmt.Sprintf("msg=inside service=test listener=%s message_id=%s message_type=Test.Event attempt=1", w.Queue, first.ID))
	})
}

// wrapped hides our subscriber behind another, as a user's decorator does.
type wrapped struct{ transport.Transport }

func (w wrapped) Open(service string, log *slog.Logger) (transport.Client, error) {
	client, err := w.Transport.Open(service, log)
	return wrappedClient{client}, err
}

type wrappedClient struct{ transport.Client }

func (c wrappedClient) Subscriber(queue transport.Queue) transport.Subscriber {
	return struct{ transport.Subscriber }{c.Client.Subscriber(queue)}
}

func TestOnlyHandledMessagesAreAcked(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ wrapped, ordered bool }{{false, false}, {false, true}, {true, false}, {true, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
				held := newBarrier()
				s := w.Service(func(s *testharness.Settings) {
					if s.DrainTimeout = 100 * time.Millisecond; c.wrapped {
						s.Transport = wrapped{s.Transport}
					}
				})
				w.Listen(s, bus.Listener{Ordered: c.ordered}).Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
					if e.Key == "@key@unfinished" {
						return held.wait(ctx)
					}
					return testharness.Record(ctx, tx, e)
				})
				w.Start(s)
				w.Send("@key@handled")
				testenv.WaitUntilEqual(t, 1, w.Counted("handled"))
				w.Send("@key@unfinished")
				testenv.Receive(t, held.reached)
				require.ErrorIs(t, s.Stop(), bus.ErrDrainTimeout)
				assert.Equal(t, "@key@unfinished", w.WaitForDeadLetters(w.InQueue(w.Queue), 1)[0].ID)
			}, testenv.Classic, testenv.Local)
		})
	}
}

func TestConcurrencyIsBounded(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var inside atomic.Int32
		held := newBarrier()
		w.Consumer(bus.Listener{Concurrency: 3}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			assert.LessOrEqual(t, inside.Add(1), int32(3))
			defer inside.Add(-1)
			assert.NoError(t, held.wait(ctx))
			return testharness.Record(ctx, tx, e)
		})
		w.Send(testharness.Keys(40)...)
		for range 3 {
			testenv.Receive(t, held.reached)
		}
		held.open()
		w.WaitForProcessedKeys(testharness.Keys(40)...)
	}, testenv.Postgres, testenv.MySQL)
}

func TestSmallPoolsNeitherDeadlockNorLeak(t *testing.T) {
	for _, size := range []int{1, 2} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
				s := w.Service(func(s *testharness.Settings) { s.PoolSize = size })
				bus.Route[testharness.FollowUpEvent](s, w.Exchange)
				l := w.Listen(s, bus.Listener{Concurrency: 16, Retry: retry.Policy{retry.Any().Cooldown(0, 0)}})
				l.Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
					assert.NoError(t, s.Publish(ctx, tx, testharness.FollowUpEvent{Key: e.Key}))
					switch handler.DeliveryOf(ctx).Attempt {
					case 1:
						return errBoom
					case 2:
						panic("boom")
					}
					return nil
				})
				l.HandleFollowUp(func(ctx context.Context, tx testharness.Tx, e testharness.FollowUpEvent) error {
					return testharness.Record(ctx, tx, testharness.Event{Key: e.Key})
				})
				w.Start(s)
				w.Publish(s, testharness.Keys(40)...)
				w.WaitForProcessedKeys(testharness.Keys(40)...)
				require.NoError(t, s.Stop())
				testenv.WaitUntilEqual(t, 0, s.InUse)
			})
		})
	}
}
