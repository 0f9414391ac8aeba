package dbqueue_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/brokerurl"
)

func TestMain(m *testing.M) { testharness.Main(m) }

func disableRelay(s *testharness.Settings) { s.Relay.Disabled = true }

func TestPublishAndHandlerChangeTheQueueInTheirOwnTransactions(t *testing.T) {
	testharness.EachOwnQueues(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		s := w.Service(disableRelay)
		l := w.Listen(s, bus.Listener{})
		l.Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			assert.Zero(t, testenv.Must(tx.Number(ctx, "SELECT COUNT(*) FROM millbus_messages WHERE message_id = ?", []byte(handler.DeliveryOf(ctx).ID))))
			return testharness.Record(ctx, tx, e)
		})
		for _, key := range []string{"rolled back", "committed"} {
			tx := testenv.Must(s.Begin(t.Context()))
			require.NoError(t, s.Publish(t.Context(), tx, testharness.Event{Key: key}))
			require.NoError(t, map[string]func() error{"rolled back": tx.Rollback, "committed": tx.Commit}[key]())
		}
		w.Publish(s, "first of two", "second of two")
		assert.Equal(t, []int{3, 0}, []int{w.DB.Rows("millbus_messages")(), w.DB.Rows("millbus_outbox")()})
		w.Start(s)
		w.WaitForProcessedKeys("committed", "first of two", "second of two")
		assert.Zero(t, w.DB.Rows("millbus_messages")())
	})
}

func TestIDConflictIsNotDeletedWithItsTransaction(t *testing.T) {
	testharness.EachOwnQueues(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		l := w.Listen(s, bus.Listener{})
		l.HandleBatch(testharness.RecordAll)
		l.HandleFollowUp(func(context.Context, testharness.Tx, testharness.FollowUpEvent) error { return nil })
		w.Start(s)
		w.Send("a", "a", "b")
		w.WaitForProcessedKeys("a", "b")
		conflicting := testharness.Envelope("a")
		conflicting.Headers[contracts.HeaderType] = testharness.FollowUpEvent{}.MessageType()
		w.SendRaw(conflicting)
		assert.Equal(t, "millbus.IDConflict", w.WaitForDeadLetters(l.DeadLetters(), 1)[0].ErrorType)
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_messages"))
	}, testenv.Engines...)
}

func TestNewBindingMissesNothingOnceItsStartHasReturned(t *testing.T) {
	testharness.EachOwnQueues(t, func(_ *testing.T, w *testharness.Fixture) {
		sender, _ := w.Consumer(bus.Listener{}, testharness.Record, disableRelay)
		w.Publish(sender, "before")
		w.Consumer(bus.Listener{Queue: w.Broker.Name("later")}, testharness.Record, disableRelay)
		w.Publish(sender, "after")
		w.WaitForProcessedKeys("before", "after", "after")
	}, testenv.Engines...)
}

func TestMessageNeverOvertakesOneOfItsKeyInTheOutbox(t *testing.T) {
	testharness.EachOwnQueues(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		sender := w.Service(disableRelay)
		w.Start(sender)
		w.Publish(sender, "1@key@") // no queue takes it yet
		handled := make(chan string, 10)
		w.Consumer(bus.Listener{}, func(_ context.Context, _ testharness.Tx, e testharness.Event) error {
			handled <- e.Key
			return nil
		}, disableRelay)
		w.Publish(sender, "2@key@")
		w.Publish(sender, "3@key@", "unkeyed")
		assert.Equal(t, "unkeyed", testenv.Receive(t, handled))
		assert.Equal(t, 3, testenv.Must(sender.RelayOnce(t.Context())))
		for _, expected := range []string{"1@key@", "2@key@", "3@key@"} {
			assert.Equal(t, expected, testenv.Receive(t, handled))
		}
	}, testenv.Engines...)
}

func TestEveryReplicaConsumesAnOrderedQueue(t *testing.T) {
	testharness.EachOwnQueues(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		var mu sync.Mutex
		last, isRunning, callCounts := map[string]string{}, map[string]bool{}, map[int]int{}
		mode := testharness.InTx
		if w.DB.Store == testenv.SQLite { // on which transactions never overlap
			mode = testharness.NoTx
		}
		var sender *testharness.Service
		for replica := range 3 {
			sender = w.Service()
			sender.HandleIn(w.Listen(sender, bus.Listener{Concurrency: 2}), mode, func(_ context.Context, e testharness.Event) error {
				mu.Lock()
				assert.False(t, isRunning[e.MessageKey()])
				assert.Greater(t, e.Key, last[e.MessageKey()])
				last[e.MessageKey()], isRunning[e.MessageKey()] = e.Key, true
				callCounts[replica]++
				mu.Unlock()
				time.Sleep(5 * time.Millisecond) // so that calls would overlap
				mu.Lock()
				defer mu.Unlock()
				isRunning[e.MessageKey()] = false
				return nil
			})
			w.Start(sender)
		}
		keys := testharness.Keys(400)
		for i := range keys {
			keys[i] += fmt.Sprintf("@%d@", i%40)
		}
		w.Publish(sender, keys...)
		w.WaitForProcessedKeys(keys...)
		mu.Lock()
		defer mu.Unlock()
		assert.Len(t, callCounts, 3)
	}, testenv.Engines...)
}

func subscribe(t *testing.T, w *testharness.Fixture, queue transport.Queue) <-chan *message.Message {
	subscriber := w.Broker.Client(t).Subscriber(queue)
	t.Cleanup(func() { assert.NoError(t, subscriber.Close()) })
	return testenv.Must(subscriber.Subscribe(t.Context(), queue.Name))
}

// insertUncommitted gives a message its seq now, and returns the function that commits it.
func insertUncommitted(t *testing.T, w *testharness.Fixture, key string) (commit func() error) {
	tx := w.DB.MustBegin()
	t.Cleanup(func() { _ = tx.Rollback() })
	tx.MustExec(tx.Rebind("INSERT INTO millbus_messages (queue, key_hash, size, message_id, headers, body) VALUES (?, ?, 1, ?, '', '')"), w.Queue, rows.HashKey(key), []byte("late"))
	return tx.Commit
}

func TestLateCommitWaitsForTheConsumerThatHasItsKey(t *testing.T) {
	testharness.EachOwnQueues(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		commit := insertUncommitted(t, w, "key")
		w.Send("first@key@")
		first := testenv.Receive(t, subscribe(t, w, transport.Queue{Name: w.Queue, Prefetch: 1, Ordered: true}))
		require.NoError(t, commit())
		w.Send("other@other@")
		second := subscribe(t, w, transport.Queue{Name: w.Queue, Prefetch: 10, Ordered: true})
		assert.Equal(t, "other@other@", testenv.Receive(t, second).UUID)
		first.Ack()
	}, testenv.Postgres, testenv.MySQL)
}

func TestLateCommitIsNeverBelowTheScanFloor(t *testing.T) {
	testharness.EachOwnQueues(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		db := w.Service().DB
		tracker := rows.NewFloorTracker(db, "{messages}", sqldb.Statement{Query: "SELECT seq, 0 FROM {messages} WHERE seq > ? ORDER BY seq LIMIT 1"})
		getFloor := func() int64 {
			tracker.RecordScan(t.Context(), time.Second)
			return tracker.Get().Seq
		}
		pass := func(messageCount int) {
			w.Send(testharness.Keys(messageCount)...)
			w.DB.MustExec("DELETE FROM millbus_messages")
		}
		unrelated := w.DB.MustBegin()
		defer unrelated.Rollback()
		unrelated.MustExec("INSERT INTO ledger VALUES ('open')")
		pass(10)
		testenv.WaitUntilEqual(t, int64(10), getFloor)

		commit := insertUncommitted(t, w, "key")
		pass(10)
		for range 3 {
			time.Sleep(110 * time.Millisecond) // the least time between two raises
			assert.EqualValues(t, 10, getFloor())
		}
		require.NoError(t, commit())
		time.Sleep(110 * time.Millisecond)
		assert.EqualValues(t, 10, getFloor())
		pass(1)
		testenv.WaitUntilEqual(t, int64(22), getFloor)
	}, testenv.Postgres, testenv.PostgresPgx, testenv.PgBouncer)
}

func TestNotificationWakesAnotherProcessOnlyAfterTheCommit(t *testing.T) {
	t.Parallel()
	w := testharness.OnOwnQueues(t, testenv.Postgres)
	w.Declare()
	s := w.Service()
	payloads, isReady := make(chan string, 10), make(chan bool, 1)
	var listening sync.WaitGroup
	listening.Go(func() {
		_ = s.DB.Listen(t.Context(), func() { isReady <- true }, func(payload string) { payloads <- payload })
	})
	t.Cleanup(listening.Wait)
	testenv.Receive(t, isReady)
	w.Publish(s, "a")
	assert.True(t, strings.HasSuffix(testenv.Receive(t, payloads), " true "+w.Queue))

	pooled := testharness.OnOwnQueues(t, testenv.PgBouncer).Service()
	require.ErrorIs(t, pooled.DB.Listen(t.Context(), nil, nil), errors.ErrUnsupported)
}

func TestSlowListenerDelaysNoOther(t *testing.T) {
	testharness.EachOwnQueues(t, func(_ *testing.T, w *testharness.Fixture) {
		s := w.Service(func(s *testharness.Settings) { s.DrainTimeout = time.Minute })
		released := make(chan struct{})
		defer close(released)
		w.Listen(s, bus.Listener{Queue: w.Broker.Name("slow")}).Handle(func(context.Context, testharness.Tx, testharness.Event) error {
			<-released
			return nil
		})
		w.Listen(s, bus.Listener{}).Handle(testharness.Record)
		w.Start(s)
		keys := testharness.Keys(500)
		w.Publish(s, keys...)
		w.WaitForProcessedKeys(keys...)
	}, testenv.Networked...)
}

func TestHandlerThatExceedsItsLeaseRunsOnce(t *testing.T) {
	testharness.EachOwnQueues(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		var callCount atomic.Int32
		for range 2 {
			w.Consumer(bus.Listener{}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
				if callCount.Add(1) == 1 {
					time.Sleep(8 * time.Second) // past the lease of 5 s
					assert.EqualValues(t, 1, callCount.Load())
				}
				return testharness.Record(ctx, tx, e)
			})
		}
		w.Send("1@key@", "2@key@")
		w.WaitForProcessedKeys("1@key@", "2@key@")
		assert.EqualValues(t, 2, callCount.Load())
	}, testenv.Engines...)
}

func TestQueuesSurviveADumpAndRestore(t *testing.T) {
	t.Parallel()
	server := testenv.StartDedicatedServer(t, servers.Postgres)
	newFixture := func() *testharness.Fixture {
		db := testenv.DatabaseOn(t, testenv.Postgres, server.URL)
		w := testharness.NewFixture(t, db, testenv.BrokerAt(t, testenv.OwnDatabase, db.URL))
		w.Exchange, w.Queue, w.Ordered = "events", "queue", true
		return w
	}
	original, restored := newFixture(), newFixture()
	s, _ := original.Consumer(bus.Listener{}, testharness.Record)
	original.Publish(s, "handled@key@")
	original.WaitForProcessedKeys("handled@key@")
	require.NoError(t, s.Stop())
	original.Publish(s, "1@key@", "2@key@")

	const dump = "dump" // in the server's directory
	testenv.Must(server.Run("pg_dump", "--format=custom", "--file", dump, original.DB.URL))
	testenv.Must(server.Run("pg_restore", "--clean", "--if-exists", "--dbname", restored.DB.URL, dump))
	s, _ = restored.Consumer(bus.Listener{}, testharness.Record)
	restored.Publish(s, "3@key@")
	restored.WaitForProcessedKeys("handled@key@", "1@key@", "2@key@", "3@key@")
}

// This follows the steps in the manual.
func TestMoveToABrokerKeepsEveryKeyInOrder(t *testing.T) {
	t.Parallel()
	w := testharness.OnOwnQueues(t, testenv.Postgres)
	w.Ordered = true
	broker := testenv.NewBroker(t, testenv.Classic)
	w.Exchange, w.Queue = broker.Name("events"), broker.Name("queue")
	onBroker := func(s *testharness.Settings) { s.HasOwnQueues, s.Transport = false, broker }
	handled := make(chan string, 300)
	handle := func(_ context.Context, _ testharness.Tx, e testharness.Event) error {
		handled <- e.Key
		return nil
	}
	keys := testharness.Keys(300)
	for i := range keys {
		keys[i] += "@key@"
	}
	old, _ := w.Consumer(bus.Listener{}, handle, disableRelay)
	w.Publish(old, keys[:100]...)
	moving, _ := w.Consumer(bus.Listener{}, handle, onBroker, disableRelay)
	w.Publish(moving, keys[100:150]...)
	w.Publish(old, keys[150:200]...)
	testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_messages"))
	require.NoError(t, errors.Join(old.Stop(), moving.Stop()))
	moved, _ := w.Consumer(bus.Listener{}, handle, onBroker)
	w.Publish(moved, keys[200:]...)
	for _, expected := range keys {
		require.Equal(t, expected, testenv.Receive(t, handled))
	}
}

func TestSharedDatabaseMayBeDownAtStartButNotRefuseTheLogin(t *testing.T) {
	t.Parallel()
	start := func(url string) error {
		d := testenv.Must(bus.NewWithoutDB(brokerurl.New(url), bus.Config{Service: "test", Logger: slog.New(slog.DiscardHandler)}))
		defer d.Stop()
		return d.Start(t.Context())
	}
	for _, variable := range []string{servers.PostgresVariable, servers.MySQLVariable} {
		address := testenv.Must(url.Parse(testenv.RequireEnv(t, variable)))
		address.User = url.UserPassword("nobody", "secret")
		err := start(address.String())
		require.ErrorIs(t, err, transport.ErrRefused)
		assert.NotContains(t, err.Error(), "secret")
		address.Host = testenv.NoServer()
		require.NoError(t, start(address.String()))
	}
}
