package consumer

import (
	"context"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/retry"
)

func TestWaitingForATokenUsesNoTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		var callTimes []time.Duration
		f := startFixtureWithFlow(t, 1, nil, FlowConfig{Rate: flow.Rate{Count: 1, Per: 3 * time.Minute}}, func(ctx context.Context, _ event) error {
			callTimes = append(callTimes, time.Since(start))
			return ctx.Err()
		})
		f.deliver(t, "Event", "a")
		f.deliver(t, "Event", "b")
		<-f.deliver(t, "Event", "c").Acked()
		assert.Equal(t, []time.Duration{0, 3 * time.Minute, 6 * time.Minute}, callTimes)
	})
}

func TestDeliveryGoesBackBeforeTheConsumerTimeout(t *testing.T) {
	for name, limits := range map[string]FlowConfig{"listener": {Rate: flow.Rate{Count: 1, Per: time.Hour}}, "key": {KeyRate: flow.Rate{Count: 1, Per: time.Hour}}} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			f := startFixtureWithFlow(t, 1, nil, limits, func(context.Context, event) error { return nil })
			f.deliver(t, "Event", "a")
			<-f.deliver(t, "Event", "a").Nacked()
			assert.InDelta(t, MaxDelayInMemory, time.Since(start), float64(time.Second), name)
			assert.Empty(t, f.deadLetters)
		})
	}
}

func TestBadMessagesAloneUseAttemptsAfterTheTrialPeriod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		gate := flow.NewGate(wake.SystemClock{}, retry.CircuitBreaker{ConsecutiveFailures: 2, OpenFor: 10 * time.Second, TrialPeriod: time.Minute})
		var calls []string
		f := startFixtureWithFlow(t, 1, retry.Policy{retry.Any().Cooldown(time.Second)}, FlowConfig{Gate: gate}, func(_ context.Context, e event) error {
			calls = append(calls, e.Key)
			return errBoom
		})
		f.deliver(t, "Event", "a")
		assert.Nil(t, gate.GetState().Breaker)
		time.Sleep(time.Millisecond)
		f.deliver(t, "Event", "b")
		assert.NotNil(t, gate.GetState().Breaker)
		letter := <-f.deadLetters
		assert.Equal(t, []any{"a", 2}, []any{letter.ID, letter.Attempts})
		assert.InDelta(t, 70*time.Second, time.Since(start), float64(time.Second))
		<-f.deadLetters
		assert.Equal(t, "ab"+"ababab"+"abb", strings.Join(calls, ""), "trials alternate")

		time.Sleep(idleBreakerTimeout + 2*trialPollInterval)
		assert.Nil(t, gate.GetState().Breaker, "nothing is left to try")
	})
}

func TestBreakerCountsOnlyDistinctMessagesThatWillBeRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := flow.NewGate(wake.SystemClock{}, retry.CircuitBreaker{ConsecutiveFailures: 2})
		policy := retry.Policy{retry.Is(io.EOF).DeadLetter(), retry.Is(io.ErrClosedPipe).Discard(), retry.Any().Cooldown(0, 0, 0)}
		errs := map[string]error{"dead": io.EOF, "discarded": io.ErrClosedPipe, "snoozed": retry.Snooze(time.Minute, nil), "retried": errBoom, "other": errBoom}
		f := startFixtureWithFlow(t, 1, policy, FlowConfig{Gate: gate, MaxSnooze: time.Hour}, func(_ context.Context, e event) error { return errs[e.Key] })
		for _, key := range []string{"retried", "dead", "discarded", "snoozed", "succeeds", "other"} {
			f.deliver(t, "Event", key)
			assert.Nil(t, gate.GetState().Breaker, key)
		}
		f.deliver(t, "Event", "retried")
		assert.NotNil(t, gate.GetState().Breaker)
	})
}
