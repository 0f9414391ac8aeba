package bustest_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/bus/bustest"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store/sqlite"
)

// eachBus runs test with and without a database. handle gets the time by which the kit has advanced.
func eachBus(t *testing.T, l bus.Listener, handle func(c Charge, elapsed time.Duration) error, test func(t *testing.T, k *bustest.Kit, l *bus.Consumer, countCalls func() int)) {
	t.Parallel()
	l.Queue = "payments"
	for _, name := range []string{"database", "memory"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			k := bustest.New(t)
			var service bustest.Service
			var consumer *bus.Consumer
			if name == "database" {
				b := testenv.Must(bus.New(sqlite.New(k.DB()), k, config))
				service, consumer = b, b.Listen(l).Consumer
			} else {
				d := testenv.Must(bus.NewWithoutDB(k, config))
				service, consumer = d, d.Listen(l)
			}
			var callCount atomic.Int32
			bus.HandleNoTx(consumer, func(_ context.Context, c Charge) error {
				callCount.Add(1)
				return handle(c, time.Until(k.Now()).Round(time.Second))
			})
			k.Start(service)
			test(t, k, consumer, func() int { return int(callCount.Load()) })
		})
	}
}

var errDeclined = errors.New("declined")

func succeed(Charge, time.Duration) error { return nil }

func TestAdvanceRunsEachCooldownThatEndsMeanwhile(t *testing.T) {
	l := bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(time.Second, time.Minute, time.Minute)}}
	eachBus(t, l, func(Charge, time.Duration) error { return errDeclined }, func(t *testing.T, k *bustest.Kit, _ *bus.Consumer, countCalls func() int) {
		k.Deliver(Charge{})
		k.Advance(time.Second - time.Millisecond)
		assert.Equal(t, 1, countCalls())
		k.Advance(time.Minute + time.Millisecond)
		assert.Equal(t, 3, countCalls())
		k.Advance(time.Hour)
		assert.Equal(t, 4, k.DeadLetters()[0].Attempts)
	})
}

func TestAdvanceRefillsRateLimits(t *testing.T) {
	t.Parallel()
	for name, l := range map[string]bus.Listener{
		"listener": {RateLimit: bus.RateLimit{Count: 5, Per: time.Second}}, "key": {KeyRateLimit: bus.RateLimit{Count: 5, Per: time.Second}},
	} {
		t.Run(name, func(t *testing.T) {
			eachBus(t, l, succeed, func(t *testing.T, k *bustest.Kit, _ *bus.Consumer, countCalls func() int) {
				for range 12 {
					k.Deliver(Charge{Order: "1"})
				}
				assert.Equal(t, []int{0, 1}, []int{k.SkipCooldowns(), countCalls()})
				k.Advance(time.Second)
				assert.Equal(t, 6, countCalls())
				k.Advance(time.Minute)
				assert.Equal(t, 12, countCalls())
			})
		})
	}
}

func TestAdvanceEndsAPause(t *testing.T) {
	eachBus(t, bus.Listener{}, succeed, func(t *testing.T, k *bustest.Kit, l *bus.Consumer, countCalls func() int) {
		require.NoError(t, l.PauseFor(t.Context(), "maintenance", 10*time.Minute))
		k.Deliver(Charge{})
		k.Deliver(Charge{}, bus.WithDeliverBy(k.Now().Add(5*time.Minute)))
		k.Advance(9 * time.Minute)
		assert.Zero(t, countCalls())
		k.Advance(time.Minute)
		assert.Equal(t, 1, countCalls(), "the other has expired")
	})
}

func TestAdvanceRunsABreakersTrials(t *testing.T) {
	l := bus.Listener{Concurrency: 1, CircuitBreaker: retry.CircuitBreaker{ConsecutiveFailures: 3, OpenFor: 30 * time.Second}}
	handle := func(_ Charge, elapsed time.Duration) error {
		if elapsed < 100*time.Second {
			return errDeclined
		}
		return nil
	}
	eachBus(t, l, handle, func(t *testing.T, k *bustest.Kit, _ *bus.Consumer, countCalls func() int) {
		for range 10 {
			k.Deliver(Charge{})
		}
		assert.Equal(t, 3, countCalls())
		k.Advance(119 * time.Second)
		assert.Equal(t, 3+3, countCalls())
		k.Advance(time.Second)
		assert.Equal(t, 3+3+10, countCalls())
		assert.Empty(t, k.DeadLetters())
	})
}

func TestSkippedSnoozesCountTowardTheirLimit(t *testing.T) {
	handle := func(Charge, time.Duration) error { return retry.Snooze(time.Minute, errDeclined) }
	eachBus(t, bus.Listener{MaxSnooze: 3 * time.Minute}, handle, func(t *testing.T, k *bustest.Kit, _ *bus.Consumer, countCalls func() int) {
		k.Deliver(Charge{})
		assert.Equal(t, []int{1, 1, 1, 0}, []int{k.SkipCooldowns(), k.SkipCooldowns(), k.SkipCooldowns(), k.SkipCooldowns()})
		letter := k.DeadLetters()[0]
		assert.Equal(t, []any{4, 1, "millbus.SnoozeLimit"}, []any{countCalls(), letter.Attempts, letter.ErrorType})
	})
}

func TestAdvanceSendsScheduledMessages(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	startPayments(k)
	k.Deliver(Charge{"1", "later"})
	k.Advance(24*time.Hour - time.Millisecond)
	assert.Empty(t, bustest.Published[Paid](k))
	k.Advance(time.Millisecond)
	assert.Equal(t, []Paid{{"1"}}, bustest.Published[Paid](k))
}

func TestSnoozingMessageDoesNotGetEveryTrial(t *testing.T) {
	l := bus.Listener{Concurrency: 1, CircuitBreaker: retry.CircuitBreaker{ConsecutiveFailures: 2, OpenFor: 30 * time.Second}}
	var isPaid sync.Map
	handle := func(c Charge, elapsed time.Duration) error {
		switch {
		case c.Card == "pending":
			return retry.Snooze(7*time.Second, nil)
		case elapsed == 0:
			return errDeclined
		}
		isPaid.Store(c.Order, true)
		return nil
	}
	eachBus(t, l, handle, func(t *testing.T, k *bustest.Kit, _ *bus.Consumer, _ func() int) {
		k.Deliver(Charge{Card: "pending"})
		k.Deliver(Charge{Order: t.Name()})
		k.Deliver(Charge{})
		k.Advance(2 * time.Minute)
		_, ok := isPaid.Load(t.Name())
		assert.True(t, ok)
	})
}

func TestLongKeyLimitKeepsItsSlotsUntilADeployChangesIt(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	db := k.DB()
	var callCount atomic.Int32
	start := func(limit bus.RateLimit) *bus.Bus[*sqlx.Tx] {
		b := testenv.Must(bus.New(sqlite.New(db), k, config))
		bus.HandleNoTx(b.Listen(bus.Listener{Queue: "payments", KeyRateLimit: limit}), func(context.Context, Charge) error {
			callCount.Add(1)
			return nil
		})
		k.Start(b)
		return b
	}
	b := start(bus.RateLimit{Count: 1, Per: time.Hour})
	for range 6 {
		k.Deliver(Charge{Order: "1"})
	}
	k.Advance(2*time.Hour - time.Second)
	assert.EqualValues(t, 2, callCount.Load())
	k.Advance(time.Second)
	assert.EqualValues(t, 3, callCount.Load())
	require.NoError(t, b.Stop())
	start(bus.RateLimit{Count: 1, Per: time.Second})
	k.Advance(11 * time.Minute)
	assert.EqualValues(t, 6, callCount.Load())
}
