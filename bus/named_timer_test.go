package bus_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func setTimer(ctx context.Context, s *testharness.Service, name, key string, delay time.Duration) error {
	return s.InTx(ctx, func(ctx context.Context, tx testharness.Tx) error {
		return s.Publish(ctx, tx, testharness.Event{Key: key}, bus.WithTimerName(name), bus.WithDelay(delay))
	})
}

func TestNamedTimerIsReplacedAndFiresAgain(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, _ := w.Consumer(bus.Listener{}, testharness.Record)
		require.NoError(t, setTimer(t.Context(), s, "cart", "replaced", time.Hour))
		require.NoError(t, setTimer(t.Context(), s, "cart", "first", time.Millisecond))
		w.WaitForProcessedKeys("first")
		require.NoError(t, setTimer(t.Context(), s, "cart", "second", 0))
		w.WaitForProcessedKeys("first", "second")
		assert.Zero(t, w.DB.Rows("millbus_scheduled")()+w.DB.Rows("millbus_timers")())
		assert.False(t, cancelIn(t.Context(), t, s, "cart"))

		require.NoError(t, setTimer(t.Context(), s, "cart", "cancelled", time.Hour))
		assert.True(t, cancelIn(t.Context(), t, s, "cart"))
		assert.Zero(t, w.DB.Rows("millbus_scheduled")()+w.DB.Rows("millbus_timers")())
	})
}

func TestConcurrentTimersLeaveOneMessageForEachName(t *testing.T) {
	const nameCount = 20
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		w.Start(s)
		var writers sync.WaitGroup
		for range 6 {
			writers.Go(func() {
				for _, name := range testharness.Keys(nameCount) {
					assert.NoError(t, setTimer(t.Context(), s, name, name, time.Hour))
				}
			})
		}
		writers.Wait()
		assert.Equal(t, nameCount, w.DB.Rows("millbus_scheduled")())
	}, testenv.Engines...)
}

func TestTimerNameNeedsOneScheduledMessage(t *testing.T) {
	t.Parallel()
	s := testharness.OnStore(t, testenv.SQLite).Service()
	name, later, event := bus.WithTimerName("a"), bus.WithDelay(time.Hour), testharness.Event{}
	require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
		assert.ErrorContains(t, s.Publish(ctx, tx, event, name), "requires WithDelay")
		assert.ErrorContains(t, s.Publish(ctx, tx, event, name, later, bus.WithID("id")), "cannot be combined with WithID")
		assert.ErrorContains(t, s.Publish(ctx, tx, bus.Messages{event, event}, name, later), "exactly one message, got 2")
		assert.ErrorContains(t, s.Publish(ctx, tx, event, bus.WithTimerName(""), later), "WithTimerName is empty")
		return nil
	}))
}
