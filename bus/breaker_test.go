package bus_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

func TestBreakerRidesOutAnOutageAndIsolatesABadMessage(t *testing.T) {
	eachHandlerKind(t, func(t *testing.T, w *testharness.Fixture, start startListener) {
		var isDown atomic.Bool
		var failingCallCount atomic.Int32
		isDown.Store(true)
		config := bus.Listener{
			Concurrency: 2, Prefetch: 24, BatchSize: 8, Retry: retry.Policy{retry.Any().Cooldown(time.Second, 0, 0)},
			CircuitBreaker: retry.CircuitBreaker{ConsecutiveFailures: 3, OpenFor: 100 * time.Millisecond},
		}
		s, l := start(config, func(_ context.Context, e testharness.Event) error {
			if isDown.Load() {
				failingCallCount.Add(1)
				return errBoom
			}
			if e.Key == "bad" {
				return errBoom
			}
			return nil
		})
		keys := newKeyedEvents(200, 50)
		w.Send("bad")
		w.Send(keys...)
		testenv.WaitUntilEqual(t, true, func() bool { return w.Logs.Count("attempt not counted") >= 20 })
		health := s.Health(t.Context())
		assert.Equal(t, bus.Health{Status: bus.Degraded, Problems: []string{"the circuit breaker of the listener on " + w.Queue + " is open after 3 consecutive failures"}}, health)
		assert.Equal(t, 1, w.Metric("listener.breaker_open").Total)
		assert.Equal(t, "boom", s.Admin().Status(t.Context()).Listeners[0].OpenBreakers[0].Error)
		assert.Less(t, int(failingCallCount.Load())-w.Logs.Count("attempt not counted"), 30, "calls that were not trials")
		assert.Positive(t, testharness.Depth(w.InQueue(w.Queue))(), "the backlog stays with the broker")

		isDown.Store(false)
		w.WaitForProcessedKeys(keys...)
		letter := w.WaitForDeadLetters(l.DeadLetters(), 1)[0]
		assert.Equal(t, []any{"bad", 4}, []any{letter.ID, letter.Attempts})
		assert.NotContains(t, letter.Headers, contracts.HeaderRetryState)
		testenv.WaitUntilEqual(t, bus.Healthy, statusOf(t, s))
		testenv.WaitUntilEqual(t, 0, func() int { return len(s.Admin().Status(t.Context()).Listeners[0].OpenBreakers) })
	})
}

func TestNewMessageClosesABreakerThatBadMessagesOpened(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		config := bus.Listener{CircuitBreaker: retry.CircuitBreaker{ConsecutiveFailures: 2, OpenFor: 50 * time.Millisecond}}
		w.Consumer(config, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if e.Key != "good" {
				return errBoom
			}
			return testharness.Record(ctx, tx, e)
		})
		w.Send(testharness.Keys(10)...)
		testenv.WaitUntilEqual(t, true, func() bool { return w.Logs.Count("attempt not counted") >= 12 })
		w.Send("good")
		w.WaitForProcessedKeys("good")
		w.Logs.WaitForText(t, "circuit breaker closed")
	})
}

func TestEachRuleKeepsItsCountAcrossReplicas(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var calls runs
		config := bus.Listener{Retry: retry.Policy{retry.After(3, func(*throttled) time.Duration { return 0 }), retry.Any().Cooldown(0, 0)}}
		var l *testharness.Listener
		for range 2 {
			_, l = w.Consumer(config, func(ctx context.Context, _ testharness.Tx, _ testharness.Event) error {
				assert.Empty(t, handler.DeliveryOf(ctx).Header(contracts.HeaderRetryState))
				switch callNumber := calls.add(ctx); {
				case callNumber <= 3:
					return &throttled{}
				case callNumber <= 5:
					return retry.Snooze(0, errBoom)
				}
				return errBoom
			})
		}
		forged := testharness.Envelope("a")
		forged.Headers[contracts.HeaderRetryState], forged.Headers[contracts.HeaderCorrelationID] = `{"rules":{"0":9}}`, "order-7"
		w.SendRaw(forged)
		assert.Equal(t, 6, w.WaitForDeadLetters(l.DeadLetters(), 1)[0].Attempts)
		assert.Equal(t, []int{1, 2, 3, 4, 4, 4, 5, 6}, calls.seen())
		assert.Equal(t, 2, w.Counted("snoozed")())
		assert.Regexp(t, `will be retried.*correlation_id=order-7(?s:.*)dead-lettered.*correlation_id=order-7`, w.Logs.String())
	})
}
