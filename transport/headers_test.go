package transport_test

import (
	"bytes"
	"net"
	"strconv"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/transport"
)

// unsignedLongConn writes the header "long" with the field type 'L', as pika does and amqp091-go cannot.
type unsignedLongConn struct{ net.Conn }

func (c unsignedLongConn) Write(p []byte) (int, error) {
	return c.Conn.Write(bytes.ReplaceAll(p, []byte("\x04longl"), []byte("\x04longL")))
}

func TestHeadersThatTheLibraryCannotParseBlockNoMessage(t *testing.T) {
	manyHeaders, nested := amqp.Table{}, amqp.Table{"leaf": true}
	for i := range 8200 {
		manyHeaders[strconv.Itoa(i)] = "v"
	}
	for range 40 {
		nested = amqp.Table{"n": nested}
	}
	nearFrameMax := strings.Repeat("x", 131072-100)
	testCases := []struct {
		id                 string
		headers            amqp.Table
		key, expectedValue string
	}{
		{"many", manyHeaders, "8199", "v"},
		{"nested", nested, "n", strings.Repeat(`{"n":`, 39) + `{"leaf":true}` + strings.Repeat("}", 39)},
		{"array", amqp.Table{"a": make([]any, 8200)}, "a", "[" + strings.Repeat("null,", 8199) + "null]"},
		{"long", amqp.Table{"long": int64(1 << 40)}, "long", "1099511627776"},
		{"large", amqp.Table{"large": nearFrameMax}, "large", nearFrameMax},
		{"plain", amqp.Table{"key": "value"}, "key", "value"},
	}
	testenv.Each(t, testenv.QueueTypes, func(t *testing.T, kind testenv.Transport) {
		broker := testenv.NewBroker(t, kind)
		client, queue := broker.Client(t), transport.Queue{Name: broker.Name("queue"), Prefetch: 8}
		require.NoError(t, prepareQueue(t, client, queue))
		conn := testenv.Must(amqp.DialConfig(broker.URL, amqp.Config{Dial: func(network, address string) (net.Conn, error) {
			raw, err := net.Dial(network, address)
			return unsignedLongConn{raw}, err
		}}))
		defer conn.Close()
		ch := testenv.Must(conn.Channel())
		// The broker adds x-death to a message that expires in this queue, which takes its frame over frame_max.
		expiring := testenv.Must(ch.QueueDeclare(broker.Name("expiring"), true, false, false, false,
			amqp.Table{"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue.Name})).Name
		for i, testCase := range testCases {
			routingKey := queue.Name
			if testCase.id == "large" {
				routingKey = expiring
			}
			require.NoError(t, ch.Publish("", routingKey, false, false, amqp.Publishing{MessageId: testCase.id, Headers: testCase.headers, Body: []byte("body")}))
			waitForDepth(t, client, queue.Name, i+1)
		}
		assertEnvelope := func(index int, actual contracts.Envelope) {
			assert.Equal(t, testCases[index].id, actual.ID)
			assert.Equal(t, "body", string(actual.Body))
			assert.True(t, testCases[index].expectedValue == actual.Headers[testCases[index].key], "header of message %q", actual.ID)
		}

		for range 2 {
			envelopes := browseAll(t, client, queue.Name)
			require.Len(t, envelopes, len(testCases))
			for i, envelope := range envelopes {
				assertEnvelope(i, envelope)
			}
			waitForDepth(t, client, queue.Name, len(testCases))
		}
		_, messages := subscribe(t, client, queue)
		for i := range testCases {
			assertEnvelope(i, contracts.FromMessage(testenv.Receive(t, messages)))
		}
	})
}
