package bus_test

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestBatchesFilterDuplicatesAndIsolateFailures(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		var largest atomic.Int64
		var wrapped sync.Map
		note := func(next message.HandlerFunc) message.HandlerFunc {
			return func(m *message.Message) ([]*message.Message, error) {
				wrapped.Store(m.UUID, true)
				return next(m)
			}
		}
		s, first := w.Service(), newBarrier()
		l := w.Listen(s, bus.Listener{Concurrency: 1, BatchSize: 50, Prefetch: 500, Retry: noRetries, Middleware: []message.HandlerMiddleware{note}})
		l.HandleBatch(func(ctx context.Context, tx testharness.Tx, events []testharness.Event) error {
			assert.NoError(t, first.wait(ctx))
			largest.Store(max(largest.Load(), int64(len(events))))
			for i, delivery := range handler.Deliveries(ctx) {
				assert.Equal(t, events[i].Key, delivery.ID)
				assert.Equal(t, 1, delivery.Attempt)
				_, seen := wrapped.Load(delivery.ID)
				assert.True(t, seen, "middleware sees each message")
			}
			assert.NoError(t, testharness.RecordAll(ctx, tx, events))
			if slices.Contains(events, testharness.Event{Key: "bad"}) {
				return errBoom
			}
			return nil
		})
		l.HandleFollowUp(func(context.Context, testharness.Tx, testharness.FollowUpEvent) error { return nil })
		w.Start(s)

		w.Send("alone")
		testenv.Receive(t, first.reached) // without waiting for a full batch
		keys := testharness.Keys(120)
		w.Send(slices.Concat(keys[:30], []string{"alone", "bad", keys[3]}, keys[30:60])...)
		w.SendRaw(
			contracts.Envelope{ID: "broken", Headers: contracts.Headers{contracts.HeaderType: testharness.EventType}, Body: []byte("{")},
			contracts.Envelope{ID: "echo", Headers: contracts.Headers{contracts.HeaderType: "Test.Echo"}, Body: []byte("{}")})
		w.Send(append(keys[60:], keys[119], keys[0])...)
		testenv.WaitUntilEqual(t, 0, testharness.Depth(w.InQueue(w.Queue)))
		first.open()

		attempts := map[string]int{}
		for _, letter := range w.WaitForDeadLetters(l.DeadLetters(), 2) {
			attempts[letter.ID] = letter.Attempts
		}
		assert.Equal(t, map[string]int{"bad": 1, "broken": 0}, attempts)
		testenv.WaitUntilEqual(t, 4, w.Counted("repeated"))
		testenv.WaitUntilEqual(t, 122, w.Counted("handled"))
		w.WaitForProcessedKeys(append(testharness.Keys(120), "alone")...)
		assert.Greater(t, largest.Load(), int64(1))
		assert.LessOrEqual(t, largest.Load(), int64(50))
	})
}

func TestBatchesWithKeysInCommonDoNotDeadlock(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		keys := testharness.Keys(600)
		for some := range slices.Chunk(keys, 20) {
			backward := slices.Clone(some)
			slices.Reverse(backward)
			w.Send(slices.Concat(some, backward)...)
		}
		s := w.Service()
		w.Listen(s, bus.Listener{BatchSize: 20, Retry: noRetries}).HandleBatch(testharness.RecordAll)
		w.Start(s)
		testenv.WaitUntilEqual(t, len(keys), w.Counted("repeated"))
		w.WaitForProcessedKeys(keys...)
		assert.Zero(t, w.DB.Rows("millbus_inbox WHERE claim = 0")(), "none was interrupted and parked")
	})
}
