package bus_test

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

// readHistory returns a function for WaitUntilEqual that gives each message as its indent, type and events.
func readHistory(t *testing.T, correlationID string, services ...*admin.Service) func() []string {
	return func() (lines []string) {
		for _, m := range testenv.Must(admin.ReadConversation(t.Context(), correlationID, "", services...)).Messages {
			line := strings.Repeat(" ", m.Depth) + m.Type
			for _, e := range m.Events {
				line += fmt.Sprintf(", %s %s", e.Service, e.Kind)
				if e.Saga != nil {
					line += " (" + e.Saga.Step + ")"
				}
			}
			if m.IsCancelled {
				line += ", cancelled"
			}
			lines = append(lines, line)
		}
		return lines
	}
}

func TestHistoryShowsEachAttemptAndNothingRolledBack(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service(testharness.SetHistory, func(s *testharness.Settings) { s.RedactError = strings.ToUpper })
		other := w.Service(testharness.SetHistory, func(s *testharness.Settings) {
			s.Service, s.Retry = "other", retry.Policy{retry.Any().DeadLetter()}
		})
		followUps := w.Broker.Name("follow-ups")
		bus.RouteToQueue[testharness.FollowUpEvent](s, followUps)
		w.Listen(s, bus.Listener{}).Handle(func(ctx context.Context, tx testharness.Tx, _ testharness.Event) error {
			err := s.Publish(ctx, tx, testharness.FollowUpEvent{})
			switch handler.DeliveryOf(ctx).Attempt {
			case 1:
				return errBoom
			case 2:
				return tx.Exec(ctx, "ROLLBACK")
			}
			return err
		}, retry.Any().Cooldown(time.Millisecond, time.Millisecond))
		w.Listen(other, bus.Listener{Queue: followUps, Bind: []string{w.Broker.Name("unused")}}).HandleFollowUp(func(context.Context, testharness.Tx, testharness.FollowUpEvent) error { return errBoom })
		w.Start(other, s)
		publish := func(result error) error {
			return s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				return cmp.Or(s.Publish(ctx, tx, testharness.Event{Key: "a"}, bus.WithCorrelationID("order 7")), result)
			})
		}
		require.Error(t, publish(errBoom))
		require.NoError(t, publish(nil))
		testenv.WaitUntilEqual(t, []string{
			"Test.Event, test published, test retried, test retried, test handled",
			" Test.Echo, test published, other dead_lettered",
		}, readHistory(t, "order 7", s.Admin(), other.Admin()))

		messages := testenv.Must(admin.ReadConversation(t.Context(), "order 7", "", s.Admin())).Messages
		failure, success := messages[0].Events[1], messages[0].Events[3]
		assert.Equal(t, []any{1, strings.ToUpper(errBoom.Error()), w.Queue, 3}, []any{failure.Attempt, failure.Error, failure.Listener, success.Attempt})
		assert.Positive(t, success.GetDuration())
		assert.JSONEq(t, `{"key": "a"}`, string(messages[0].Envelope.Body))
		assert.Equal(t, messages[0].ID, messages[1].Envelope.Headers["causation-id"])
	})
}

func TestHistoryOfASaga(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.NewCartService(w.NewBus(testharness.SetHistory), bus.Listener{})
		w.Start(s)
		send := func(msg any, outcome string, count int) {
			testharness.Commit(t.Context(), t, s.Bus, msg, bus.WithCorrelationID("cart"))
			testenv.WaitUntilEqual(t, count, w.Counted(outcome))
		}
		send(testharness.AddItem{Cart: "a", Item: "close"}, "parked_for_saga", 1)
		send(testharness.OpenCart{Cart: "a", ExpiresIn: time.Hour}, "handled", 2)
		assert.Equal(t, []string{
			"Test.AddItem, test published, test parked_for_saga, test handled (completed)",
			"Test.OpenCart, test published, test handled (started)",
			" Test.CartExpired, test published, cancelled",
		}, readHistory(t, "cart", s.Admin())())
	}, testenv.Engines...)
}

func TestHistoryOfABacklogIsCompleteAndPruned(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service(func(s *testharness.Settings) { s.History = time.Hour })
		w.Listen(s, bus.Listener{}).HandleBatch(testharness.RecordAll)
		w.Start(s)
		keys := testharness.Keys(1200)
		w.Publish(s, keys...)
		w.WaitForProcessedKeys(keys...)
		assert.Equal(t, 2*len(keys), w.DB.Rows("millbus_history WHERE LENGTH(body) = 0")())
		w.DB.MustExec("UPDATE millbus_history SET expires_at = 1")
		w.Start(w.Service(testharness.SetHistory))
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_history"))
	}, testenv.Engines...)
}

func TestHistoryIsOffByDefault(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	s, headers := w.Service(), make(chan contracts.Headers, 1)
	bus.Route[testharness.FollowUpEvent](s, w.Exchange)
	l := w.Listen(s, bus.Listener{})
	l.Handle(func(ctx context.Context, tx testharness.Tx, _ testharness.Event) error {
		return s.Publish(ctx, tx, testharness.FollowUpEvent{})
	})
	l.HandleFollowUp(func(ctx context.Context, _ testharness.Tx, _ testharness.FollowUpEvent) error {
		headers <- handler.DeliveryOf(ctx).Headers()
		return nil
	})
	w.Start(s)
	w.Publish(s, "a")
	assert.NotContains(t, testenv.Receive(t, headers), "causation-id")
	assert.Zero(t, w.DB.Rows("millbus_history")())
	_, err := bus.NewWithoutDB(w.Broker.Transport, bus.Config{Service: "a", History: time.Hour})
	assert.ErrorContains(t, err, "Config.History needs")
}
