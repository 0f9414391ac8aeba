package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/examples/bookstore/internal/sandbox"
	"github.com/millbus/millbus/internal/testing/testenv"
)

var priceChanged = contracts.BookPriceChanged{}.MessageType()

func priceAt(version int) []byte {
	return fmt.Appendf(nil, `{"isbn": %q, "newPrice": %d.90, "currency": "TRY", "version": %[2]d}`, emma, version)
}

func get(t *testing.T, ch *amqp.Channel, queue string) (delivery amqp.Delivery) {
	testenv.WaitUntilEqual(t, true, func() (ok bool) {
		delivery, ok, _ = ch.Get(queue, true)
		return ok
	})
	return delivery
}

func TestReadingIsGenerous(t *testing.T) {
	t.Parallel()
	broker, ran := testenv.NewBroker(t, testenv.Classic), make(chan struct{}, 100)
	s := startSandbox(t, sandbox.Options{BrokerURL: broker.URL, Config: bus.Config{Middleware: []message.HandlerMiddleware{
		func(next message.HandlerFunc) message.HandlerFunc {
			return func(m *message.Message) ([]*message.Message, error) {
				defer func() { ran <- struct{}{} }()
				return next(m)
			}
		},
	}}})
	ch := broker.Channel(t)
	send := func(p amqp.Publishing) {
		require.NoError(t, ch.Publish("", s.Broker.Name("ordering.catalog-events"), true, false, p))
	}

	const notRFC4122 = "08df4200-0000-0200-0a11-000000000001"
	for i, c := range []struct {
		name    string
		message amqp.Publishing
		version int // of the price afterwards
	}{
		{"Wolverine's envelope", amqp.Publishing{MessageId: notRFC4122, Type: priceChanged, ContentType: "application/json", Body: priceAt(2), Headers: amqp.Table{
			"sent-at": "2026-11-14 14:16:59:123456 Z", "attempts": "9", "parent-id": "00-11111111111111111111111111111111-2222222222222222-01",
		}}, 2},
		{"its id with another body", amqp.Publishing{MessageId: notRFC4122, Type: priceChanged, Body: priceAt(99)}, 2},
		{"its id in capitals", amqp.Publishing{MessageId: strings.ToUpper(notRFC4122), Type: priceChanged, Body: priceAt(3)}, 3},
		{"an old version", amqp.Publishing{MessageId: "old", Type: priceChanged, Body: priceAt(1)}, 3},
		{"an old version in another currency", amqp.Publishing{Type: priceChanged, Body: []byte(strings.Replace(string(priceAt(2)), "TRY", "EUR", 1))}, 3},
		{"no id", amqp.Publishing{Type: priceChanged, Body: priceAt(4)}, 4},
		{"no id again", amqp.Publishing{Type: priceChanged, Body: priceAt(5)}, 5},
		{"stock Watermill", amqp.Publishing{Headers: amqp.Table{"_watermill_message_uuid": "w", "name": priceChanged}, Body: priceAt(6)}, 6},
		{"unmodified Watermill's duplicate", amqp.Publishing{Headers: amqp.Table{"_watermill_message_uuid": "w", "name": priceChanged}, Body: priceAt(99)}, 6},
		{"headers of other types", amqp.Publishing{Type: priceChanged, Body: priceAt(7), Headers: amqp.Table{
			"x-delivery-count": 2, "x-death": []any{amqp.Table{"count": 1}}, "urgent": true, "at": time.Now(), "none": nil,
		}}, 7},
		{"JSON as .NET writes it", amqp.Publishing{Type: priceChanged, ContentType: "application/json; charset=utf-8",
			Body: []byte("\uFEFF{\r\n\"Isbn\": \"" + emma + "\", \"NewPrice\": 8.90, \"Currency\": \"TRY\", \"Version\": 8, \"Why\": null}")}, 8},
	} {
		send(c.message)
		testenv.Receive(t, ran)
		assert.Equal(t, fmt.Sprintf("Emma v1, %d.90 v%[1]d", c.version), copyOfEmma(t, s.OrderingURL)(), "%d: %s", i, c.name)
	}

	send(amqp.Publishing{Type: "wolverine-ping", Body: []byte{1, 2, 3, 4}})
	replace := func(old, with string) []byte { return []byte(strings.Replace(string(priceAt(50)), old, with, 1)) }
	for _, c := range []struct {
		messageType string
		body        []byte
		attempts    string
	}{
		{priceChanged, replace("50.90", `"cheap"`), "0"},
		{"Bookstore.Contracts.Catalog.BookReviewed", priceAt(50), "0"},
		{"", priceAt(50), "0"},
		{priceChanged, replace(emma, "9780000000002"), "1"},
		{priceChanged, replace("TRY", "EUR"), "1"},
		{priceChanged, replace(`"version"`, `"other"`), "1"},
	} {
		send(amqp.Publishing{MessageId: "bad", Type: c.messageType, Expiration: "600000", Body: c.body, Headers: amqp.Table{"tenant": "acme", "CC": []any{}}})
		letter := get(t, ch, s.Broker.Name("ordering.dead-letter"))
		assert.Equal(t, []any{"bad", c.messageType, c.body, amqp.Persistent, ""},
			[]any{letter.MessageId, letter.Type, letter.Body, letter.DeliveryMode, letter.Expiration})
		assert.Equal(t, c.attempts, letter.Headers["attempts"], string(c.body))
		assert.Equal(t, "acme", letter.Headers["tenant"])
		assert.Equal(t, "rabbitmq://queue/ordering.catalog-events", letter.Headers["original-destination"])
		assert.Regexp(t, `^\d{13}$`, letter.Headers["failed-at"])
		for _, key := range []string{"exception-type", "exception-message", "exception-stack"} {
			assert.NotEmpty(t, letter.Headers[key], key)
		}
	}
	assert.Equal(t, "Emma v1, 8.90 v8", copyOfEmma(t, s.OrderingURL)())
}

func TestWhatIsWrittenSuitsWolverineAndWatermill(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Classic)
	s := startSandbox(t, sandbox.Options{BrokerURL: broker.URL})
	ch := broker.Channel(t)
	spy := testenv.Must(ch.QueueDeclare("", false, true, true, false, nil)).Name
	require.NoError(t, ch.QueueBind(spy, "", s.Broker.Name(contracts.OrderingExchange), false, nil))
	call(t, http.MethodPost, s.OrderingURL+"/api/v1/orders", `{"customerEmail": "a@example.com", "lines": [{"isbn": "`+emma+`", "quantity": 2}]}`)

	d := get(t, ch, spy)
	const orderPlaced = "Bookstore.Contracts.Ordering.OrderPlaced"
	assert.Regexp(t, `^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`, d.MessageId)
	assert.Equal(t, []any{orderPlaced, "application/json", amqp.Persistent}, []any{d.Type, d.ContentType, d.DeliveryMode})
	assert.NotEmpty(t, d.CorrelationId)
	assert.Regexp(t, `^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d:\d{6} Z$`, d.Headers["sent-at"])
	delete(d.Headers, "sent-at")
	assert.Equal(t, amqp.Table{"source": "ordering", "conversation-id": d.MessageId, "_watermill_message_uuid": d.MessageId, "name": orderPlaced}, d.Headers)

	assert.Contains(t, string(d.Body), `"customerEmail":"a@example.com","lines":[{"isbn":"`+emma+`","quantity":2,"unitPrice":189.90}],"total":379.80,"currency":"TRY"`)
	var body struct{ PlacedAtUtc string }
	require.NoError(t, json.Unmarshal(d.Body, &body))
	assert.WithinDuration(t, time.Now(), testenv.Must(time.Parse(time.RFC3339, body.PlacedAtUtc)), testenv.DefaultTimeout)
}
