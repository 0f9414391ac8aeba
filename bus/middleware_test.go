package bus_test

import (
	"bytes"
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

func TestMiddlewareWrapsEachAttemptOutsideItsTransaction(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		steps := make(chan string, 20)
		named := func(name string) message.HandlerMiddleware {
			return func(next message.HandlerFunc) message.HandlerFunc {
				return func(m *message.Message) ([]*message.Message, error) {
					steps <- fmt.Sprint(name, " ", handler.DeliveryOf(m.Context()).Attempt)
					m.Payload = bytes.Replace(m.Payload, []byte(`"}`), []byte(`+`+name+`"}`), 1)
					defer func() { steps <- fmt.Sprint(name, " saw ", w.ListProcessedKeys()) }()
					return next(m)
				}
			}
		}
		w.Consumer(bus.Listener{Middleware: []message.HandlerMiddleware{middleware.InstantAck, named("listener")}},
			func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
				if handler.DeliveryOf(ctx).Attempt == 1 {
					return errBoom
				}
				return testharness.Record(ctx, tx, e)
			}, func(s *testharness.Settings) { s.Middleware = []message.HandlerMiddleware{named("bus")} })
		w.Send("a")
		for _, expected := range []string{
			"bus 1", "listener 1", "listener saw []", "bus saw []",
			"bus 2", "listener 2", "listener saw [a+bus+listener]", "bus saw [a+bus+listener]",
		} {
			assert.Equal(t, expected, testenv.Receive(t, steps))
		}
	})
}

func TestMiddlewareCanSkipOrFailButNotHideAnOutage(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		proxy := testenv.NewProxy(t, w.DB.URL)
		faultMiddleware := func(next message.HandlerFunc) message.HandlerFunc {
			return func(m *message.Message) ([]*message.Message, error) {
				switch m.UUID {
				case "panics":
					panic("boom")
				case "dawdles":
					ctx := m.Context()
					<-ctx.Done()
					return next(m)
				case "interrupted":
					_, _ = next(m)
				}
				return nil, nil
			}
		}
		var calls runs
		_, l := w.Consumer(bus.Listener{Timeout: 2 * time.Second, Retry: retry.Policy{retry.Any().DeadLetter()}, Middleware: []message.HandlerMiddleware{faultMiddleware}},
			func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
				if calls.add(ctx) == 1 {
					proxy.Cut()
				}
				return testharness.Record(ctx, tx, e)
			}, func(s *testharness.Settings) { s.DatabaseURL = proxy.URL })
		w.Send("interrupted")
		w.WaitForProcessedKeys("interrupted")
		w.Send("skipped", "panics", "dawdles")
		w.WaitForDeadLetters(l.DeadLetters(), 2)
		testenv.WaitUntilEqual(t, 2, w.Counted("handled"))
		w.WaitForProcessedKeys("interrupted")
	}, testenv.Postgres)
}
