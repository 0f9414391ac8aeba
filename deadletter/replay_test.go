package deadletter_test

import (
	"context"
	"errors"
	"maps"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"uuid"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transport"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var all = deadletter.Selection{All: true}

// The headers are those of dead letters that Wolverine 6.29.2 and Millbus wrote for a message from Wolverine.
func TestAWolverineDeadLetterIsReplayedUnderANewID(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		const id = "08df6bbc-5249-5129-4ea3-161ab6db0000"
		target := w.Broker.Name("target")
		w.Declare()
		require.NoError(t, w.Broker.Client(t).Prepare(t.Context(), transport.Topology{Queues: []transport.Queue{{Name: target}}}))
		replay := func(id string, failure contracts.Headers) deadletter.Letter {
			letter := testharness.Envelope(id)
			letter.Headers["wolverine-protocol-version"] = "1.0"
			maps.Copy(letter.Headers, failure)
			w.SendRaw(letter)
			testenv.WaitUntilEqual(t, 1, testharness.Depth(w.InQueue(w.Queue)))
			require.Equal(t, 1, testenv.Must(w.InQueue(w.Queue).Replay(t.Context(), all)).Done)
			replayed := w.WaitForDeadLetters(w.InQueue(target), 1)[0]
			testenv.Must(w.InQueue(target).Discard(t.Context(), deadletter.Selection{IDs: []string{replayed.ID}}))
			testenv.WaitUntilEqual(t, 0, testharness.Depth(w.InQueue(target)))
			return replayed
		}
		newFailure := func(errorType, stack string) contracts.Headers {
			return contracts.Headers{"exception-type": errorType, "exception-stack": stack, "original-destination": "rabbitmq://queue/" + target}
		}

		thrown := newFailure("System.InvalidOperationException", "   at Interop.ProbeHandler.Handle(Probe m, Envelope e)")
		first := replay(id, thrown)
		require.NotEqual(t, id, first.ID, "the durable inbox would drop it")
		_, err := uuid.Parse(first.ID)
		require.NoError(t, err)
		assert.Equal(t, id, first.Headers["original-message-id"])
		assert.Equal(t, first.ID, replay(id, newFailure("Wolverine.Exception", "")).ID, "two letters of one message have one effect")

		thrown["original-message-id"] = id
		second := replay(first.ID, thrown)
		assert.NotContains(t, []string{id, first.ID}, second.ID)
		assert.Equal(t, id, second.Headers["original-message-id"])

		assert.Equal(t, id, replay(id, newFailure("*errors.errorString", "*errors.errorString: failed\n")).ID, "Millbus wrote this one")
		assert.Equal(t, id, replay(id, newFailure("millbus.Panic", "goroutine 7 [running]:\n")).ID)
		assert.Equal(t, id, replay(id, contracts.Headers{"x-first-death-queue": target}).ID, "a listener with no inbox rejected this one")
	})
}

func TestAReplayedLongIDStillDeduplicates(t *testing.T) {
	test := func(inTable bool) func(*testing.T, *testharness.Fixture) {
		return func(t *testing.T, w *testharness.Fixture) {
			var attemptCount atomic.Int32
			listener := bus.Listener{DeadLettersInTable: inTable, Concurrency: 1, Retry: retry.Policy{retry.Any().DeadLetter()}}
			_, l := w.Consumer(listener, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
				if attemptCount.Add(1) <= 2 {
					return errors.New("failed")
				}
				return testharness.Record(ctx, tx, e)
			})
			message := testharness.Envelope("long")
			message.ID = strings.Repeat("i", 2100)
			w.SendRaw(message)
			for attempt := range int32(2) {
				testenv.WaitUntilEqual(t, attempt+1, attemptCount.Load)
				w.WaitForDeadLetters(l.DeadLetters(), 1)
				testenv.Must(l.DeadLetters().Replay(t.Context(), all))
			}
			w.WaitForProcessedKeys("long")
			w.SendRaw(message)
			testenv.WaitUntilEqual(t, 2, func() int { return w.Counted("repeated")() + w.Counted("handled")() })
			w.WaitForProcessedKeys("long")
		}
	}
	t.Run("table", func(t *testing.T) { testharness.EachStore(t, test(true), testenv.Engines...) })
	t.Run("queue", func(t *testing.T) { testharness.EachTransport(t, test(false)) })
}

func TestReplayFromTheTableDropsNoLetterWhoseIDAnotherTypeUsed(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		l := w.Listen(s, bus.Listener{DeadLettersInTable: true})
		l.Handle(testharness.Record)
		l.HandleFollowUp(func(context.Context, testharness.Tx, testharness.FollowUpEvent) error { return nil })
		w.Start(s)
		w.Send("shared")
		w.WaitForProcessedKeys("shared")
		otherType := testharness.Envelope("shared")
		otherType.Headers[contracts.HeaderType] = testharness.FollowUpEvent{}.MessageType()
		w.SendRaw(otherType)
		w.WaitForDeadLetters(l.DeadLetters(), 1)
		testenv.Must(l.DeadLetters().Replay(t.Context(), all))
		testenv.WaitUntilEqualWithin(t, 20*time.Second, 1, testharness.Depth(l.DeadLetters()))
	}, testenv.Engines...)
}

func TestAnIDThatOnlyLooksShortenedKeepsItsDeduplicationKey(t *testing.T) {
	shortened := contracts.Envelope{ID: strings.Repeat("i", 2100)}.DedupeKey()
	assert.NotEqual(t, shortened, contracts.Envelope{ID: shortened}.DedupeKey())
}

// A failover or a restore can give a row's seq to another row while a page is being visited.
func TestDiscardDeletesOnlyTheRowsThatItRead(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		_, l := w.Consumer(bus.Listener{DeadLettersInTable: true, Retry: retry.Policy{retry.Any().DeadLetter()}},
			func(context.Context, testharness.Tx, testharness.Event) error { return errors.New("failed") })
		w.Send("a", "b", "c")
		w.WaitForDeadLetters(l.DeadLetters(), 3)
		queue := l.DeadLetters().WithProgress(func(deadletter.Report) {
			w.DB.MustExec("UPDATE millbus_dead_letters SET message_id = 'other' WHERE seq = 1")
			w.DB.MustExec("UPDATE millbus_dead_letters SET body = 'other' WHERE seq = 2")
		})
		testenv.Must(queue.Discard(t.Context(), all))
		assert.Equal(t, 2, w.DB.Rows("millbus_dead_letters")())
		assert.Equal(t, 2, w.DB.Rows("millbus_dead_letters WHERE seq < 3")())
	}, testenv.Engines...)
}
