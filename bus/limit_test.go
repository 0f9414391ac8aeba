package bus_test

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

// callTimes records when a handler was called.
type callTimes struct {
	mu    sync.Mutex
	times []time.Time
}

func (c *callTimes) add() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.times = append(c.times, time.Now())
}

// getSpan returns the time from start to the last call. A loaded machine can only make it longer.
func (c *callTimes) getSpan(start time.Time) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.times[len(c.times)-1].Sub(start)
}

func TestRateLimitHoldsAcrossReplicasAndCoversRetries(t *testing.T) {
	eachHandlerKind(t, func(t *testing.T, w *testharness.Fixture, start startListener) {
		var calls callTimes
		var hasFailed sync.Map
		config := bus.Listener{RateLimit: bus.RateLimit{Count: 40, Per: time.Second}, Timeout: 10 * time.Second, Retry: retry.Policy{retry.Any().Cooldown(0)}}
		for range 3 {
			start(config, func(_ context.Context, e testharness.Event) error {
				calls.add()
				if _, isRetry := hasFailed.LoadOrStore(e.Key, true); !isRetry {
					return errBoom
				}
				return nil
			})
		}
		keys, startTime := newKeyedEvents(60, 20), time.Now()
		w.Send(keys...)
		w.WaitForProcessedKeys(keys...)
		assert.Greater(t, calls.getSpan(startTime), 2700*time.Millisecond, "for 120 calls")
	})
}

func TestLimitedKeyDelaysNoOther(t *testing.T) {
	eachHandlerKind(t, func(t *testing.T, w *testharness.Fixture, start startListener) {
		config := bus.Listener{KeyRateLimit: bus.RateLimit{Count: 1, Per: time.Hour}, Concurrency: 1, Prefetch: 4}
		var l *testharness.Listener
		for range 2 {
			_, l = start(config, func(context.Context, testharness.Event) error { return nil })
		}
		w.Send("first@hot@")
		w.WaitForProcessedKeys("first@hot@")
		w.Send(strings.Fields("a@hot@ b@hot@ c@hot@ d@hot@ e@hot@ f@hot@ g@hot@ h@hot@ i@hot@ j@hot@ other@cold@ unkeyed-1 unkeyed-2")...)
		w.WaitForProcessedKeys("first@hot@", "other@cold@", "unkeyed-1", "unkeyed-2")
		testenv.WaitUntilEqual(t, 10, w.DB.Rows("millbus_inbox WHERE expires_at IS NULL AND attempts = 0 AND starts = 0"))
		assert.Greater(t, testenv.Must(l.Inbox.Parked(t.Context(), 1))[0].DueIn, 5*time.Minute)
	})
}

func TestKeyRateLimitSpacesAKeysMessages(t *testing.T) {
	eachHandlerKind(t, func(t *testing.T, w *testharness.Fixture, start startListener) {
		var calls callTimes
		var order orderChecker
		for range 2 {
			start(bus.Listener{KeyRateLimit: bus.RateLimit{Count: 5, Per: time.Second}}, func(_ context.Context, e testharness.Event) error {
				calls.add()
				order.check(t, w, e)
				return nil
			})
		}
		keys, startTime := newKeyedEvents(22, 2), time.Now()
		w.Send(keys...)
		w.WaitForProcessedKeys(keys...)
		assert.GreaterOrEqual(t, calls.getSpan(startTime), 1990*time.Millisecond)
	})
}

func TestGlobalConcurrencyHoldsAcrossReplicas(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var runningCount atomic.Int32
		var callCounts [3]atomic.Int32
		inHandler := newBarrier()
		var services []*testharness.Service
		for i := range callCounts {
			s := w.Service()
			s.HandleIn(w.Listen(s, bus.Listener{GlobalConcurrency: 2, Concurrency: 4, Prefetch: 10}), testharness.NoTx, func(ctx context.Context, _ testharness.Event) error {
				callCounts[i].Add(1)
				assert.LessOrEqual(t, runningCount.Add(1), int32(2))
				defer runningCount.Add(-1)
				time.Sleep(10 * time.Millisecond) // so that calls would overlap
				return inHandler.wait(ctx)
			})
			w.Start(s)
			services = append(services, s)
		}
		// A replica that died holds one of the slots until its lease ends.
		w.DB.MustExec(w.DB.Rebind("INSERT INTO millbus_global_slots (service, listener, slot, holder, expires_at) VALUES ('test', ?, 0, 7, 9000000000000000)"), w.Queue)
		keys := testharness.Keys(60)
		w.Send(keys...)
		testenv.Receive(t, inHandler.reached)
		w.DB.MustExec("UPDATE millbus_global_slots SET expires_at = 1 WHERE holder = 7")
		testenv.Receive(t, inHandler.reached)
		if w.Broker.Kind == testenv.OwnDatabase { // replicas poll for their share, so one may have none yet
			testenv.WaitUntilEqual(t, true, func() bool { return testharness.Depth(w.InQueue(w.Queue))() < len(keys)-2*10 })
		}
		inHandler.open()
		w.WaitForProcessedKeys(keys...)
		for i, s := range services {
			require.NoError(t, s.Stop())
			assert.Positive(t, callCounts[i].Load())
		}
		assert.Zero(t, w.DB.Rows("millbus_global_slots")())
	})
}
