package bus_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestStopEndsIntakeThenDrains(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		slow := newBarrier()
		s := w.Service()
		bus.HandleNoTx(w.Listen(s, bus.Listener{Queue: w.Broker.Name("idle"), Bind: []string{}}), func(context.Context, testharness.Event) error { return nil })
		w.Listen(s, bus.Listener{Concurrency: 1, Prefetch: 2}).Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if err := slow.wait(ctx); err != nil {
				return err
			}
			return testharness.Record(ctx, tx, e)
		})
		starting, cancel := context.WithCancel(t.Context())
		require.NoError(t, s.Start(starting))
		cancel()
		w.Send("running")
		testenv.Receive(t, slow.reached)

		stopped := make(chan error)
		go func() { stopped <- s.Stop() }()
		testenv.WaitUntilEqual(t, bus.Down, statusOf(t, s))
		// Once intake has ended, what is sent stays in the queue although there is room to prefetch it.
		sent := 0
		testenv.WaitUntilEqual(t, true, func() bool {
			w.Send(testharness.Keys(sent + 1)[sent])
			sent++
			return testharness.Depth(w.InQueue(w.Queue))() > 0
		})
		slow.open()
		require.NoError(t, testenv.Receive(t, stopped))
		assert.Equal(t, []string{"running"}, w.ListProcessedKeys())
		testenv.WaitUntilEqual(t, sent, testharness.Depth(w.InQueue(w.Queue)), "its ack was flushed, and the others went back")

		w.Publish(s, "after the stop")
		assert.Equal(t, 1, w.DB.Rows("millbus_outbox")())
		require.ErrorContains(t, s.Start(t.Context()), "starts once")
	})
}

func TestStopCancelsAtTheDeadlineAndUsesNoAttempt(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var calls runs
		never := newBarrier()
		for stop := range 7 { // more often than a message may start
			s, _ := w.Consumer(bus.Listener{Retry: noRetries}, func(ctx context.Context, _ testharness.Tx, _ testharness.Event) error {
				calls.add(ctx)
				return never.wait(ctx)
			}, func(s *testharness.Settings) { s.DrainTimeout = 10 * time.Millisecond })
			if stop == 0 {
				w.Send("a")
			}
			testenv.Receive(t, never.reached)
			require.ErrorIs(t, s.Stop(), bus.ErrDrainTimeout)
		}
		w.Consumer(bus.Listener{}, testharness.Record)
		w.WaitForProcessedKeys("a")
		assert.Equal(t, []int{1, 1, 1, 1, 1, 1, 1}, calls.seen())
	})
}

func TestStopSendsWhatWasJustPublished(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		testenv.WaitUntilEqual(t, true, func() bool {
			s := w.Service(func(s *testharness.Settings) { s.Relay.PollInterval = time.Hour })
			w.Start(s)
			w.Publish(s, "warms up the connection")
			testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
			w.Publish(s, "last")
			began := time.Now()
			require.NoError(t, s.Stop())
			return time.Since(began) < time.Second // after that the relay rightly gives up, so try again
		})
		assert.Zero(t, w.DB.Rows("millbus_outbox")())
		assert.GreaterOrEqual(t, testharness.Depth(w.InQueue(w.Queue))(), 2)
	}, testenv.Local)
}

func TestRelayIsWokenWithoutWaitingForItsPoll(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, _ := w.Consumer(bus.Listener{}, testharness.Record, func(s *testharness.Settings) { s.Relay.PollInterval, s.Relay.BatchSize = time.Hour, 7 })
		keys := testharness.Keys(50)
		w.Publish(s, keys...)
		w.WaitForProcessedKeys(keys...)

		own := testenv.Must(s.Begin(t.Context()))
		require.NoError(t, s.Publish(t.Context(), own, testharness.Event{Key: "own"}))
		require.NoError(t, own.Commit())
		w.WaitForProcessedKeys(append(keys, "own")...)
	})
}
