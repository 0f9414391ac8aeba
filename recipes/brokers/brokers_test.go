package brokers

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill"
	wmamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transport/pubsub"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// newWorld returns a world whose services use a Pub/Sub, and the server behind that.
func newWorld(t *testing.T, kind string) (w *testharness.Fixture, server *servers.Server) {
	w = testharness.OnStore(t, testenv.SQLite)
	w.Exchange, w.Queue = "events", "queue"
	var publisher message.Publisher
	var subscribers pubsub.Subscribers
	var err error
	switch kind {
	case "watermill-sql":
		// Its subscriber waits for every open transaction on the server, other tests' too.
		server = testenv.StartDedicatedServer(t, servers.Postgres)
		w.DB = testenv.DatabaseOn(t, testenv.Postgres, server.URL)
		w.DB.MustExec("CREATE TABLE ledger (k TEXT)")
		publisher, subscribers, err = PostgreSQL(w.DB.DB.DB)
	case "watermill-amqp":
		server = testenv.StartDedicatedServer(t, servers.RabbitMQ)
		publisher, subscribers, err = AMQP(server.URL)
	default:
		server = testenv.StartDedicatedServer(t, servers.NATS)
		publisher, subscribers, err = JetStream(server.URL)
	}
	require.NoError(t, err)
	t.Cleanup(func() { _ = publisher.Close() })
	w.Broker.Transport = pubsub.New(publisher, subscribers)
	return w, server
}

func TestPubSubs(t *testing.T) {
	testenv.Each(t, []string{"watermill-sql", "watermill-amqp", "nats"}, func(t *testing.T, kind string) {
		w, server := newWorld(t, kind)
		var fixed atomic.Bool
		handle := func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if e.Key == "bad" && !fixed.Load() {
				return errors.New("boom")
			}
			return testharness.Record(ctx, tx, e)
		}
		settings := bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(0)}}
		first, l := w.Consumer(settings, handle)
		second, _ := w.Consumer(settings, handle)
		sender := w.Service(func(s *testharness.Settings) { s.Service = "sender" })
		w.Start(sender)
		keys := testharness.Keys(300)

		w.Publish(sender, append([]string{"bad"}, keys[:100]...)...)
		for range 2 {
			require.NoError(t, sender.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				return sender.Publish(ctx, tx, testharness.Event{Key: "twice"}, bus.WithID("one id"))
			}))
		}
		w.WaitForProcessedKeys(append([]string{"twice"}, keys[:100]...)...)
		assert.Equal(t, 2, w.WaitForDeadLetters(l.DeadLetters(), 1)[0].Attempts)
		fixed.Store(true)
		testenv.Must(l.DeadLetters().Replay(t.Context(), deadletter.Selection{All: true}))
		w.WaitForProcessedKeys(append([]string{"bad", "twice"}, keys[:100]...)...)

		require.NoError(t, errors.Join(first.Stop(), second.Stop()))
		w.Publish(sender, keys[100:200]...) // while nobody listens
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
		server.Stop()
		if kind == "watermill-sql" {
			require.NoError(t, server.Start())
			keys = keys[:200]
		} else {
			w.Publish(sender, keys[200:]...) // while the broker is unavailable
			w.Logs.WaitForText(t, "outage started")
			require.NoError(t, server.Start())
		}
		w.Consumer(settings, handle)
		w.WaitForProcessedKeys(append([]string{"bad", "twice"}, keys...)...)

		ordered := w.Service()
		w.Listen(ordered, bus.Listener{Ordered: true}).Handle(testharness.Record)
		require.ErrorContains(t, ordered.Start(t.Context()), "cannot keep order")
	})
}

func TestMessageThatThePubSubRejectsHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	w, _ := newWorld(t, "nats")
	s, _ := w.Consumer(bus.Listener{}, testharness.Record)
	require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
		return s.Publish(ctx, tx, bus.Many(slices.Repeat([]testharness.Event{{Data: strings.Repeat("x", 1<<20)}}, 4)))
	}))
	w.Logs.WaitForText(t, "outage started")
	for n := 0; testenv.Must(s.Outbox().Backlog(t.Context())).Held < 4; n++ {
		require.Less(t, n, 20)
		keys := testharness.Keys(10 * (n + 1))
		w.Publish(s, keys[10*n:]...)
		w.WaitForProcessedKeys(keys...)
	}
	assert.Contains(t, testenv.Must(s.Outbox().Held(t.Context(), 0, 1))[0].Reason, "maximum payload")
}

// The stock service has watermill-amqp's defaults, and the cqrs package's names.
func TestUnmodifiedWatermillServiceInBothDirections(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.Postgres)
	echoes, stockQueue := w.Broker.Name("echoes"), w.Broker.Name("stock")
	config := wmamqp.NewDurablePubSubConfig(w.Broker.URL, wmamqp.GenerateQueueNameConstant(stockQueue))
	publisher, subscriber := testenv.Must(wmamqp.NewPublisher(config, watermill.NopLogger{})), testenv.Must(wmamqp.NewSubscriber(config, watermill.NopLogger{}))
	defer publisher.Close()
	defer subscriber.Close()
	received := testenv.Must(subscriber.Subscribe(t.Context(), echoes))

	s := w.Service()
	bus.Alias[testharness.Event](s, "testharness.Event")
	bus.Route[testharness.FollowUpEvent](s, echoes)
	w.Listen(s, bus.Listener{}).Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
		return errors.Join(testharness.Record(ctx, tx, e), s.Publish(ctx, tx, testharness.FollowUpEvent{Key: e.Key}, bus.WithID("the echo")))
	})
	w.Start(s)

	marshaler := cqrs.JSONMarshaler{NewUUID: watermill.NewULID}
	sent := testenv.Must(marshaler.Marshal(testharness.Event{Key: "a"}))
	sent.Metadata.Set("correlation_id", "request-7")
	require.NoError(t, publisher.Publish(w.Exchange, sent, sent.Copy()))
	m := testenv.Receive(t, received)
	m.Ack()
	var echo testharness.FollowUpEvent
	require.NoError(t, marshaler.Unmarshal(m, &echo))
	assert.Equal(t, []string{"a", "the echo", "Test.Echo"}, []string{echo.Key, m.UUID, marshaler.NameFromMessage(m)})
	testenv.WaitUntilEqual(t, 1, w.Counted("repeated"))
	w.WaitForProcessedKeys("a")
}
