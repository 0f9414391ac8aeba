package retry_test

import (
	"errors"
	"fmt"
	"io"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/retry"
)

func Example() {
	policy := retry.Policy{retry.Is(io.ErrUnexpectedEOF).Cooldown(time.Second, time.Minute)}
	err := fmt.Errorf("read the answer: %w", io.ErrUnexpectedEOF)
	for attempt := 1; attempt <= 3; attempt++ {
		decision := policy.Decide(err, attempt)
		fmt.Println(decision.Action == retry.Retry, decision.Delay)
	}
	// Output:
	// true 1s
	// true 1m0s
	// false 0s
}

func TestAnErrorThatMatchesNoRule(t *testing.T) {
	policy := retry.Policy{retry.Is(io.EOF).Discard()}
	for i, seconds := range []float64{0.2, 1, 5, 15, 30, 60, 120, 300} {
		decision := policy.Decide(errors.New("other"), i+1)
		assert.Equal(t, retry.Retry, decision.Action)
		assert.InDelta(t, 1.05*seconds, decision.Delay.Seconds(), 0.0501*seconds)
	}
	assert.Equal(t, retry.DeadLetter, policy.Decide(errors.New("other"), 9).Action)
}

func TestFirstMatchWinsThroughWrappedErrors(t *testing.T) {
	exactlyEOF := func(err error) bool { return err == io.EOF } //nolint:errorlint // If unwraps for it
	policy := retry.Policy{retry.If(exactlyEOF).Discard(), retry.Any().DeadLetter()}
	assert.Equal(t, retry.Discard, policy.Decide(errors.Join(io.ErrClosedPipe, fmt.Errorf("a: %w", io.EOF)), 1).Action)
	assert.Equal(t, retry.DeadLetter, policy.Decide(io.ErrClosedPipe, 1).Action)
}

func TestBackoffDoublesUpToItsCapWithJitter(t *testing.T) {
	policy := retry.Policy{retry.Any().Backoff(5000, time.Second, time.Minute)}
	for attempt, full := range map[int]time.Duration{1: time.Second, 2: 2 * time.Second, 6: 32 * time.Second, 7: time.Minute, 5000: time.Minute} {
		seen := map[time.Duration]bool{}
		for range 50 {
			delay := policy.Decide(io.EOF, attempt).Delay
			assert.InDelta(t, full*7/8, delay, float64(full/8))
			seen[delay] = true
		}
		assert.Greater(t, len(seen), 1)
	}
	assert.Equal(t, retry.DeadLetter, policy.Decide(io.EOF, 5001).Action)
}

type wait time.Duration

func (wait) Error() string { return "wait" }

func TestDelayFromTheErrorIsKeptWithinReason(t *testing.T) {
	policy := retry.Policy{retry.After(1, func(w wait) time.Duration { return time.Duration(w) })}
	assert.Equal(t, time.Minute, policy.Decide(fmt.Errorf("a: %w", wait(time.Minute)), 1).Delay)
	assert.Equal(t, retry.Decision{Action: retry.Retry}, policy.Decide(wait(-1), 1))
	assert.Equal(t, 365*24*time.Hour, policy.Decide(wait(math.MaxInt64), 1).Delay)
	assert.Equal(t, retry.DeadLetter, policy.Decide(wait(1), 2).Action)
}

func TestLongestWaitCountsTheWorstRuleAtEachAttempt(t *testing.T) {
	policy := retry.Policy{retry.Is(io.EOF).Cooldown(6*time.Minute, 0), retry.Any().Cooldown(0, 5*time.Minute)}
	assert.True(t, policy.WaitsLongerThan(10*time.Minute))
	assert.False(t, policy.WaitsLongerThan(11*time.Minute))
	assert.True(t, retry.Policy{retry.Any().Backoff(math.MaxInt, time.Second, time.Second)}.WaitsLongerThan(time.Hour))
}

func TestConfigurationErrorsAreReported(t *testing.T) {
	for _, rule := range []retry.Rule{
		{}, retry.If(nil).Discard(), retry.Any().Cooldown(), retry.Any().Cooldown(-1),
		retry.Any().Backoff(0, 1, 1), retry.Any().Backoff(1, 2, 1), retry.After[wait](1, nil),
	} {
		assert.ErrorContains(t, retry.Policy{retry.Any().Discard(), rule}.Check(), "retry rule 2")
	}
}
