package bus_test

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/inbox"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func newFollowUp(key string) contracts.Envelope {
	e := testharness.Envelope(key)
	e.Headers[contracts.HeaderType] = testharness.FollowUpEvent{}.MessageType()
	return e
}

func TestTypeOfANewerReplicaWaitsForIt(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]bus.Listener{
		"unordered": {}, "ordered": {Ordered: true}, "ignoring": {IgnoreUnknown: true}, "ordered and ignoring": {Ordered: true, IgnoreUnknown: true},
	} {
		t.Run(name, func(t *testing.T) {
			testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
				w.Ordered = config.Ordered
				var order orderChecker
				record := func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
					order.check(t, w, e)
					assert.Equal(t, 1, handler.DeliveryOf(ctx).Attempt)
					return testharness.Record(ctx, tx, e)
				}
				startNewer := func() *testharness.Service {
					s := w.Service()
					l := w.Listen(s, config)
					l.Handle(record)
					l.HandleFollowUp(func(ctx context.Context, tx testharness.Tx, e testharness.FollowUpEvent) error {
						return record(ctx, tx, testharness.Event{Key: e.Key})
					})
					w.Start(s)
					return s
				}
				_, older := w.Consumer(config, record)
				require.NoError(t, startNewer().Stop()) // so that the older replica gets every message
				keys := newKeyedEvents(60, 9)
				envelopes := make([]contracts.Envelope, len(keys))
				for i, key := range keys {
					envelopes[i] = []func(string) contracts.Envelope{newFollowUp, testharness.Envelope}[i%2](key)
				}
				w.SendRaw(envelopes...)
				testenv.WaitUntilEqual(t, len(keys), w.DB.Rows("millbus_inbox"))
				testenv.WaitUntilEqual(t, true, func() bool {
					return !slices.ContainsFunc(testenv.Must(older.Inbox.Parked(t.Context(), len(keys))), func(m inbox.ParkedMessage) bool { return !m.AwaitsHandler })
				})
				startNewer()
				w.WaitForProcessedKeys(keys...)
				assert.Zero(t, w.Counted("dead_lettered")()+w.Counted("ignored")())

				unknown := testharness.Envelope("unknown")
				unknown.Headers[contracts.HeaderType] = "Test.Unknown"
				w.SendRaw(unknown)
				testenv.WaitUntilEqual(t, 1, w.Counted(map[bool]string{true: "ignored", false: "dead_lettered"}[config.IgnoreUnknown]))
			}, testenv.Engines...)
		})
	}
}

func TestTypeThatNoReplicaHasHandledForAnHourIsDeadLettered(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		newer := w.Service()
		w.Listen(newer, bus.Listener{}).HandleFollowUp(func(context.Context, testharness.Tx, testharness.FollowUpEvent) error { return nil })
		w.Start(newer)
		require.NoError(t, newer.Stop())
		s, l := w.Consumer(bus.Listener{}, testharness.Record)
		w.SendRaw(newFollowUp("a@key@"), testharness.Envelope("b@key@"))
		w.Logs.WaitForText(t, "parked for a replica")
		testenv.WaitUntilEqual(t, 2, w.DB.Rows("millbus_inbox WHERE expires_at IS NULL"))
		expected := []string{"the listener on " + w.Queue + ` has parked messages of type "Test.Echo", which no running replica handles`}
		testenv.WaitUntilEqual(t, expected, func() []string { return s.Health(t.Context()).Problems })
		testenv.WaitUntilEqual(t, expected, func() []string { return s.Admin().Status(t.Context()).Problems })

		w.DB.MustExec("UPDATE millbus_heartbeats SET expires_at = expires_at - 3600000000")
		assert.Equal(t, "millbus.NoHandler", w.WaitForDeadLetters(l.DeadLetters(), 1)[0].ErrorType)
		w.WaitForProcessedKeys("b@key@")
	}, testenv.Engines...)
}
