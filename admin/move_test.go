package admin_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var errRetryLater = errors.New("retry later")

func withName(name string) func(*testharness.Settings) {
	return func(s *testharness.Settings) { s.Service = name }
}
func withoutRelay(s *testharness.Settings) { s.Relay.Disabled = true }

// recorder is a handler. Until it is fixed, it parks an event whose key starts with "parked", and dead-letters one
// whose key starts with "dead".
type recorder struct {
	mu      sync.Mutex
	isFixed bool
	keys    []string
}

func (r *recorder) handle(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case !r.isFixed && strings.HasPrefix(e.Key, "parked"):
		return errRetryLater
	case !r.isFixed && strings.HasPrefix(e.Key, "dead"):
		return errors.New("failed")
	}
	r.keys = append(r.keys, e.Key)
	return testharness.Record(ctx, tx, e)
}

func (r *recorder) fix() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.isFixed = true
}

func (r *recorder) listKeys(orderingKey string) []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.keys), func(key string) bool { return testharness.Event{Key: key}.MessageKey() != orderingKey })
}

func (r *recorder) start(w *testharness.Fixture, listener bus.Listener, changes ...func(*testharness.Settings)) (*testharness.Service, *testharness.Listener) {
	listener.Ordered, listener.Retry = true, retry.Policy{retry.Is(errRetryLater).Cooldown(time.Hour), retry.Any().DeadLetter()}
	return w.Consumer(listener, r.handle, changes...)
}

func publishLater(t *testing.T, s *testharness.Service, message any) {
	require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
		return s.Publish(ctx, tx, message, bus.WithID("timer"), bus.WithDelay(time.Hour))
	}))
}

func waitForProblems(t *testing.T, s *testharness.Service, expectedCount int) (problems []string) {
	t.Helper()
	testenv.WaitUntilEqual(t, expectedCount, func() int {
		problems = s.Admin().ListOrphanProblems(t.Context())
		return len(problems)
	})
	return problems
}

func listOrphans(t *testing.T, s *testharness.Service) (summaries []string) {
	for _, status := range admin.ReadStatuses(t.Context(), s.Admin()) {
		for _, orphan := range status.Orphans {
			summaries = append(summaries, orphan.Owner.String()+": "+orphan.Summary())
		}
	}
	return summaries
}

func TestMovingARenamedListenerKeepsOrderAndDeduplication(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var r recorder
		old, oldListener := r.start(w, bus.Listener{DeadLettersInTable: true})
		w.Send("handled", "handled@b@1", "dead", "parked", "parked@a@1", "waiting@a@2", "waiting@a@3", "parked@c@1", "waiting@c@2")
		w.WaitForProcessedKeys("handled", "handled@b@1")
		w.WaitForDeadLetters(oldListener.DeadLetters(), 1)
		testenv.WaitUntilEqual(t, 8, w.DB.Rows("millbus_inbox"))
		require.NoError(t, old.Stop())

		// The new listener also stores a later message of the key a, and copies of the old one's messages.
		w.Exchange = w.Broker.Name("new-events")
		newQueue := w.Broker.Name("new")
		s, l := r.start(w, bus.Listener{Queue: newQueue, DeadLettersInTable: true})
		w.Send("parked@a@4", "waiting@a@3", "waiting@a@5", "parked", "parked@b@0", "handled@b@1")
		testenv.WaitUntilEqual(t, 14, w.DB.Rows("millbus_inbox"))
		assert.Contains(t, waitForProblems(t, s, 1)[0], w.Queue+`" of service "test" has no running replica, and has 3 parked messages, 3 waiting messages, 1 dead letter;`)
		assert.Contains(t, listOrphans(t, s)[0], "1 dead letter, 2 deduplication records")

		from, to := admin.Owner{Service: "test", Listener: w.Queue}, admin.Owner{Service: "test", Listener: newQueue}
		require.ErrorContains(t, admin.Move{DB: s.DB, From: to, To: from}.Run(t.Context()), "has a running replica")
		require.NoError(t, admin.Move{DB: s.DB, From: from, To: to}.Run(t.Context()))
		waitForProblems(t, s, 0)
		assert.Zero(t, w.DB.Number("SELECT COUNT(*) FROM millbus_inbox WHERE listener = ?", w.Queue))
		assert.Equal(t, 4, testenv.Must(l.Inbox.Count(t.Context())).Parked, "one for each of three keys, and one with no key")

		w.Send("handled", "waiting@c@3")
		testenv.WaitUntilEqual(t, 4, w.Counted("repeated"), "the three copies, and one more")
		testenv.WaitUntilEqual(t, 12, w.DB.Rows("millbus_inbox"))
		r.fix()
		testenv.Must(l.Inbox.SkipCooldowns(t.Context()))
		testenv.Must(l.DeadLetters().Replay(t.Context(), deadletter.Selection{All: true}))
		keyA, keyC := []string{"parked@a@1", "waiting@a@2", "waiting@a@3", "parked@a@4", "waiting@a@5"}, []string{"parked@c@1", "waiting@c@2", "waiting@c@3"}
		w.WaitForProcessedKeys(slices.Concat(keyA, keyC, []string{"handled", "handled@b@1", "dead", "parked", "parked@b@0"})...)
		assert.Equal(t, keyA, r.listKeys("a"))
		assert.Equal(t, keyC, r.listKeys("c"))
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_inbox WHERE expires_at IS NULL"))
	}, testenv.Postgres, testenv.PostgresPgx, testenv.PgBouncer, testenv.MySQL, testenv.MySQLPlain, testenv.SQLite)
}

func TestMovingARenamedService(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		var r recorder
		old, _ := r.start(w, bus.Listener{}, withName("old"), withoutRelay)
		w.Send(append(testharness.Keys(600), "parked")...)
		testenv.WaitUntilEqual(t, 601, w.DB.Rows("millbus_inbox"))
		w.Publish(old, append(testharness.Keys(750)[600:], "pending@a@1", "pending@a@2")...)
		publishLater(t, old, testharness.Event{Key: "scheduled@a@4"})
		require.NoError(t, old.Stop())

		s, l := r.start(w, bus.Listener{}, withName("new"), withoutRelay)
		w.Publish(s, "pending@a@3")
		problems := waitForProblems(t, s, 2)
		assert.Contains(t, problems[0], `service "old" has no running replica, and has 152 pending messages, 1 scheduled message;`)
		assert.Contains(t, problems[1], "1 parked message;")

		require.NoError(t, admin.Move{DB: s.DB, From: admin.Owner{Service: "old"}, To: admin.Owner{Service: "new"}}.Run(t.Context()))
		waitForProblems(t, s, 0)
		assert.Equal(t, 1, w.DB.Number("SELECT COUNT(DISTINCT line) FROM (SELECT line FROM millbus_outbox UNION SELECT line FROM millbus_scheduled) AS keyed"))
		assert.Len(t, testenv.Must(admin.Discover(t.Context(), admin.Servers{DB: (*store.DB)(s.DB), Log: w.Logs.Logger()})), 1)

		w.Send(testharness.Keys(600)...)
		testenv.WaitUntilEqual(t, 600, w.Counted("repeated"))
		r.fix()
		testenv.Must(l.Inbox.SkipCooldowns(t.Context()))
		testenv.Must(s.Admin().SendScheduled(t.Context(), deadletter.Selection{IDs: []string{"timer"}}))
		w.Start(w.Service(withName("new")))
		keyA := []string{"pending@a@1", "pending@a@2", "pending@a@3", "scheduled@a@4"}
		w.WaitForProcessedKeys(slices.Concat(testharness.Keys(750), keyA, []string{"parked"})...)
		assert.Equal(t, keyA, r.listKeys("a"))
	}, testenv.Engines...)
}

func TestMovingAListenerReaddressesTimersAndSendsLettersToItsQueue(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var r recorder
		old, oldListener := r.start(w, bus.Listener{DeadLettersInTable: true})
		w.Send("dead")
		w.WaitForDeadLetters(oldListener.DeadLetters(), 1)
		publisher := w.Service()
		bus.RouteToQueue[testharness.FollowUpEvent](publisher, w.Queue, bus.DeclareQueues(w.Queue))
		publishLater(t, publisher, testharness.FollowUpEvent{})
		require.NoError(t, old.Stop())

		newQueue := w.Broker.Name("new")
		s, l := r.start(w, bus.Listener{Queue: newQueue})
		assert.Contains(t, listOrphans(t, s)[0], "1 dead letter, 1 outgoing message for its queue")
		move := admin.Move{DB: s.DB, From: admin.Owner{Service: "test", Listener: w.Queue}, To: admin.Owner{Service: "test", Listener: newQueue}}
		require.NoError(t, move.Run(t.Context()))
		assert.Equal(t, "queue/"+newQueue+"?declare="+newQueue, testenv.Must(s.Outbox().Scheduled(t.Context(), 0, 1))[0].Destination)
		w.WaitForDeadLetters(l.DeadLetters(), 1)
		r.fix()
		testenv.Must(l.DeadLetters().Replay(t.Context(), deadletter.Selection{All: true}))
		w.WaitForProcessedKeys("dead")
	}, testenv.Engines...)
}

func TestOnlyAFormerNameIsAHealthProblem(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var r recorder
		startAndPark := func(service, queue string) *testharness.Service {
			w.Exchange = w.Broker.Name(queue + "-events")
			s, l := r.start(w, bus.Listener{Queue: w.Broker.Name(queue)}, withName(service))
			w.Send("parked")
			testenv.WaitUntilEqual(t, 1, func() int { return testenv.Must(l.Inbox.Count(t.Context())).Parked })
			publishLater(t, s, testharness.Event{})
			return s
		}
		require.NoError(t, startAndPark("stopped", "unrelated").Stop())
		startAndPark("test", "other-process")
		require.NoError(t, startAndPark("test", "earlier-release").Stop())
		w.DB.MustExec(w.DB.Rebind("DELETE FROM millbus_heartbeats WHERE listener = ?"), w.Broker.Name("earlier-release"))
		require.NoError(t, startAndPark("earlier-release", "unrelated-earlier").Stop())
		w.DB.MustExec("DELETE FROM millbus_heartbeats WHERE service = 'earlier-release'")

		// The service "giver" handed its queue to this one, ran without it, and stopped.
		giver, _ := r.start(w, bus.Listener{}, withName("giver"))
		require.NoError(t, giver.Stop())
		giver = w.Service(withName("giver"))
		w.Start(giver)
		publishLater(t, giver, testharness.Event{})
		require.NoError(t, giver.Stop())

		s, _ := r.start(w, bus.Listener{})
		assert.Empty(t, s.Admin().ListOrphanProblems(t.Context()))
		statuses := admin.ReadStatuses(t.Context(), s.Admin())
		assert.Empty(t, statuses[0].Problems)
		assert.Len(t, listOrphans(t, s), 3, "giver, and stopped with its listener")

		// Without a heartbeat, only an overdue row shows that nothing runs.
		w.DB.MustExec("UPDATE millbus_inbox SET due_at = 1 WHERE listener LIKE '%earlier%'")
		assert.Contains(t, waitForProblems(t, s, 1)[0], "earlier-release")

		publishLater(t, w.Service(withName("never-started")), testharness.Event{})
		w.DB.MustExec("UPDATE millbus_scheduled SET due_at = 1 WHERE service = 'never-started'")
		testenv.WaitUntilEqual(t, true, func() bool { return slices.Contains(listOrphans(t, s), `service "never-started": 1 scheduled message`) })
	}, testenv.Engines...)
}

func TestHeartbeatsArePrunedAnHourAfterTheirReplicaStopped(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		for range 3 {
			s, _ := w.Consumer(bus.Listener{}, testharness.Record)
			require.NoError(t, s.Stop())
		}
		assert.Equal(t, 6, w.DB.Rows("millbus_heartbeats")())
		w.DB.MustExec("UPDATE millbus_heartbeats SET expires_at = expires_at - 3600000000")
		w.Consumer(bus.Listener{}, testharness.Record)
		assert.Equal(t, 2, w.DB.Rows("millbus_heartbeats")())
	}, testenv.Engines...)
}

func TestTheHeartbeatIsRestoredAfterAFailoverLosesIt(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Consumer(bus.Listener{}, testharness.Record)
		w.DB.MustExec("DELETE FROM millbus_heartbeats")
		testenv.WaitUntilEqual(t, 2, w.DB.Rows("millbus_heartbeats"))
	}, testenv.Postgres)
}
