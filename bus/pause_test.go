package bus_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

// eachHandlerKind runs test on every engine with each kind of handler, ordered or not, with a broker or dbqueue.
// start starts a replica
// whose handler calls before, and records the event unless that fails.
func eachHandlerKind(t *testing.T, test func(t *testing.T, w *testharness.Fixture, start startListener)) {
	t.Parallel()
	modes := []testharness.Mode{testharness.InTx, testharness.Batches, testharness.NoTx}
	for i, store := range testenv.Engines {
		for j, mode := range modes {
			isOrdered := (i+j)%2 == 0
			hasOwnQueues := i == j
			t.Run(fmt.Sprintf("%s/%s/ordered=%v/dbqueue=%v", store, mode, isOrdered, hasOwnQueues), func(t *testing.T) {
				t.Parallel()
				newFixture := testharness.OnStore
				if hasOwnQueues {
					newFixture = testharness.OnOwnQueues
				}
				w := newFixture(t, store)
				w.Ordered = isOrdered
				test(t, w, func(config bus.Listener, before func(context.Context, testharness.Event) error) (*testharness.Service, *testharness.Listener) {
					s := w.Service()
					l := w.Listen(s, config)
					s.HandleIn(l, mode, before)
					w.Start(s)
					return s, l
				})
			})
		}
	}
}

type startListener func(bus.Listener, func(context.Context, testharness.Event) error) (*testharness.Service, *testharness.Listener)

// newKeyedEvents returns the keys of count events on keyCount ordering keys, in sorted order.
func newKeyedEvents(count, keyCount int) []string {
	keys := testharness.Keys(count)
	for i := range keys {
		keys[i] += fmt.Sprintf("@%d@", i%keyCount)
	}
	return keys
}

// orderChecker fails a test in which an event succeeds before an earlier one of its key.
type orderChecker struct {
	mu   sync.Mutex
	last map[string]string
}

func (c *orderChecker) check(t *testing.T, w *testharness.Fixture, e testharness.Event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.last == nil {
		c.last = map[string]string{}
	}
	if w.Ordered {
		assert.GreaterOrEqual(t, e.Key, c.last[e.MessageKey()])
	}
	c.last[e.MessageKey()] = e.Key
}

func TestPauseReachesEveryReplicaAndSurvivesARestart(t *testing.T) {
	eachHandlerKind(t, func(t *testing.T, w *testharness.Fixture, start startListener) {
		var mustNotRun atomic.Bool
		var order orderChecker
		inHandler := newBarrier()
		before := func(ctx context.Context, e testharness.Event) error {
			assert.False(t, mustNotRun.Load(), "%s ran during the pause", e.Key)
			assert.LessOrEqual(t, handler.DeliveryOf(ctx).Attempt, 1)
			order.check(t, w, e)
			if w.DB.Store == testenv.SQLite { // whose write lock a waiting handler would hold
				return nil
			}
			return inHandler.wait(ctx)
		}
		config := bus.Listener{Concurrency: 2, Prefetch: 20, BatchSize: 5}
		first, l := start(config, before)
		second, _ := start(config, before)
		keys := newKeyedEvents(120, 7)
		w.Send(keys[:80]...)
		if w.DB.Store != testenv.SQLite {
			testenv.Receive(t, inHandler.reached)
		}
		require.NoError(t, l.Pause(t.Context(), "gateway maintenance"))
		expected := bus.Health{Status: bus.Degraded, Problems: []string{"the listener on " + w.Queue + " is paused: gateway maintenance"}}
		assert.Equal(t, expected, first.Health(t.Context()))
		testenv.WaitUntilEqual(t, expected, func() bus.Health { return second.Health(t.Context()) })
		assert.Equal(t, 1, w.Metric("listener.paused").Total)
		inHandler.open()
		require.NoError(t, errors.Join(first.Stop(), second.Stop()))

		mustNotRun.Store(true)
		w.Send(keys[80:]...)
		third, l := start(config, before)
		assert.Equal(t, expected, third.Health(t.Context()))
		countUnhandled := func() int {
			counts := testenv.Must(l.Inbox.Count(t.Context()))
			return testharness.Depth(w.InQueue(w.Queue))() + counts.Parked + counts.Waiting
		}
		testenv.WaitUntilEqual(t, len(keys), func() int { return countUnhandled() + w.DB.Rows("ledger")() })

		mustNotRun.Store(false)
		require.NoError(t, l.Resume(t.Context()))
		w.WaitForProcessedKeys(keys...)
		assert.Equal(t, bus.Healthy, third.Health(t.Context()).Status)
	})
}

func TestPausedListenerHoldsNoDelivery(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		inHandler := newBarrier()
		s := w.Service()
		l := w.Listen(s, bus.Listener{Concurrency: 1, Prefetch: 10})
		s.HandleIn(l, testharness.NoTx, func(ctx context.Context, _ testharness.Event) error { return inHandler.wait(ctx) })
		w.Start(s)
		keys := testharness.Keys(50)
		w.Send(keys...)
		testenv.Receive(t, inHandler.reached)
		require.NoError(t, l.PauseFor(t.Context(), "maintenance", time.Hour))
		inHandler.open()
		testenv.WaitUntilEqual(t, len(keys)-1, func() int {
			return testharness.Depth(w.InQueue(w.Queue))() + w.DB.Rows("millbus_inbox WHERE due_at IS NOT NULL AND claim = 0")()
		})
		assert.GreaterOrEqual(t, testharness.Depth(w.InQueue(w.Queue))(), 30, "the backlog stays with the broker")

		w.DB.MustExec("UPDATE millbus_pauses SET ends_at = 1")
		w.WaitForProcessedKeys(keys...)
	})
}

func TestPauseWithoutADatabaseLeavesMessagesToOtherReplicas(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		inHandler := newBarrier()
		var handledCounts [2]atomic.Int32
		start := func(replica int) (*bus.Direct, *bus.Consumer) {
			d := testenv.Must(bus.NewWithoutDB(w.Broker, w.Config()))
			t.Cleanup(func() { assert.NoError(t, d.Stop()) })
			l := d.Listen(w.Listener(bus.Listener{Concurrency: 1}))
			bus.HandleNoTx(l, func(ctx context.Context, _ testharness.Event) error {
				handledCounts[replica].Add(1)
				return inHandler.wait(ctx)
			})
			w.Start(d)
			return d, l
		}
		d, l := start(0)
		w.Send(testharness.Keys(30)...)
		testenv.Receive(t, inHandler.reached)
		require.NoError(t, l.Pause(t.Context(), "maintenance"))
		assert.Equal(t, "maintenance", d.Admin().Status(t.Context()).Listeners[0].Pause.Reason)
		inHandler.open()
		other, _ := start(1)
		testenv.WaitUntilEqual(t, int32(29), handledCounts[1].Load)
		require.NoError(t, other.Stop())
		assert.EqualValues(t, 1, handledCounts[0].Load())

		w.Send("later")
		require.NoError(t, l.Resume(t.Context()))
		testenv.WaitUntilEqual(t, int32(2), handledCounts[0].Load)
	})
}

func TestPauseRefusesBadArguments(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	s, l := w.Consumer(bus.Listener{}, testharness.Record)
	require.ErrorContains(t, l.Pause(t.Context(), " "), "reason for a pause is empty")
	require.ErrorContains(t, l.Pause(t.Context(), strings.Repeat("x", 1001)), "1001 bytes")
	require.ErrorContains(t, l.PauseFor(t.Context(), "why", -time.Second), "-1s")
	require.ErrorContains(t, s.InTx(t.Context(), func(ctx context.Context, _ testharness.Tx) error { return l.Pause(ctx, "why") }), "write lock")
	assert.Equal(t, bus.Healthy, s.Health(t.Context()).Status)
}
