package bus_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

var (
	noRetries = retry.Policy{retry.Any().DeadLetter()}
	all       = deadletter.Selection{All: true}
)

// eachPlace runs test with dead letters in each kind of queue, and in each kind of table.
func eachPlace(t *testing.T, test func(*testing.T, *testharness.Fixture, bus.Listener)) {
	t.Parallel()
	t.Run("queue", func(t *testing.T) {
		testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) { test(t, w, bus.Listener{Retry: noRetries}) })
	})
	t.Run("table", func(t *testing.T) {
		testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
			test(t, w, bus.Listener{Retry: noRetries, DeadLettersInTable: true})
		},
			testenv.Postgres, testenv.PgBouncer, testenv.MySQL, testenv.SQLite)
	})
}

func TestReplayRunsAgainOnItsOwnListenerOnly(t *testing.T) {
	eachPlace(t, func(t *testing.T, w *testharness.Fixture, listener bus.Listener) {
		var calls runs
		var fixed atomic.Bool
		listener.Retry = retry.Policy{retry.Any().Cooldown(0)}
		_, l := w.Consumer(listener, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			calls.add(ctx)
			assert.Equal(t, "a", handler.DeliveryOf(ctx).ID)
			assert.Empty(t, handler.DeliveryOf(ctx).Header("attempts"))
			if !fixed.Load() {
				return errBoom
			}
			return testharness.Record(ctx, tx, e)
		})
		w.Queue = w.Broker.Name("bystander")
		w.Declare()
		letters := l.DeadLetters()

		w.Send("a")
		w.WaitForDeadLetters(letters, 1)
		assert.Equal(t, 1, testenv.Must(letters.Replay(t.Context(), all)).Done)
		testenv.WaitUntilEqual(t, 2, w.Counted("dead_lettered"))
		assert.Equal(t, 2, w.WaitForDeadLetters(letters, 1)[0].Attempts)

		fixed.Store(true)
		assert.Equal(t, 1, testenv.Must(letters.Replay(t.Context(), all)).Done)
		assert.Zero(t, testenv.Must(letters.Replay(t.Context(), all)).Done)
		w.WaitForProcessedKeys("a")
		assert.Equal(t, []int{1, 2, 1, 2, 1}, calls.seen())
		assert.Equal(t, 1, testharness.Depth(w.InQueue(w.Queue))())
		assert.Equal(t, 2, w.Logs.Count(`"dead letter replayed"`))
	})
}

func TestReplayTheInstantALetterAppears(t *testing.T) {
	eachPlace(t, func(t *testing.T, w *testharness.Fixture, listener bus.Listener) {
		var failed sync.Map
		_, l := w.Consumer(listener, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if _, before := failed.LoadOrStore(e.Key, true); !before {
				return errBoom
			}
			return testharness.Record(ctx, tx, e)
		})
		keys := testharness.Keys(150)
		w.Send(keys...)
		replayed := 0
		testenv.WaitUntilEqual(t, len(keys), func() int {
			replayed += testenv.Must(l.DeadLetters().Replay(t.Context(), all)).Done
			return replayed
		})
		w.WaitForProcessedKeys(keys...)
	})
}

func TestSelectingDeadLetters(t *testing.T) {
	eachPlace(t, func(t *testing.T, w *testharness.Fixture, listener bus.Listener) {
		_, l := w.Consumer(listener, func(_ context.Context, _ testharness.Tx, e testharness.Event) error {
			return errors.New("Failed on " + e.Key)
		})
		letters := l.DeadLetters()
		w.Send("a", "b", "c")
		w.SendRaw(contracts.Envelope{ID: "d", Headers: contracts.Headers{contracts.HeaderType: "Other"}})
		w.WaitForDeadLetters(letters, 4)

		for _, c := range []struct {
			selection deadletter.Selection
			expected  []string
		}{
			{deadletter.Selection{IDs: []string{"c", "a", "z"}}, []string{"a", "c"}},
			{deadletter.Selection{Type: "Other"}, []string{"d"}},
			{deadletter.Selection{Error: "failed ON b"}, []string{"b"}},
			{deadletter.Selection{Error: "NoHandler", IDs: []string{"a", "d"}}, []string{"d"}},
			{deadletter.Selection{OlderThan: time.Hour}, nil},
			{deadletter.Selection{NewerThan: time.Hour}, []string{"a", "b", "c", "d"}},
		} {
			var ids []string
			for _, letter := range testenv.Must(letters.List(t.Context(), c.selection)) {
				ids = append(ids, letter.ID)
			}
			assert.ElementsMatch(t, c.expected, ids, "%+v", c.selection)
			testenv.WaitUntilEqual(t, 4, testharness.Depth(letters))
		}

		_, err := letters.Discard(t.Context(), deadletter.Selection{Limit: 10})
		require.ErrorIs(t, err, deadletter.ErrNoSelection)
		assert.Equal(t, 2, testenv.Must(letters.Discard(t.Context(), deadletter.Selection{Type: testharness.EventType, Limit: 2})).Done)
		w.WaitForDeadLetters(letters, 2)
	})
}

func TestManyScatteredLettersAreRemovedForGood(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		keys, queue := testharness.Keys(3000), w.InQueue(w.Queue)
		w.Send(keys...)
		testenv.WaitUntilEqual(t, len(keys), testharness.Depth(queue))
		odd := slices.DeleteFunc(keys, func(key string) bool { return key[len(key)-1]%2 == 0 })
		assert.Equal(t, deadletter.Report{Seen: 3000, Done: 1500}, testenv.Must(queue.Discard(t.Context(), deadletter.Selection{IDs: odd})))
		for _, letter := range w.WaitForDeadLetters(queue, 1500) {
			require.Zero(t, letter.ID[len(letter.ID)-1]%2)
		}
	})
}

func TestASecondReaderReportsWhatItCouldNotSee(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		w.Send(testharness.Keys(1100)...)
		queue := w.InQueue(w.Queue)
		testenv.WaitUntilEqual(t, 1100, testharness.Depth(queue))
		ch, taken := w.Broker.Channel(t), 0
		report, err := queue.Each(t.Context(), deadletter.Selection{}, func(deadletter.Letter) error {
			for ; taken < 30; taken++ {
				if _, _, err := ch.Get(w.Queue, false); err != nil {
					return err
				}
			}
			return nil
		})
		require.NoError(t, err)
		assert.Equal(t, deadletter.Report{Seen: 1070, Done: 1070, Unseen: 30}, report)
	}, testenv.QueueTypes...)
}

func TestDeadLetterIsDurableBeforeTheOriginalIsAcked(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, _ := w.Consumer(bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(0)}}, alwaysFail, noRelay)
		w.DB.MustExec("ALTER TABLE millbus_outbox RENAME TO renamed_outbox")
		w.Send("parked first")
		w.Logs.WaitForText(t, "outage started")
		w.SendRaw(contracts.Envelope{ID: "at once"})
		testenv.WaitUntilEqual(t, 0, testharness.Depth(w.InQueue(w.Queue)))
		require.NoError(t, s.Stop())
		assert.Zero(t, w.Logs.Count("outage ended"), "reads that succeed do not end it")
		testenv.WaitUntilEqual(t, 1, testharness.Depth(w.InQueue(w.Queue)))
		assert.Equal(t, 1, w.DB.Rows("millbus_inbox")())

		w.DB.MustExec("ALTER TABLE renamed_outbox RENAME TO millbus_outbox")
		w.DB.MustExec("UPDATE millbus_inbox SET due_at = 0") // avoids the wait for its lease
		_, l := w.Consumer(bus.Listener{Retry: noRetries}, alwaysFail)
		w.WaitForDeadLetters(l.DeadLetters(), 2)
		assert.Zero(t, w.DB.Rows("millbus_inbox")())
	}, testenv.Engines...)
}

func TestHostileFailuresMakeOneDeadLetterEach(t *testing.T) {
	test := func(t *testing.T, w *testharness.Fixture) {
		failures := map[string]string{"huge": strings.Repeat("é", 1<<19), "binary": "nul \x00 and \xff\xfe", "crowded": strings.Repeat("e", 5000)}
		_, l := w.Consumer(bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(0)}}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if text, fails := failures[e.Key]; fails {
				return errors.New(text)
			}
			return testharness.Record(ctx, tx, e)
		})
		crowded := testharness.Envelope("crowded")
		crowded.Headers["largest"], crowded.Headers["large"] = strings.Repeat("x", 100<<10), strings.Repeat("y", 27<<10)
		w.SendRaw(crowded)
		w.Send("huge", "binary", "neighbour")

		for _, letter := range w.WaitForDeadLetters(l.DeadLetters(), 3) {
			assert.Equal(t, testharness.Envelope(letter.ID).Body, letter.Body)
			switch letter.ID {
			case "huge":
				assert.Regexp(t, "^é+…$", letter.Error)
				assert.LessOrEqual(t, len(letter.Error), 4<<10)
			case "binary":
				assert.Equal(t, "nul \uFFFD and \uFFFD", letter.Error)
			case "crowded":
				assert.Equal(t, "exception-stack, exception-message, largest", letter.Headers["cut-headers"])
				assert.Len(t, letter.Headers["large"], 27<<10)
			}
		}
		w.WaitForProcessedKeys("neighbour")
		assert.Zero(t, w.Logs.Count("outage"))
	}
	testharness.EachStore(t, test)
}

func TestRandomBodiesComeThroughEveryTableUnchanged(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		_, inQueue := w.Consumer(bus.Listener{}, testharness.Record)
		_, inTable := w.Consumer(bus.Listener{Queue: w.Broker.Name("second"), DeadLettersInTable: true}, testharness.Record)
		random := rand.NewChaCha8([32]byte{1})
		sent := map[string][]byte{}
		var envelopes []contracts.Envelope
		for i := range 200 {
			body := make([]byte, 3*i)
			_, _ = random.Read(body)
			sent[fmt.Sprint(i)] = body
			envelopes = append(envelopes, contracts.Envelope{ID: fmt.Sprint(i), Headers: contracts.Headers{"copy": string(body)}, Body: body})
		}
		w.SendRaw(envelopes...)
		w.WaitForDeadLetters(inTable.DeadLetters(), len(sent))
		// A replay from the table also takes them through the inbox.
		assert.Equal(t, len(sent), testenv.Must(inTable.DeadLetters().Replay(t.Context(), all)).Done)
		for _, l := range []*testharness.Listener{inQueue, inTable} {
			for _, letter := range w.WaitForDeadLetters(l.DeadLetters(), len(sent)) {
				require.Equal(t, string(sent[letter.ID]), string(letter.Body))
				require.Equal(t, string(sent[letter.ID]), letter.Headers["copy"])
			}
		}
	}, testenv.Postgres, testenv.PgBouncer, testenv.MySQL, testenv.SQLite)
}

func TestLiveMessagesAreNotDiscardedAndExpiredLettersNotReplayed(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		w.Send("live")
		queue := w.InQueue(w.Queue)
		w.WaitForDeadLetters(queue, 1)
		_, err := queue.Discard(t.Context(), deadletter.Selection{All: true})
		require.ErrorContains(t, err, "may not be a dead-letter queue")
		expired := testharness.Envelope("expired")
		expired.Headers[contracts.HeaderDeliverBy], expired.Headers[contracts.HeaderExceptionType] = "2020-01-01T00:00:00Z", "boom"
		w.SendRaw(expired)
		w.WaitForDeadLetters(queue, 2)
		_, err = queue.Replay(t.Context(), deadletter.Selection{IDs: []string{"expired"}})
		require.ErrorContains(t, err, "deliver-by time has passed")
		w.WaitForDeadLetters(queue, 2)

		s := w.Service()
		for _, name := range []string{"a", "b"} {
			w.Listen(s, bus.Listener{Queue: name, DeadLetter: "shared"}).Handle(testharness.Record)
		}
		require.ErrorContains(t, s.Start(t.Context()), "already the dead-letter queue")
	})
}
