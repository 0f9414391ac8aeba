package bus_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/apipb"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/contracts/protobuf"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/rabbitmq"
)

func TestRoutingKeys(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		topics, direct := w.Broker.Name("topics"), w.Broker.Name("direct")
		s := w.Service()
		w.Listen(s, bus.Listener{
			BindTopic:  map[string][]string{topics: {"order.*", "*.placed", "audit.#", "#.urgent.#"}},
			BindDirect: map[string][]string{direct: {"eu", "order.*"}},
		}).Handle(testharness.Record)
		w.Start(s)
		sender := func(exchange string, key bus.RouteOption) *bus.Direct {
			d := testenv.Must(bus.NewWithoutDB(w.Broker, w.Config()))
			t.Cleanup(func() { require.NoError(t, d.Stop()) })
			bus.Route[testharness.Event](d, exchange, key)
			return d
		}
		var expected []string
		for d, cases := range map[*bus.Direct]map[string]bool{
			sender(topics, bus.TopicKey("order.paid")): {
				"order.placed": true, "order": false, "order.a.b": false, "order.": true, "audit": true, "audit.a.b": true, "urgent": true, "a.b.urgent.c": true, "": false,
			},
			sender(direct, bus.DirectKey("eu")): {"order.*": true, "order.x": false, "EU": false},
		} {
			for key, taken := range cases {
				if err := d.Publish(t.Context(), testharness.Event{Key: key}, bus.WithRoutingKey(key)); taken {
					assert.NoError(t, err, key)
					expected = append(expected, key)
				} else {
					assert.ErrorIs(t, err, transport.ErrNotTaken, key)
				}
			}
			require.NoError(t, d.Publish(t.Context(), testharness.Event{Key: "the route's own"}))
			expected = append(expected, "the route's own")
		}
		require.ErrorContains(t, publishWith(t, s, "fanout", bus.WithRoutingKey("eu")), "needs a route with TopicKey or DirectKey")

		stored := w.Service()
		bus.Route[testharness.Event](stored, topics, bus.TopicKey("order.paid"))
		w.Start(stored)
		require.NoError(t, publishWith(t, stored, "through the outbox", bus.WithRoutingKey("audit.ş &?/")))
		w.WaitForProcessedKeys(append(expected, "through the outbox")...)
		testenv.WaitUntilEqual(t, 1, w.Counted("repeated"), "both of its routes lead to the queue")
	})
}

func TestExportedDefinitionsServeABusThatDeclaresNothing(t *testing.T) {
	t.Parallel()
	server := testenv.StartDedicatedServer(t, servers.RabbitMQ)
	w := testharness.NewFixture(t, testenv.NewDatabase(t, testenv.SQLite), testenv.BrokerAt(t, testenv.Quorum, server.URL))
	s := w.Service(func(s *testharness.Settings) { s.Transport = rabbitmq.New(server.URL, rabbitmq.VerifyOnly()) })
	bus.Route[testharness.FollowUpEvent](s, "topics", bus.TopicKey("echo.sent"), bus.DeclareQueues("echoes"))
	w.Listen(s, bus.Listener{Ordered: true}).Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
		return s.Publish(ctx, tx, testharness.FollowUpEvent{Key: e.Key})
	})
	require.ErrorContains(t, s.Start(t.Context()), "does not exist")

	dir := testenv.Must(os.MkdirTemp("", "definitions"))
	defer os.RemoveAll(dir)
	require.NoError(t, os.Chmod(dir, 0o755)) // the broker may run as another user
	file := filepath.Join(dir, "definitions.json")
	require.NoError(t, os.WriteFile(file, testenv.Must(rabbitmq.Definitions(testenv.Must(s.Topology()), "/", rabbitmq.QuorumQueues())), 0o644))
	testenv.Must(server.Run("rabbitmqctl", "import_definitions", file))

	testenv.WaitUntilEqual(t, nil, func() error { return s.Start(t.Context()) }, "the import runs in the background")
	w.Publish(s, "a")
	w.WaitForDeadLetters(w.InQueue("echoes"), 1)
}

func TestAliasesAndCodecs(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service(func(s *testharness.Settings) { s.Codecs = protobuf.Codecs() })
		bus.Alias[testharness.Event](s, "Old.Event")
		bus.Name[apipb.Method](s, "Test.Method")
		bus.Route[apipb.Method](s, w.Exchange)
		l := w.Listen(s, bus.Listener{})
		l.Handle(testharness.Record)
		bus.HandleNoTx(l, func(ctx context.Context, m *apipb.Method) error {
			return s.Finish(ctx, func(ctx context.Context, tx testharness.Tx) error {
				return testharness.Record(ctx, tx, testharness.Event{Key: m.GetRequestTypeUrl()})
			})
		})
		w.Start(s)

		raw := func(contentType string, body []byte) contracts.Envelope {
			return contracts.Envelope{Headers: contracts.Headers{contracts.HeaderType: "Test.Method", contracts.HeaderContentType: contentType}, Body: body}
		}
		binary := func(url string) []byte { return testenv.Must(proto.Marshal(&apipb.Method{RequestTypeUrl: url})) }
		old := testharness.Envelope("old")
		old.Headers[contracts.HeaderType] = "Old.Event"
		w.SendRaw(old, raw("binary/protobuf", binary("wolverine")), raw("", binary("untyped")), raw("application/vnd.google.protobuf; proto=Method", binary("long")),
			raw("Application/JSON; charset=utf-8", []byte(`{"requestTypeUrl": "json", "new": 1}`)), raw("application/x-protobuf", []byte("\xff\xff")))
		require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			return s.Publish(ctx, tx, bus.Messages{&apipb.Method{RequestTypeUrl: "published"}, testharness.Event{Key: "plain"}})
		}))
		w.WaitForProcessedKeys("old", "wolverine", "untyped", "long", "json", "published", "plain")
		assert.Contains(t, w.WaitForDeadLetters(l.DeadLetters(), 1)[0].Error, "does not decode as application/x-protobuf")

		clash := w.Service()
		bus.Alias[testharness.FollowUpEvent](clash, testharness.EventType)
		require.ErrorContains(t, clash.Start(t.Context()), "share the wire name")
	})
}
