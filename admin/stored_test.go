package admin_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/inbox"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

func listIDs(t *testing.T, list admin.List, search admin.Search) (ids []string) {
	for _, m := range testenv.Must(list.Collect(t.Context(), search)) {
		ids = append(ids, m.ID)
	}
	return ids
}

func TestScheduledMessagesAreSearchedAndPagedByDueTime(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		w.Start(s)
		start := time.Now().Add(time.Hour)
		require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) (err error) {
			for i := range 120 { // four share each due time
				id := fmt.Sprint(i)
				err = errors.Join(err, s.Publish(ctx, tx, testharness.Event{Data: "<" + id + ">"}, bus.WithID(id), bus.WithCorrelationID("c"+id), bus.WithDueTime(start.Add(-time.Duration(i/4)*time.Second))))
			}
			return err
		}))
		list := s.Admin().Scheduled()
		first := testenv.Must(list.Collect(t.Context(), admin.Search{Selection: deadletter.Selection{Limit: 2}}))
		assert.Equal(t, []string{"118", "119", "112"}, listIDs(t, list, admin.Search{Selection: deadletter.Selection{Limit: 3}, After: first[1].Cursor.String()}))
		assert.Equal(t, []string{"1"}, listIDs(t, list, admin.Search{Selection: deadletter.Selection{Body: "<1>"}}))
		assert.Equal(t, []string{"7"}, listIDs(t, list, admin.Search{Selection: deadletter.Selection{CorrelationID: "c7"}}))
		assert.Empty(t, listIDs(t, list, admin.Search{Selection: deadletter.Selection{Body: "<1>", RedactBody: func(string, []byte) []byte { return nil }}}))
		body, exists, err := list.ReadBody(t.Context(), first[1])
		require.NoError(t, err)
		assert.True(t, exists)
		assert.Contains(t, string(body), "117")
		assert.Equal(t, 120, testenv.Must(s.Admin().SendScheduled(t.Context(), deadletter.Selection{Body: "data"})))
	}, testenv.Engines...)
}

func TestParkedMessagesAreRetriedAndDeadLettered(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var isFixed atomic.Bool
		s := w.Service()
		l := w.Listen(s, bus.Listener{Ordered: true})
		l.Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if !isFixed.Load() {
				return errors.New("no stock")
			}
			return testharness.Record(ctx, tx, e)
		}, retry.Any().Cooldown(time.Hour))
		l.OnDeadLetter(func(ctx context.Context, tx testharness.Tx, _ testharness.Event, _ deadletter.Failure) error {
			return testharness.Record(ctx, tx, testharness.Event{Key: "hook"})
		})
		w.Start(s)
		w.Send("1@a", "2@a", "1@b", "1@c")
		listener := s.Admin().Listeners[0]
		testenv.WaitUntilEqual(t, inbox.Counts{Parked: 3, Waiting: 1}, func() inbox.Counts { return testenv.Must(l.Inbox.Count(t.Context())) })
		assert.Equal(t, []string{"2@a"}, listIDs(t, listener.Waiting(), admin.Search{Selection: deadletter.Selection{Body: "2@a"}}))
		first := testenv.Must(listener.Parked().Collect(t.Context(), admin.Search{Selection: deadletter.Selection{Error: "STOCK", Limit: 1}}))[0]
		assert.ElementsMatch(t, []string{"1@a", "1@b", "1@c"}, append(listIDs(t, listener.Parked(), admin.Search{After: first.Cursor.String()}), first.ID))

		isFixed.Store(true)
		assert.Equal(t, 1, testenv.Must(listener.RetryParked(t.Context(), deadletter.Selection{IDs: []string{"1@b"}})))
		assert.Equal(t, 1, testenv.Must(listener.DeadLetterParked(t.Context(), deadletter.Selection{IDs: []string{"1@a"}})))
		w.WaitForProcessedKeys("1@b", "hook", "2@a")
		letter := w.WaitForDeadLetters(l.DeadLetters(), 1)[0]
		assert.Equal(t, []any{"1@a", "millbus.Operator", true}, []any{letter.ID, letter.ErrorType, letter.HookCommitted})
		assert.Contains(t, letter.Error, "no stock")
		assert.Equal(t, []string{"1@c"}, listIDs(t, listener.Parked(), admin.Search{}))
	}, testenv.Engines...)
}
