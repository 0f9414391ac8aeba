package bus_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

func TestHookCommitsWithTheLetterAndCannotLoseIt(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, echoes := w.Service(), w.Broker.Name("echoes")
		bus.RouteToQueue[testharness.FollowUpEvent](s, echoes, bus.DeclareQueues(echoes))
		l := w.Listen(s, bus.Listener{DeadLettersInTable: w.DB.Store.IsMySQL()})
		l.Handle(alwaysFail, retry.Any().Cooldown(0))
		l.OnDeadLetter(func(ctx context.Context, tx testharness.Tx, e testharness.Event, failure deadletter.Failure) error {
			assert.Equal(t, []any{e.Key, "boom", 2}, []any{handler.DeliveryOf(ctx).ID, failure.Error, failure.Attempts})
			err := errors.Join(testharness.Record(ctx, tx, e), s.Publish(ctx, tx, testharness.FollowUpEvent{Key: e.Key}))
			switch e.Key {
			case "fails":
				return errors.New("the hook broke")
			case "panics":
				panic("the hook broke")
			case "rolls back":
				return tx.Rollback()
			}
			return err
		})
		w.Start(s)
		garbled := testharness.Envelope("garbled")
		garbled.Body = []byte("{")
		w.SendRaw(garbled)
		w.Send("works", "fails", "panics", "rolls back")

		for _, letter := range w.WaitForDeadLetters(l.DeadLetters(), 5) {
			assert.Equal(t, letter.ID != "works", letter.HookError != "", "%s: %s", letter.ID, letter.HookError)
			assert.NotContains(t, letter.Error, "hook")
		}
		w.WaitForProcessedKeys("works")
		assert.JSONEq(t, `{"key": "works"}`, string(w.WaitForDeadLetters(w.InQueue(echoes), 1)[0].Body))

		unhandled := w.Service()
		w.Listen(unhandled, bus.Listener{}).OnDeadLetter(func(context.Context, testharness.Tx, testharness.Event, deadletter.Failure) error { return nil })
		require.ErrorContains(t, unhandled.Start(t.Context()), "has a dead-letter hook, and no handler")
	})
}
