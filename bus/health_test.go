package bus_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

func TestHealth(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		database, broker := testenv.NewProxy(t, w.DB.URL), testenv.NewProxy(t, w.Broker.URL)
		s := w.Service(noRelay, func(s *testharness.Settings) {
			s.DatabaseURL, s.Transport = database.URL, testenv.Classic.Open(broker.URL)
		})
		w.Listen(s, bus.Listener{}).Handle(testharness.Record)
		code := func(h http.Handler) int {
			response := httptest.NewRecorder()
			h.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
			return response.Code
		}
		await := func(expected string) {
			t.Helper()
			testenv.WaitUntilEqual(t, expected, func() string {
				health := s.Health(t.Context())
				return strings.ReplaceAll(fmt.Sprint(code(s.Readiness()), code(s.Liveness()), " ", health.Status, health.Problems), w.Queue, "q")
			})
		}
		await("503 200 down[the bus is not running]")
		w.Start(s)
		await("200 200 healthy[]")
		broker.Down()
		await("200 200 degraded[the broker does not take messages the listener on q is not consuming]")
		broker.Up()
		await("200 200 healthy[]")
		database.Down()
		await("503 200 down[the database does not answer]")
		database.Up()
		await("200 200 healthy[]")
		w.Publish(s, "old")
		w.DB.MustExec("UPDATE millbus_outbox SET created_at = created_at - 3600000000")
		await("200 200 degraded[the outbox's oldest message has waited 60m]")
		require.NoError(t, s.Stop())
		await("503 503 down[the bus is not running]")
	}, testenv.Postgres, testenv.MySQL)
}

func TestGaugesAndBoundedLabels(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		bus.RouteToQueue[testharness.FollowUpEvent](s, w.Broker.Name("missing"))
		w.Listen(s, bus.Listener{DeadLettersInTable: true}).Handle(func(_ context.Context, _ testharness.Tx, e testharness.Event) error {
			return map[string]error{"parked": errBoom, "discarded": context.Canceled}[e.Key]
		}, retry.Is(errBoom).Cooldown(time.Hour), retry.Any().Discard())
		w.Start(s)
		require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			return s.Publish(ctx, tx, testharness.FollowUpEvent{})
		}))
		w.Send("parked", "discarded")
		for _, name := range testharness.Keys(20) {
			w.SendRaw(contracts.Envelope{ID: name, Headers: contracts.Headers{contracts.HeaderType: name}})
		}
		for name, expected := range map[string]int{"outbox.pending": 1, "outbox.held": 1, "inbox.parked": 1, "dead_letters.depth": 20, "messages.discarded": 1} {
			testenv.WaitUntilEqual(t, expected, func() int { return w.Metric(name).Total }, name)
		}
		assert.Equal(t, 2, w.Metric("messages.dead_lettered").Series, "one for the handler's type, and one for all others")
	}, testenv.Engines...)
}

func TestErrorTextIsRedactedEverywhere(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		_, l := w.Consumer(bus.Listener{}, func(_ context.Context, _ testharness.Tx, e testharness.Event) error {
			switch err := fmt.Errorf("card 4111: %w", errBoom); e.Key {
			case "parks":
				return err
			case "panics":
				panic(err.Error())
			}
			return fmt.Errorf("outer: %w", fmt.Errorf("card 4111 declined"))
		}, func(s *testharness.Settings) {
			s.Retry = retry.Policy{retry.Is(errBoom).Cooldown(time.Hour), retry.Any().DeadLetter()}
			s.RedactError = strings.NewReplacer("card 4111", "card ****").Replace
		})
		w.Send("parks", "panics", "dies")
		testenv.WaitUntilEqual(t, 1, w.Counted("retried"))
		stored := fmt.Sprint(w.WaitForDeadLetters(l.DeadLetters(), 2), testenv.Must(l.Inbox.Parked(t.Context(), 1)), w.Logs)
		assert.NotContains(t, stored, "card 4111")
		assert.Contains(t, stored, "outer: card **** declined")
	}, testenv.SQLite)
}

func TestHealthCostsNoRequestForEachListener(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		const listenerCount = 50
		database, broker := testenv.NewProxy(t, w.DB.URL), testenv.NewProxy(t, w.Broker.URL)
		s := w.Service(func(s *testharness.Settings) {
			s.DatabaseURL, s.Transport = database.URL, testenv.Classic.Open(broker.URL)
		})
		for _, name := range testharness.Keys(listenerCount) {
			w.Listen(s, bus.Listener{Queue: w.Broker.Name(name), Concurrency: 1}).Handle(testharness.Record)
		}
		w.Start(s)
		w.Send("a")
		testenv.WaitUntilEqual(t, listenerCount, w.DB.Rows("ledger"))
		testenv.WaitUntilEqual(t, true, func() bool {
			before := broker.CountRequests()
			time.Sleep(300 * time.Millisecond) // the condition is that the last acks have been sent
			return broker.CountRequests() == before
		})
		countRequests := func() int { return database.CountRequests() + broker.CountRequests() }
		before := countRequests()
		assert.Equal(t, bus.Healthy, s.Health(t.Context()).Status)
		assert.Less(t, countRequests()-before, listenerCount)
	}, testenv.Postgres)
}

func TestHealthNamesMessagesLeftUnderARenamedQueue(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		old, _ := w.Consumer(bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}}, alwaysFail)
		w.Send("a")
		testenv.WaitUntilEqual(t, 1, w.Counted("retried"))
		require.NoError(t, old.Stop())
		renamed, _ := w.Consumer(bus.Listener{Queue: w.Broker.Name("renamed")}, testharness.Record)
		testenv.WaitUntilEqual(t, true, func() bool { return strings.Contains(getProblems(t, renamed)(), w.Queue) })
		assert.Equal(t, bus.Degraded, statusOf(t, renamed)())
	}, testenv.Engines...)
}
