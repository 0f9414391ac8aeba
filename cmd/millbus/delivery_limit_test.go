package main

import (
	"net/http"
	"net/http/httptest"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestCommandAndDashboardExhaustNoDeliveryLimit(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		testenv.Must(w.Broker.Channel(t).QueueDeclare(w.Queue+".dead-letter", true, false, false, false,
			amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 1}))
		s, l := w.Consumer(bus.Listener{}, testharness.Record)
		w.SendRaw(contracts.Envelope{ID: "undecodable"})
		testenv.WaitUntilEqual(t, 1, testharness.Depth(l.DeadLetters()))
		for range 3 {
			require.Len(t, decode[objects](on(t, w), 0, "dlq", "list", "--queue", w.Queue+".dead-letter"), 1)

			request := httptest.NewRequest(http.MethodGet, "http://localhost/?page=letters&service=test&listener="+w.Queue, nil)
			request.RemoteAddr = "127.0.0.1:1"
			response := httptest.NewRecorder()
			dashboard.New(dashboard.Config{}, s.Admin()).ServeHTTP(response, request)
			require.Contains(t, response.Body.String(), "undecodable")
		}
		require.Equal(t, 1, testharness.Depth(l.DeadLetters())())
	}, testenv.Quorum)
}
