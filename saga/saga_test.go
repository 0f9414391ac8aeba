package saga_test

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/saga"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type (
	openCart = testharness.OpenCart
	addItem  = testharness.AddItem
)

func startCart(w *testharness.Fixture, l bus.Listener, options ...saga.Option) *testharness.CartService {
	s := w.NewCartService(w.NewBus(), l, options...)
	w.Start(s)
	return s
}

func send(t *testing.T, s *testharness.CartService, messages ...any) {
	testharness.Commit(t.Context(), t, s.Bus, bus.Messages(messages))
}

func listErrorTypes(letters []deadletter.Letter) (errorTypes []string) {
	for _, letter := range letters {
		errorTypes = append(errorTypes, letter.ErrorType)
	}
	return errorTypes
}

func TestContentionUsesNoAttemptAndLosesNoUpdate(t *testing.T) {
	const messageCount, startCount = 1000, 50
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		type counter struct{ Starts, Messages int }
		var replicas []*bus.Bus[testharness.Tx]
		for range 3 {
			b := w.NewBus()
			bus.Route[openCart](b, w.Exchange)
			count := saga.New[counter](b.Listen(w.Listener(bus.Listener{Retry: retry.Policy{retry.Any().DeadLetter()}})), "count")
			count.StartOn(func(m openCart) string { return m.Cart }, func(_ context.Context, _ testharness.Tx, c *saga.Instance[counter], _ openCart) error {
				c.State.Starts++
				return nil
			})
			count.IgnoreLate[openCart]()
			count.On(func(testharness.Event) string { return "one" }, func(ctx context.Context, tx testharness.Tx, c *saga.Instance[counter], e testharness.Event) error {
				c.State.Messages++
				assert.Equal(t, 1, handler.DeliveryOf(ctx).Attempt)
				return testharness.Record(ctx, tx, e)
			})
			w.Start(b)
			replicas = append(replicas, b)
		}
		messages := slices.Repeat(bus.Messages{openCart{Cart: "one"}}, startCount)
		for _, key := range testharness.Keys(messageCount) {
			messages = append(messages, testharness.Event{Key: key})
		}
		testharness.Commit(t.Context(), t, replicas[0], messages)
		w.WaitForProcessedKeys(testharness.Keys(messageCount)...)
		testenv.WaitUntilEqual(t, startCount-1, w.Counted("ignored"))
		instances := testenv.Must(replicas[0].Admin().ListSagaInstances(t.Context(), admin.SagaFilter{ID: "one"}))
		require.Len(t, instances, 1)
		assert.JSONEq(t, `{"Starts": 1, "Messages": 1000}`, string(instances[0].State))
		assert.Zero(t, w.Counted("retried")()+w.Counted("dead_lettered")())
	}, testenv.PostgresPgx, testenv.MySQL, testenv.SQLite)
}

func TestWaitForAnInstanceUsesNoAttempt(t *testing.T) {
	for name, l := range map[string]bus.Listener{"timeout": {Timeout: 4 * time.Second}, "serializable": {Isolation: sql.LevelSerializable}} {
		l.Retry = retry.Policy{retry.Any().DeadLetter()}
		t.Run(name, func(t *testing.T) {
			testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
				s := startCart(w, l)
				send(t, s, openCart{Cart: "a"})
				testenv.WaitUntilEqual(t, []string{"open"}, s.ReadItems("a", ""))
				holder := w.DB.MustBegin()
				holder.MustExec("UPDATE millbus_sagas SET updated_at = updated_at + 1")
				send(t, s, addItem{Cart: "a", Item: "book"})
				if l.Timeout > 0 {
					testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_inbox WHERE reason LIKE '%waiting for an instance%'"))
				} else {
					testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
				}
				require.NoError(t, holder.Commit())
				testenv.WaitUntilEqual(t, []string{"open", "book"}, s.ReadItems("a", ""))
				assert.Zero(t, w.Counted("dead_lettered")())
			}, testenv.Networked...)
		})
	}
}

func TestStateCommitsWithTheHandlersEffects(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.NewCartService(w.NewBus(), bus.Listener{})
		s.BeforeAdd = func(ctx context.Context, tx testharness.Tx, m addItem) error {
			err := errors.Join(testharness.Record(ctx, tx, testharness.Event{Key: m.Item}), s.Publish(ctx, tx, testharness.Event{}, bus.WithDelay(time.Hour)))
			if handler.DeliveryOf(ctx).Attempt == 1 {
				return errors.New("first attempt")
			}
			return err
		}
		w.Start(s)
		send(t, s, openCart{Cart: "a"})
		for range 2 {
			testharness.Commit(t.Context(), t, s.Bus, addItem{Cart: "a", Item: "extend"}, bus.WithID("once"))
		}
		w.WaitForProcessedKeys("extend")
		testenv.WaitUntilEqual(t, 1, w.Counted("repeated"))
		assert.Equal(t, []string{"open", "extend"}, s.ReadItems("a", "")())
		assert.Equal(t, 2, w.DB.Rows("millbus_scheduled")(), "one timeout and one message")
		assert.Equal(t, 1, w.Metric("saga.started").Total)
		testenv.WaitUntilEqual(t, 1, func() int { return w.Metric("saga.running").Total })
	})
}

func TestHandlerThatRollsBackChangesNoInstance(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.NewCartService(w.NewBus(), bus.Listener{Retry: retry.Policy{retry.Any().DeadLetter()}})
		s.BeforeAdd = func(ctx context.Context, tx testharness.Tx, _ addItem) error { return tx.Exec(ctx, "ROLLBACK") }
		w.Start(s)
		send(t, s, openCart{Cart: "a", ExpiresIn: time.Hour}, addItem{Cart: "a", Item: "close"})
		w.WaitForDeadLetters(s.Listener.DeadLetters(), 1)
		assert.Equal(t, []string{"open"}, s.ReadItems("a", "")())
		assert.Equal(t, 1, w.DB.Rows("millbus_scheduled")())
	}, testenv.Engines...)
}

func TestEarlyMessagesRunInOrderAfterTheStart(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		s := w.NewCartService(w.NewBus(), bus.Listener{})
		s.BeforeAdd = func(ctx context.Context, _ testharness.Tx, m addItem) error {
			if m.Item == "k000003" && handler.DeliveryOf(ctx).Attempt == 1 {
				return errors.New("later messages must wait for this retry")
			}
			return nil
		}
		w.Start(s)
		items := testharness.Keys(40)
		var messages []any
		for _, item := range items {
			messages = append(messages, addItem{Cart: "a", Item: item, Key: "shared"})
		}
		send(t, s, messages[:20]...)
		testenv.WaitUntilEqual(t, 20, w.Counted("parked_for_saga"))
		instance := testenv.Must(s.Admin().ListSagaInstances(t.Context(), admin.SagaFilter{ID: "a"}))[0]
		assert.Equal(t, "not started", instance.Status.String())
		assert.Len(t, instance.Parked, 20)

		// The start has their ordering key, which they must have released.
		testharness.Commit(t.Context(), t, s.Bus, openCart{Cart: "a"}, bus.WithKey("shared"))
		send(t, s, messages[20:]...)
		testenv.WaitUntilEqual(t, append([]string{"open"}, items...), s.ReadItems("a", ""))
		testenv.WaitUntilEqual(t, 41, w.Counted("handled"))
		assert.Zero(t, w.DB.Rows("millbus_inbox WHERE expires_at IS NULL")())
	}, testenv.Engines...)
}

func TestEarlyMessagesThatRaceWithTheStartAreNotLeftWaiting(t *testing.T) {
	const cartCount = 100
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		// Under this setting each transaction reads before it takes the lock, and so has an older snapshot on MySQL.
		s := w.NewCartService(w.NewBus(testharness.SetMultiTenant), bus.Listener{})
		w.Start(s, w.NewCartService(w.NewBus(testharness.SetMultiTenant), bus.Listener{}))
		var messages bus.Messages
		for _, id := range testharness.Keys(cartCount) {
			messages = append(messages, addItem{Cart: id}, addItem{Cart: id}, openCart{Cart: id}, addItem{Cart: id})
		}
		testharness.Commit(bus.WithTenant(t.Context(), "acme"), t, s.Bus, messages)
		testenv.WaitUntilEqual(t, len(messages), w.Counted("handled"))
		assert.Equal(t, cartCount, w.DB.Number("SELECT COUNT(*) FROM millbus_sagas WHERE state = ?", []byte(`{"Items":["open","","",""]}`)))
		assert.Zero(t, w.Counted("retried")())
	}, testenv.Engines...)
}

func TestMessagesWithNoInstanceAreDeadLettered(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := startCart(w, bus.Listener{}, saga.StartTimeout(time.Second))
		send(t, s, addItem{Cart: "a", Item: "first"}, addItem{Cart: "a", Item: "first"}, addItem{Item: "no id"})
		letters := w.WaitForDeadLetters(s.Listener.DeadLetters(), 3)
		assert.ElementsMatch(t, []string{"millbus.MissingSagaID", "millbus.SagaNotStarted", "millbus.SagaNotStarted"}, listErrorTypes(letters))

		send(t, s, openCart{Cart: "a"})
		testenv.WaitUntilEqual(t, []string{"open"}, s.ReadItems("a", ""))
		testenv.Must(s.Listener.DeadLetters().Replay(t.Context(), deadletter.Selection{Error: "did not start"}))
		testenv.WaitUntilEqual(t, []string{"open", "first", "first"}, s.ReadItems("a", ""))
	}, testenv.Engines...)
}

func TestTimeoutThatNoLongerAppliesReachesNoHandler(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.NewCartService(w.NewBus(), bus.Listener{Concurrency: 1})
		w.Start(s)
		items := []string{"close", "keep", "extend"}
		for _, id := range append(items, "fires") {
			send(t, s, openCart{Cart: id, ExpiresIn: time.Hour})
		}
		testenv.WaitUntilEqual(t, 4, w.Counted("handled"))
		w.DB.MustExec("CREATE TABLE saved AS SELECT * FROM millbus_scheduled")
		for _, item := range items {
			send(t, s, addItem{Cart: item, Item: item})
		}
		testenv.WaitUntilEqual(t, 7, w.Counted("handled"))
		assert.Equal(t, 2, w.DB.Rows("millbus_scheduled")(), "the replacement, and the one that fires")

		// All four are now delivered, as if they had been due before those changes.
		const columns = "created_at, size, service, destination, message_id, headers, body"
		w.DB.MustExec("INSERT INTO millbus_scheduled (due_at, " + columns + ") SELECT 1, " + columns + " FROM saved")
		testenv.WaitUntilEqual(t, 3, w.Counted("stale"))
		testenv.WaitUntilEqual(t, []string{"open", "expired"}, s.ReadItems("fires", ""))
		for _, item := range items {
			assert.Equal(t, []string{"open", item}, s.ReadItems(item, "")())
		}
	}, testenv.Engines...)
}

func TestLateMessagesAreNeverDroppedSilently(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.NewCartService(w.NewBus(), bus.Listener{})
		s.Saga.OnCompleted(func(e testharness.Event) string { return e.Data }, func(ctx context.Context, tx testharness.Tx, cart *saga.Instance[testharness.Cart], e testharness.Event) error {
			cart.State.Items = append(cart.State.Items, e.Key)
			return testharness.Record(ctx, tx, e)
		})
		w.Start(s)
		send(t, s, openCart{Cart: "a"}, openCart{Cart: "a"})
		w.WaitForDeadLetters(s.Listener.DeadLetters(), 1)
		send(t, s, addItem{Cart: "a", Item: "close"})
		testenv.WaitUntilEqual(t, 1, func() int { return w.Metric("saga.completed").Total })
		send(t, s, openCart{Cart: "a"}, addItem{Cart: "a"}, testharness.Event{Key: "refund", Data: "a"})
		w.WaitForProcessedKeys("refund")
		letters := w.WaitForDeadLetters(s.Listener.DeadLetters(), 3)
		assert.Equal(t, []string{"millbus.SagaStarted", "millbus.SagaCompleted", "millbus.SagaCompleted"}, listErrorTypes(letters))
		assert.Equal(t, []string{"open", "close", "refund"}, s.ReadItems("a", "")())

		// After its retention the instance is pruned, and a running one is not.
		send(t, s, openCart{Cart: "b"})
		testenv.WaitUntilEqual(t, 2, w.DB.Rows("millbus_sagas"))
		w.DB.MustExec("UPDATE millbus_sagas SET expires_at = 1 WHERE expires_at > 0")
		startCart(w, bus.Listener{})
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_sagas"))
		assert.Equal(t, []string{"open"}, s.ReadItems("b", "")())
	}, testenv.Engines...)
}

func TestTenantsHaveTheirOwnInstances(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		unscoped := startCart(w, bus.Listener{})
		testharness.Commit(t.Context(), t, unscoped.Bus, openCart{Cart: "a"}, bus.WithHeader("tenant-id", "first"))
		testenv.WaitUntilEqual(t, 1, w.Counted("handled"))
		require.NoError(t, unscoped.Stop())

		s := w.NewCartService(w.NewBus(testharness.SetMultiTenant), bus.Listener{})
		w.Start(s)
		for _, tenant := range []string{"second", "third"} {
			testharness.Commit(bus.WithTenant(t.Context(), tenant), t, s.Bus, openCart{Cart: "a", ExpiresIn: time.Hour}, bus.WithID("open"))
		}
		for tenant, item := range map[string]string{"first": "book", "second": "close"} {
			testharness.Commit(bus.WithTenant(t.Context(), tenant), t, s.Bus, addItem{Cart: "a", Item: item}, bus.WithID("add"))
			testenv.WaitUntilEqual(t, []string{"open", item}, s.ReadItems("a", tenant))
		}
		testenv.WaitUntilEqual(t, []string{"open"}, s.ReadItems("a", "third"))
		assert.Equal(t, 1, testenv.Must(s.Admin().SendScheduled(t.Context(), deadletter.Selection{All: true})))
		testenv.WaitUntilEqual(t, []string{"open", "expired"}, s.ReadItems("a", "third"))
	}, testenv.Engines...)
}

func TestRenamedServiceKeepsItsInstancesAndTheirMessages(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		old := w.NewCartService(w.NewBus(func(s *testharness.Settings) { s.Service = "old" }), bus.Listener{})
		old.Schedule(bus.Schedule{Name: "yearly", Cron: "@yearly"}, func(time.Time) testharness.Event { return testharness.Event{} })
		w.Start(old)
		send(t, old, openCart{Cart: "a"}, addItem{Cart: "b", Item: "early"})
		testenv.WaitUntilEqual(t, 2, w.DB.Rows("millbus_sagas"))
		require.NoError(t, old.Stop())
		s := startCart(w, bus.Listener{})
		send(t, s, addItem{Cart: "a", Item: "meanwhile"})
		testenv.WaitUntilEqual(t, 2, w.Counted("parked_for_saga"))

		require.NoError(t, admin.Move{DB: w.Service().DB, From: admin.Owner{Service: "old"}, To: admin.Owner{Service: "test"}}.Run(t.Context()))
		send(t, s, openCart{Cart: "b"})
		testenv.WaitUntilEqual(t, []string{"open", "meanwhile"}, s.ReadItems("a", ""))
		testenv.WaitUntilEqual(t, []string{"open", "early"}, s.ReadItems("b", ""))
		assert.Len(t, testenv.Must(s.Admin().ListSchedules(t.Context())), 1)
	}, testenv.Engines...)
}
