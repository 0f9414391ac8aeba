package bus_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

var errKeyServiceTimeout = errors.New("key service timed out")

// failOnceCodec returns a transient error from its first Decode.
type failOnceCodec struct {
	contracts.JSON
	failed *atomic.Bool
}

func (failOnceCodec) ContentType() string { return "application/jose+json" }

func (c failOnceCodec) Decode(body []byte, msg any) error {
	if !c.failed.Swap(true) {
		return contracts.Retryable(errKeyServiceTimeout)
	}
	return c.JSON.Decode(body, msg)
}

func TestContentTypesThroughTheBus(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		listener := bus.Listener{Retry: retry.Policy{retry.Is(errKeyServiceTimeout).Cooldown(0)}}
		_, l := w.Consumer(listener, testharness.Record, func(s *testharness.Settings) {
			s.Codecs = contracts.Codecs{failOnceCodec{failed: new(atomic.Bool)}}
		})
		send := func(id, contentType, body string) {
			e := testharness.Envelope(id)
			e.Headers[contracts.HeaderContentType], e.Body = contentType, []byte(body)
			w.SendRaw(e)
		}
		send("1", "application/jose+json", `{"key":"retried"}`)
		send("2", "application/json; charset=ISO-8859-1", "{\"key\":\"Caf\xe9\"}")
		send("3", "application/cloudevents+json", `{"key":"s3cret"}`)

		w.WaitForProcessedKeys("retried", "Café")
		letter := w.WaitForDeadLetters(l.DeadLetters(), 1)[0]
		assert.Equal(t, "millbus.BadBody", letter.ErrorType)
		assert.Contains(t, letter.Error, `"application/cloudevents+json"`)
	})
}

func TestHookSurvivesARetryableDecodeError(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		failed := new(atomic.Bool)
		s := w.Service(func(s *testharness.Settings) { s.Codecs = contracts.Codecs{failOnceCodec{failed: failed}} })
		l := w.Listen(s, bus.Listener{})
		l.Handle(func(context.Context, testharness.Tx, testharness.Event) error {
			failed.Store(false) // the next Decode is the hook's
			return errBoom
		}, retry.Any().DeadLetter())
		l.OnDeadLetter(func(ctx context.Context, tx testharness.Tx, e testharness.Event, _ deadletter.Failure) error {
			return testharness.Record(ctx, tx, e)
		})
		w.Start(s)
		e := testharness.Envelope("a")
		e.Headers[contracts.HeaderContentType] = "application/jose+json"
		failed.Store(true)
		w.SendRaw(e)
		assert.Empty(t, w.WaitForDeadLetters(l.DeadLetters(), 1)[0].HookError)
		w.WaitForProcessedKeys("a")
	}, testenv.Engines...)
}
