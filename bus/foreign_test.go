package bus_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transform"
	"github.com/millbus/millbus/transport"
)

func TestACloudEventsIDIsUniqueWithinItsSource(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Consumer(bus.Listener{}, testharness.Record)
		for _, source := range []string{"a", "b", "a"} {
			w.SendRaw(contracts.Envelope{Body: fmt.Appendf(nil, `{"specversion":"1.0","id":"1","source":%q,"type":"Test.Event","data":{"key":%[1]q}}`, source)})
		}
		w.SendRaw(contracts.Envelope{Body: []byte(`{"key":"b"}`), Headers: contracts.Headers{"ce-specversion": "1.0", "ce-id": "1", "ce-source": "c", "ce-type": "Test.Event"}})
		testenv.WaitUntilEqual(t, 1, w.Counted("repeated"))
		w.WaitForProcessedKeys("a", "b", "b")
	}, testenv.Engines...)
}

func TestMappedMessageKeepsItsBytesAndItsRouteThroughAReplay(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		var isFixed atomic.Bool
		deliveries, topics := make(chan handler.Delivery, 4), w.Broker.Name("topics")
		_, l := w.Consumer(bus.Listener{
			BindTopic: map[string][]string{topics: {"order.#"}}, IgnoreUnknown: true, Retry: retry.Policy{retry.Any().Cooldown(time.Millisecond)},
			Map: func(raw contracts.Envelope) (contracts.Envelope, error) {
				id, key, isValid := strings.Cut(string(raw.Body), ",")
				if raw.Headers[contracts.HeaderContentType] != "text/csv" || !isValid && !isFixed.Load() {
					return raw, errors.New("not two fields")
				}
				raw.ID, raw.Headers[contracts.HeaderType], raw.Headers[contracts.HeaderContentType] = id, testharness.EventType, "application/json"
				raw.Body = fmt.Appendf(nil, `{"key": %q}`, key+raw.Headers[contracts.HeaderRoutingKey])
				return raw, nil
			},
		}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if !isFixed.Load() {
				return errBoom
			}
			deliveries <- handler.DeliveryOf(ctx)
			return testharness.Record(ctx, tx, e)
		})
		body := "7," + strings.Repeat("a", 100)
		compressed := testenv.Must(transform.Chain{transform.Gzip{MinBytes: 1}}.Encode(t.Context(), contracts.Envelope{Headers: contracts.Headers{"content-type": "text/csv"}, Body: []byte(body)}))
		send := func(e contracts.Envelope) {
			to := transport.Destination{Exchange: topics, Routing: transport.Routing{Kind: transport.Topic, Key: "order.paid"}}
			require.NoError(t, w.Broker.Client(t).Send(t.Context(), []transport.Outgoing{{Envelope: e, To: to}})[0])
		}
		send(compressed)
		letter := w.WaitForDeadLetters(l.DeadLetters(), 1)[0]
		assert.Equal(t, []any{"7", compressed.Body, "gzip", topics, 2}, []any{letter.ID, letter.Body, letter.Headers["content-encoding"], letter.Headers["amqp-exchange"], letter.Attempts})
		send(contracts.Envelope{Headers: contracts.Headers{"content-type": "text/csv", "message-type": "Unknown"}, Body: []byte("8")})
		assert.Equal(t, "millbus.MapFailed", w.WaitForDeadLetters(l.DeadLetters(), 2)[1].ErrorType)

		isFixed.Store(true)
		testenv.WaitUntilEqual(t, 2, testharness.Depth(l.DeadLetters()))
		testenv.Must(l.DeadLetters().Replay(t.Context(), deadletter.Selection{Body: "AAAA"}))
		d := testenv.Receive(t, deliveries)
		assert.Equal(t, []string{"7", topics, "order.paid", "gzip"}, []string{d.ID, d.Exchange(), d.RoutingKey(), d.ContentEncoding()})
		testenv.WaitUntilEqual(t, 1, testharness.Depth(l.DeadLetters()))
		testenv.Must(l.DeadLetters().Replay(t.Context(), deadletter.Selection{All: true}))
		send(compressed)
		testenv.WaitUntilEqual(t, 1, w.Counted("repeated"))
		w.WaitForProcessedKeys(body[2:]+"order.paid", "order.paid")
	}, testenv.Classic, testenv.Quorum, testenv.Local, testenv.PostgresQueues)
}

func TestAPlainClientsMessages(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		deliveries := make(chan handler.Delivery, 1)
		_, l := w.Consumer(bus.Listener{DefaultType: testharness.EventType}, func(ctx context.Context, _ testharness.Tx, _ testharness.Event) error {
			deliveries <- handler.DeliveryOf(ctx)
			return nil
		})
		channel := w.Broker.Channel(t)
		require.NoError(t, channel.Publish("", w.Queue, false, false, amqp.Publishing{ReplyTo: "answers", ContentEncoding: "utf-8", Body: []byte(`{"key": "a"}`)}))
		d := testenv.Receive(t, deliveries)
		assert.Equal(t, []string{"", w.Queue, "answers", "utf-8"}, []string{d.Exchange(), d.RoutingKey(), d.ReplyTo(), d.ContentEncoding()})

		bomb := testenv.Must(transform.Gzip{}.Encode(t.Context(), contracts.Envelope{Body: make([]byte, 1<<20)}))
		require.NoError(t, channel.Publish("", w.Queue, false, false, amqp.Publishing{ContentEncoding: "gzip", Body: bytes.Repeat(bomb, 1000)}))
		letter := w.WaitForDeadLetters(l.DeadLetters(), 1)[0]
		assert.Contains(t, letter.Error, "decompresses to more than the limit")
		assert.Zero(t, letter.Attempts)
	}, testenv.Classic)
}
