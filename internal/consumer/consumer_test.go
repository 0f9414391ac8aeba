package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/foreign"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transport"
)

type event struct{ Key string }

var errBoom = errors.New("boom")

// fixture is a consumer without a database, on a channel in place of a broker's subscription.
type fixture struct {
	group       *Group
	messages    chan *message.Message
	deadLetters chan deadletter.Letter
}

func (f *fixture) Subscribe(ctx context.Context, _ string) (<-chan *message.Message, error) {
	context.AfterFunc(ctx, func() { close(f.messages) })
	return f.messages, nil
}

func (*fixture) Close() error { return nil }
func (*fixture) StopIntake()  {}
func (*fixture) Err() error   { return nil }

func startFixture(t *testing.T, concurrency int, policy retry.Policy, handle func(context.Context, event) error) *fixture {
	return startFixtureWithFlow(t, concurrency, policy, FlowConfig{}, handle)
}

func startFixtureWithFlow(t *testing.T, concurrency int, policy retry.Policy, limits FlowConfig, handle func(context.Context, event) error) *fixture {
	limits.Clock, limits.Gate = wake.SystemClock{}, cmp.Or(limits.Gate, flow.NewGate(wake.SystemClock{}, retry.CircuitBreaker{}))
	f := &fixture{messages: make(chan *message.Message), deadLetters: make(chan deadletter.Letter, 10)}
	logger := slog.New(slog.DiscardHandler)
	instruments := testenv.NewTelemetry(logger)
	registry := &executor.Registry{MaxBodyBytes: 100, Ignore: []string{"Ignored"}}
	require.NoError(t, registry.Add(&executor.Registration{
		Names: []string{"Event"}, Mode: executor.WithoutTransaction, Policy: policy, Metrics: instruments.NewHandlerMetrics("queue", "Event"),
		Invoker: executor.NewInvoker(func(ctx context.Context, _ any, events []event) error { return handle(ctx, events[0]) }),
	}))
	f.group = testenv.Must(StartGroup(context.Background(), []Config{{
		Queue: transport.Queue{Name: "queue", Prefetch: 10}, Concurrency: concurrency, BatchSize: 1, Subscriber: f, Registry: registry, Flow: limits,
		Executor: &executor.Executor{Reader: &foreign.Reader{IsKnown: func(string) bool { return true }}, Timeout: time.Minute, Logger: logger, Telemetry: instruments}, Logger: logger, Telemetry: instruments,
		Send: func(_ context.Context, letters ...transport.Outgoing) error {
			f.deadLetters <- deadletter.FromEnvelope(letters[0].Envelope)
			return nil
		},
	}}))
	t.Cleanup(func() {
		f.group.Drain(time.Second)
		assert.NoError(t, f.group.Close())
	})
	return f
}

func (f *fixture) deliver(t *testing.T, messageType, key string) *message.Message {
	m := contracts.Envelope{ID: key, Headers: contracts.Headers{contracts.HeaderType: messageType, contracts.HeaderGroupID: key}, Body: fmt.Appendf(nil, `{"key": %q}`, key)}.Message()
	m.SetContext(t.Context())
	f.messages <- m
	synctest.Wait()
	return m
}

func TestFailingMessageIsRetriedThenDeadLetteredThenAcked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		var attemptTimes []time.Duration
		f := startFixture(t, 1, retry.Policy{retry.Any().Cooldown(200*time.Millisecond, time.Second, 5*time.Second)}, func(context.Context, event) error {
			attemptTimes = append(attemptTimes, time.Since(start))
			return errBoom
		})
		m := f.deliver(t, "Event", "a")
		assert.False(t, isClosed(m.Acked()))
		letter := <-f.deadLetters
		<-m.Acked()
		assert.Equal(t, []time.Duration{0, 200 * time.Millisecond, 1200 * time.Millisecond, 6200 * time.Millisecond}, attemptTimes)
		assert.Equal(t, []any{4, "boom"}, []any{letter.Attempts, letter.Error})
	})
}

func TestMessagesWithoutAHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startFixture(t, 1, nil, nil)
		assert.True(t, isClosed(f.deliver(t, "Ignored", "a").Acked()))
		assert.Empty(t, f.deadLetters)
		assert.True(t, isClosed(f.deliver(t, "Unknown", "b").Acked()))
		assert.Equal(t, "millbus.NoHandler", (<-f.deadLetters).ErrorType)
	})
}

func TestDeferralsCountTowardTheLimitOnTimeInMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		f := startFixture(t, 1, nil, func(context.Context, event) error { return transport.ErrUnavailable })
		f.deliver(t, "Event", "a")
		assert.Zero(t, (<-f.deadLetters).Attempts)
		assert.InDelta(t, MaxDelayInMemory, time.Since(start), float64(5*time.Second))
	})
}

func TestAbandonedHandlerOccupiesAWorkerUntilItReturns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		f := startFixture(t, 1, retry.Policy{retry.Any().DeadLetter()}, func(_ context.Context, e event) error {
			if e.Key == "blocks" {
				time.Sleep(time.Hour)
			}
			return nil
		})
		f.deliver(t, "Event", "blocks")
		next := f.deliver(t, "Event", "next")
		assert.Equal(t, "millbus.Timeout", (<-f.deadLetters).ErrorType)
		assert.Equal(t, 1, f.group.GetStatuses()[0].AbandonedCount)
		<-next.Acked()
		assert.Equal(t, time.Hour, time.Since(start))
		assert.Zero(t, f.group.GetStatuses()[0].AbandonedCount)
	})
}

func TestDrainFinishesAttemptsAndCancelsThemAtItsTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startFixture(t, 2, nil, func(ctx context.Context, e event) error {
			wake.Sleep(ctx, testenv.Must(time.ParseDuration(e.Key)))
			return ctx.Err()
		})
		quick, slow, queued := f.deliver(t, "Event", "5s"), f.deliver(t, "Event", "50s"), f.deliver(t, "Event", "0s")
		assert.False(t, f.group.Drain(10*time.Second))
		assert.Equal(t, []bool{true, false, false}, []bool{isClosed(quick.Acked()), isClosed(slow.Acked()), isClosed(queued.Acked())})
		assert.Empty(t, f.deadLetters)
	})
}
