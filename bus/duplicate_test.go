package bus_test

import (
	"context"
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

func withID(e contracts.Envelope, id string) contracts.Envelope {
	e.ID = id
	return e
}

func TestReusedIDIsNeverDroppedSilently(t *testing.T) {
	for _, mode := range []testharness.Mode{testharness.InTx, testharness.Batches, testharness.NoTx} {
		t.Run(string(mode), func(t *testing.T) {
			testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
				s := w.Service()
				bus.Alias[testharness.Event](s, "Old.Event")
				l := w.Listen(s, bus.Listener{Ordered: true, DeadLettersInTable: w.DB.Store != testenv.Postgres, Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}})
				handle := func(ctx context.Context, tx testharness.Tx, events []testharness.Event) error {
					if events[0].MessageKey() != "" {
						return errBoom
					}
					return testharness.RecordAll(ctx, tx, events)
				}
				switch mode {
				case testharness.InTx:
					l.Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
						return handle(ctx, tx, []testharness.Event{e})
					})
				case testharness.Batches:
					l.HandleBatch(handle)
				case testharness.NoTx:
					bus.HandleNoTx(l, func(ctx context.Context, e testharness.Event) error {
						return s.Finish(ctx, func(ctx context.Context, tx testharness.Tx) error { return handle(ctx, tx, []testharness.Event{e}) })
					})
				}
				l.HandleFollowUp(func(context.Context, testharness.Tx, testharness.FollowUpEvent) error { return nil })
				w.Start(s)
				const parkedID = "@key@parked"
				w.Send("processed")
				w.WaitForProcessedKeys("processed")
				w.Send(parkedID)
				testenv.WaitUntilEqual(t, 1, w.Counted("retried"))

				for _, id := range []string{"processed", parkedID} {
					otherType, formerName := testharness.Envelope(id), testharness.Envelope(id)
					otherType.Headers[contracts.HeaderType], formerName.Headers[contracts.HeaderType] = "Test.Echo", "Old.Event"
					w.SendRaw(testharness.Envelope(id), otherType, formerName, withID(testharness.Envelope("other body"), id))
				}
				for _, letter := range w.WaitForDeadLetters(l.DeadLetters(), 2) {
					assert.Equal(t, []string{"Test.Echo", "millbus.IDConflict"}, []string{letter.Type(), letter.ErrorType})
				}
				testenv.WaitUntilEqual(t, 6, w.Counted("repeated"))
				assert.Regexp(t, `different body.* message_id=processed`, w.Logs.String())
				assert.Equal(t, 2, w.Logs.Count("different body"))

				_, _ = l.DeadLetters().Replay(t.Context(), all) // each stays, or is dead-lettered again
				w.WaitForDeadLetters(l.DeadLetters(), 2)
				w.WaitForProcessedKeys("processed")
			}, testenv.Engines...)
		})
	}
}

func TestStoredMessageIsNeverIgnored(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		newRelease, _ := w.Consumer(bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}, IgnoreUnknown: true}, alwaysFail)
		unknown := testharness.Envelope("@a@unknown")
		unknown.Headers[contracts.HeaderType] = "Unknown"
		w.Send("@a@1", "@a@2")
		w.SendRaw(unknown)
		testenv.WaitUntilEqual(t, 1, w.Counted("retried"))
		testenv.WaitUntilEqual(t, 1, w.Counted("ignored"))
		testenv.WaitUntilEqual(t, 2, w.DB.Rows("millbus_inbox"))
		require.NoError(t, newRelease.Stop())

		w.DB.MustExec("DELETE FROM millbus_heartbeats") // as an hour later
		oldRelease := w.Service()
		l := w.Listen(oldRelease, bus.Listener{IgnoreUnknown: true})
		l.HandleFollowUp(func(context.Context, testharness.Tx, testharness.FollowUpEvent) error { return nil })
		w.Start(oldRelease)
		testenv.Must(l.Inbox.SkipCooldowns(t.Context()))
		assert.Equal(t, "millbus.NoHandler", w.WaitForDeadLetters(l.DeadLetters(), 2)[0].ErrorType)
	}, testenv.Engines...)
}
