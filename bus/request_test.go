package bus_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/bus/bustest"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport"
)

type (
	question = testharness.Event
	answer   = testharness.FollowUpEvent
)

func startResponder(w *testharness.Fixture, l bus.Listener, before func(context.Context, question) error, changes ...func(*testharness.Settings)) *bus.TxConsumer[testharness.Tx] {
	b := w.NewBus(changes...)
	listener := b.Listen(w.Listener(l))
	bus.HandleRequest(listener, func(ctx context.Context, tx testharness.Tx, q question) (answer, error) {
		if err := testharness.Record(ctx, tx, q); err != nil {
			return answer{}, err
		}
		return answer{Key: bus.TenantOf(ctx) + q.Key + " answered"}, before(ctx, q)
	})
	w.Start(b)
	return listener
}

func succeed(context.Context, question) error { return nil }

func newCaller(t *testing.T, w *testharness.Fixture, broker transport.Transport) *bus.Direct {
	config := w.Config()
	config.MultiTenant = true
	d := testenv.Must(bus.NewWithoutDB(broker, config))
	t.Cleanup(func() { assert.NoError(t, d.Stop()) })
	bus.Route[question](d, w.Exchange)
	return d
}

func TestEachReplyReachesItsCaller(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		responder := testenv.Must(bus.NewWithoutDB(w.Broker.Transport, w.Config()))
		t.Cleanup(func() { assert.NoError(t, responder.Stop()) })
		var replyURIs sync.Map
		bus.HandleRequestNoTx(responder.Listen(w.Listener(bus.Listener{})), func(ctx context.Context, q question) (answer, error) {
			replyURIs.Store(handler.DeliveryOf(ctx).Header("reply-uri"), true)
			return answer{Key: q.Key}, nil
		})
		w.Start(responder)
		callers := []*bus.Direct{newCaller(t, w, w.Broker.Transport), newCaller(t, w, w.Broker.Transport)}
		var requests sync.WaitGroup
		for i, key := range testharness.Keys(60) {
			requests.Go(func() {
				got, err := callers[i%2].Request[answer](t.Context(), question{Key: key})
				assert.NoError(t, err)
				assert.Equal(t, key, got.Key)
			})
		}
		requests.Wait()

		require.NoError(t, errors.Join(callers[0].Stop(), callers[1].Stop()))
		queueCount := 0
		for uri := range replyURIs.Range {
			_, queue, _ := strings.Cut(uri.(string), "://queue/")
			assert.Regexp(t, `^wolverine\.response\.[-0-9a-f]{36}$`, queue)
			_, err := w.InQueue(queue).Depth(t.Context())
			assert.ErrorContains(t, err, "does not exist")
			queueCount++
		}
		assert.Equal(t, 2, queueCount)
		_, err := callers[0].Request[answer](t.Context(), question{})
		assert.ErrorContains(t, err, "the bus has stopped")
	})
}

func TestRepeatedRequestHasOneEffectAndTheSameReply(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		startResponder(w, bus.Listener{}, succeed, testharness.SetMultiTenant)
		request := func(tenant, key string) (answer, error) {
			caller := newCaller(t, w, w.Broker.Transport) // each has another reply address
			defer func() { assert.NoError(t, caller.Stop()) }()
			return caller.Request[answer](bus.WithTenant(t.Context(), tenant), question{Key: key}, bus.WithID("one"))
		}
		for _, tenant := range []string{"a", "b", "a"} {
			assert.Equal(t, answer{Key: tenant + "q answered"}, testenv.Must(request(tenant, "q")))
		}
		_, err := request("a", "other body")
		assert.ErrorContains(t, err, "a request with another body had the same id")
		w.DB.MustExec("UPDATE millbus_replies SET expires_at = 1")
		_, err = request("a", "q")
		assert.ErrorIs(t, err, bus.ErrReplyExpired)
		w.WaitForProcessedKeys("q", "q")
		startResponder(w, bus.Listener{}, succeed)
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_replies"))
	}, testenv.PostgresPgx, testenv.Postgres, testenv.MySQL, testenv.SQLite)
}

func TestRepeatOfAParkedRequestIsAnsweredOnceThatIsHandled(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		l := startResponder(w, bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(10 * time.Minute)}}, func(ctx context.Context, _ question) error {
			if handler.DeliveryOf(ctx).Attempt == 1 {
				return errBoom
			}
			return nil
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		first, results := newCaller(t, w, w.Broker.Transport), make(chan error, 2)
		request := func(caller *bus.Direct) {
			_, err := caller.Request[answer](ctx, question{Key: "q"}, bus.WithID("one"))
			results <- err
		}
		go request(first)
		testenv.WaitUntilEqual(t, 1, w.Counted("retried"))
		require.NoError(t, first.Stop())
		require.ErrorContains(t, testenv.Receive(t, results), "the bus has stopped")

		go request(newCaller(t, w, w.Broker.Transport))
		testenv.WaitUntilEqual(t, true, func() bool { return w.Counted("repeated")() > 0 })
		testenv.Must(l.Inbox().SkipCooldowns(t.Context()))
		require.NoError(t, testenv.Receive(t, results))
		w.WaitForProcessedKeys("q")
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"), "the reply to the first caller is not held")
	}, testenv.Engines...)
}

func TestExpiredRequestIsNotRunAndLeavesNoRecord(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		l := startResponder(w, bus.Listener{}, succeed)
		caller := newCaller(t, w, w.Broker.Transport)
		testenv.Must(caller.Request[answer](t.Context(), question{Key: "connects"}))
		require.NoError(t, l.Pause(t.Context(), "test"))
		parked := testharness.Envelope("parked")
		maps.Copy(parked.Headers, contracts.Headers{"reply-requested": "Test.Echo", "reply-uri": "local://queue/gone", "deliver-by": contracts.FormatTime(time.Now())})
		require.NoError(t, inboxdb.NewWriter(w.Service().DB, "test", w.Queue).Add(t.Context(), []contracts.Envelope{parked}))
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		_, err := caller.Request[answer](ctx, question{Key: "late"}, bus.WithID("late"))
		require.ErrorIs(t, err, context.DeadlineExceeded)

		require.NoError(t, l.Resume(t.Context()))
		if !w.Broker.Kind.IsRabbitMQ() { // which may itself remove the queued one
			testenv.WaitUntilEqual(t, 2, w.Counted("expired"))
		}
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_inbox"))
		assert.Equal(t, []string{"connects"}, w.ListProcessedKeys())
		testenv.Must(caller.Request[answer](t.Context(), question{Key: "late"}, bus.WithID("late")))
		w.WaitForProcessedKeys("connects", "late")
	}, testenv.Engines...)
}

func TestFailedRequestReturnsATypedErrorAtOnce(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		errDiscarded := errors.New("discarded")
		policy := retry.Policy{retry.Is(errDiscarded).Discard(), retry.Any().Cooldown(time.Millisecond, time.Hour)}
		l := startResponder(w, bus.Listener{Retry: policy}, func(_ context.Context, q question) error {
			return map[string]error{"fails": fmt.Errorf("card 4242: %w", errBoom), "discarded": errDiscarded}[q.Key]
		}, func(s *testharness.Settings) {
			s.RedactError = func(text string) string { return strings.ReplaceAll(text, "4242", "****") }
		})
		caller := newCaller(t, w, w.Broker.Transport)
		for key, expected := range map[string]string{"fails": "card ****: boom", "discarded": "discarded"} {
			_, err := caller.Request[answer](t.Context(), question{Key: key})
			assert.Equal(t, &bus.RequestError{Type: "*errors.errorString", Text: expected}, errors.Unwrap(err))
		}
		assert.Equal(t, 2, w.WaitForDeadLetters(l.DeadLetters(), 1)[0].Attempts, "its next cooldown would pass the deadline")
		assert.Empty(t, w.ListProcessedKeys())
		assert.Zero(t, w.DB.Rows("millbus_replies")())
	}, testenv.Engines...)
}

func TestReplyThatNobodyAwaitsIsCounted(t *testing.T) {
	t.Parallel()
	w, slow := testharness.OnStore(t, testenv.SQLite), newBarrier()
	startResponder(w, bus.Listener{}, func(ctx context.Context, _ question) error { return slow.wait(ctx) })
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		<-slow.reached
		cancel()
	}()
	_, err := newCaller(t, w, w.Broker.Transport).Request[answer](ctx, question{})
	require.ErrorIs(t, err, context.Canceled)
	slow.open()
	testenv.WaitUntilEqual(t, 1, func() int { return w.Metric("replies.dropped").Total })
}

func TestReplyQueueSurvivesAReconnect(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		slow, proxy := newBarrier(), testenv.NewProxy(t, w.Broker.URL)
		startResponder(w, bus.Listener{}, func(ctx context.Context, q question) error {
			if q.Key == "connects" {
				return nil
			}
			return slow.wait(ctx)
		})
		caller, result := newCaller(t, w, w.Broker.Kind.Open(proxy.URL)), make(chan error, 1)
		testenv.Must(caller.Request[answer](t.Context(), question{Key: "connects"}))
		go func() {
			_, err := caller.Request[answer](t.Context(), question{Key: "q"})
			result <- err
		}()
		testenv.Receive(t, slow.reached)
		proxy.Down()
		slow.open()
		w.WaitForProcessedKeys("connects", "q")
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
		proxy.Up()
		assert.NoError(t, testenv.Receive(t, result))
	}, testenv.Classic, testenv.Quorum, testenv.PostgresQueues)
}

func TestMisusedRequestFailsAtOnce(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	caller := newCaller(t, w, w.Broker.Transport)
	requestError := func(ctx context.Context, msg any, options ...bus.PublishOption) error {
		_, err := caller.Request[answer](ctx, msg, options...)
		return err
	}
	assert.ErrorIs(t, requestError(t.Context(), question{}), transport.ErrNotTaken)
	assert.ErrorContains(t, requestError(t.Context(), answer{}), "has no route")
	assert.ErrorContains(t, requestError(t.Context(), question{}, bus.WithDelay(time.Hour)), "cannot have WithDelay")
	s, _ := w.Consumer(bus.Listener{}, testharness.Record)
	assert.ErrorContains(t, requestError(t.Context(), question{}), "register it with bus.HandleRequest")
	assert.ErrorContains(t, s.InTx(t.Context(), func(ctx context.Context, _ testharness.Tx) error { return requestError(ctx, question{}) }), "a transaction is open")
}

func TestKitAnswersRequests(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	b := testenv.Must(bus.New(sqlite.New(k.DB()), k, bus.Config{Service: "test", Logger: slog.New(slog.DiscardHandler)}))
	var calls runs
	bus.HandleRequestNoTx(b.Listen(bus.Listener{Queue: "questions"}), func(ctx context.Context, q question) (*answer, error) {
		calls.add(ctx)
		switch q.Key {
		case "fails":
			return nil, errBoom
		case "finishes":
			return &answer{Key: "finished"}, b.Finish(ctx, func(context.Context, *sqlx.Tx) error { return nil })
		}
		return &answer{Key: bus.TenantOf(ctx)}, nil
	})
	k.Start(b)
	k.Advance(time.Hour)
	for range 2 {
		assert.Equal(t, "acme", testenv.Must(bustest.Request[answer](k.ForTenant("acme"), question{}, bus.WithID("one"))).Key)
	}
	assert.Equal(t, "finished", testenv.Must(bustest.Request[*answer](k, question{Key: "finishes"})).Key)
	assert.Len(t, calls.seen(), 2)
	k.Advance(time.Hour)
	_, err := bustest.Request[answer](k.ForTenant("acme"), question{}, bus.WithID("one"))
	assert.ErrorIs(t, err, bus.ErrReplyExpired)
	_, err = bustest.Request[answer](k, question{Key: "fails"})
	assert.ErrorIs(t, err, bustest.ErrNoAnswer)
}
