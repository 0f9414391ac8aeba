package faults

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store"
)

var noRetries = retry.Policy{retry.Any().DeadLetter()}

func through(proxy *testenv.Proxy) func(*testharness.Settings) {
	return func(s *testharness.Settings) { s.DatabaseURL = proxy.URL }
}

func TestDatabaseStoppedForLongerThanTheRetrySchedule(t *testing.T) {
	testenv.Each(t, []testenv.Store{testenv.Postgres, testenv.MySQL}, func(t *testing.T, kind testenv.Store) {
		start := servers.Postgres
		if kind == testenv.MySQL {
			start = servers.MySQL
		}
		server := testenv.StartDedicatedServer(t, start)
		w := testharness.NewFixture(t, testenv.DatabaseOn(t, kind, server.URL), testenv.NewBroker(t, testenv.Classic))
		node := w.NewProcessConfig()
		node.Mode = testharness.InTx
		p := w.Run(node)
		w.Send(prefixed("slow", 5)...)
		p.Output.WaitForText(t, "node waits")

		server.Stop()
		w.OpenBarrier(node)
		w.Send(testharness.Keys(100)...)
		p.Output.WaitForText(t, "outage started")
		before := p.CPUTime()
		const outage = 8 * time.Second // the default cooldowns total 6.2 s
		time.Sleep(outage)
		assert.Less(t, p.CPUTime()-before, outage/8)
		require.NoError(t, server.Start())

		awaitEffects(t, w, 105)
		p.Output.WaitForText(t, "outage ended")
		assert.Zero(t, testharness.Depth(w.InQueue(w.Queue+".dead-letter"))())
		assert.Less(t, p.Output.Count("\n")-p.Output.Count("node "), 10, "log lines")
	})
}

func TestConnectionCutBetweenCommitAndItsAnswer(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		proxy := testenv.NewProxy(t, w.DB.URL)
		var runs atomic.Int32
		_, l := w.Consumer(bus.Listener{Retry: noRetries}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			proxy.CutAfter(e.Key, "commit")
			runs.Add(1)
			return testharness.Record(ctx, tx, e)
		}, through(proxy), noRelay)
		w.Send("payment")
		testenv.WaitUntilEqual(t, 1, w.Counted("repeated"))
		assert.False(t, proxy.Armed())
		assert.EqualValues(t, 1, runs.Load())
		w.WaitForProcessedKeys("payment")
		assert.Zero(t, w.DB.Rows("millbus_outbox")()+testharness.Depth(l.DeadLetters())())
	}, testenv.Postgres, testenv.PostgresPgx, testenv.PgBouncer, testenv.MySQL)
}

func TestHookWhoseCommitIsNotAnsweredRunsOnce(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		proxy := testenv.NewProxy(t, w.DB.URL)
		s := w.Service(through(proxy), noRelay)
		l := w.Listen(s, bus.Listener{Retry: noRetries, DeadLettersInTable: true})
		l.Handle(func(context.Context, testharness.Tx, testharness.Event) error { return errors.New("boom") })
		l.OnDeadLetter(func(ctx context.Context, tx testharness.Tx, e testharness.Event, _ deadletter.Failure) error {
			proxy.CutAfter(e.Key, "commit")
			return testharness.Record(ctx, tx, e)
		})
		w.Start(s)
		w.Send("refund")
		testenv.WaitUntilEqual(t, 1, w.Counted("repeated"))
		w.WaitForDeadLetters(l.DeadLetters(), 1)
		w.WaitForProcessedKeys("refund")
	}, testenv.Postgres, testenv.MySQL)
}

// On MySQL a single internal statement runs in a transaction too.
func TestLostCommitOfAParkedMessageLosesNothing(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		proxy := testenv.NewProxy(t, w.DB.URL)
		w.Consumer(bus.Listener{}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if handler.DeliveryOf(ctx).Attempt > 1 {
				return testharness.Record(ctx, tx, e)
			}
			proxy.CutBefore("park it", "\x03commit")
			return errors.New("park it")
		}, through(proxy), noRelay)
		w.Send("a")
		w.WaitForProcessedKeys("a")
		assert.False(t, proxy.Armed())
	}, testenv.MySQL)
}

func TestDatabaseBlackHole(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		proxy := testenv.NewProxy(t, w.DB.URL)
		swallow := sync.OnceFunc(proxy.BlackHole)
		s, _ := w.Consumer(bus.Listener{Retry: noRetries, Timeout: 3 * time.Second}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			defer swallow() // so the commit gets no answer
			return testharness.Record(ctx, tx, e)
		}, through(proxy), func(s *testharness.Settings) { s.PoolSize = 3 })
		t.Cleanup(proxy.Cut) // before the pool is closed, which waits for its connections
		w.Send("a")
		testenv.WaitUntilEqualWithin(t, 20*time.Second, 1, func() int { return w.Logs.Count("outage started") })
		testenv.WaitUntilEqual(t, 1, func() int { return w.Logs.Count("server=database") })
		time.Sleep(8 * time.Second) // the outage exceeds the handler's timeout and the check that follows
		proxy.Up()
		w.WaitForProcessedKeys("a")
		testenv.WaitUntilEqual(t, nil, func() error { return s.DB.Ping(t.Context()) })
		w.Publish(s, "b")
		w.WaitForProcessedKeys("a", "b")
	}, testenv.Networked...)
}

func TestCooldownsIgnoreTimeZones(t *testing.T) {
	for _, zones := range [][2]int{{+7, -8}, {-8, +7}} {
		t.Run(fmt.Sprint(zones), func(t *testing.T) {
			testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
				node := w.NewProcessConfig()
				node.Mode, node.Zone = testharness.InTx, fmt.Sprintf("Etc/GMT%+d", -zones[1])
				separator := map[bool]string{true: "&", false: "?"}[strings.Contains(node.DatabaseURL, "?")]
				switch w.DB.Store {
				case testenv.Postgres:
					node.DatabaseURL += separator + "timezone=" + url.QueryEscape(fmt.Sprintf("Etc/GMT%+d", -zones[0]))
				case testenv.MySQL:
					node.DatabaseURL += separator + "time_zone=" + url.QueryEscape(fmt.Sprintf("'%+03d:00'", zones[0]))
				default:
				}
				w.Run(node)
				sent := time.Now()
				w.Send("poison")
				letter := w.WaitForDeadLetters(w.InQueue(w.Queue+".dead-letter"), 1)[0]
				assert.Equal(t, 2, letter.Attempts)
				assert.WithinRange(t, letter.FailedAt, sent.Add(testharness.PoisonCooldown), sent.Add(testenv.DefaultTimeout))
			}, testenv.Engines...)
		})
	}
}

func TestMySQLBusinessWritesNeverWaitForMillbus(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		w.DB.MustExec("CREATE TABLE hot (id INT PRIMARY KEY, n INT NOT NULL)")
		w.DB.MustExec("INSERT INTO hot VALUES (0, 0), (1, 0)")
		stalled := testenv.NewProxy(t, w.Broker.URL)
		relay := w.Service(func(s *testharness.Settings) { s.Service, s.Transport = "sender", testenv.Classic.Open(stalled.URL) })
		w.Start(relay)
		stalled.BlackHole()
		t.Cleanup(stalled.Down)
		business := w.Service(noRelay, func(s *testharness.Settings) {
			s.Service, s.DatabaseURL = "sender", s.DatabaseURL+"?innodb_lock_wait_timeout=1"
		})
		w.Start(business)

		_, l := w.Consumer(bus.Listener{Concurrency: 32}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if first := int(e.Key[len(e.Key)-2]) % 2; strings.HasSuffix(e.Key, "0") { // one in ten, in opposite orders
				_ = tx.Exec(ctx, "UPDATE hot SET n = n + 1 WHERE id = ?", first)
				if tx.Exec(ctx, "UPDATE hot SET n = n + 1 WHERE id = ?", 1-first) != nil {
					return nil // swallows the deadlock, which has rolled the deduplication record back
				}
			}
			return testharness.Record(ctx, tx, e)
		}, func(s *testharness.Settings) {
			s.PoolSize, s.DedupeRetention = 40, time.Second
			s.Retry = retry.Policy{retry.Is(store.ErrTxEnded).Backoff(20, 10*time.Millisecond, time.Second)}
		})
		keys := testharness.Keys(1000)
		for some := range slices.Chunk(keys, 10) {
			w.Send(some...)
			w.Publish(business, "business write")
		}
		w.WaitForProcessedKeys(keys...)
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_inbox"))
		assert.Zero(t, testharness.Depth(l.DeadLetters())())
		assert.Equal(t, 100, w.DB.Rows("millbus_outbox")())
	}, testenv.MySQL)
}

func TestMessageOverMySQLsPacketLimit(t *testing.T) {
	t.Parallel()
	server := testenv.StartDedicatedServer(t, servers.MySQL, "--max-allowed-packet=1M")
	w := testharness.NewFixture(t, testenv.DatabaseOn(t, testenv.MySQL, server.URL), testenv.NewBroker(t, testenv.Classic))
	s, l := w.Consumer(bus.Listener{}, func(context.Context, testharness.Tx, testharness.Event) error { return errors.New("boom") })
	padding := strings.Repeat(" ", 2<<20)
	require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
		assert.ErrorIs(t, s.Publish(ctx, tx, testharness.Event{Data: padding}), sqldb.ErrUnstorable)
		return nil
	}))
	large := testharness.Envelope("large")
	large.Body = append(large.Body, padding...)
	w.SendRaw(large)
	assert.Len(t, w.WaitForDeadLetters(l.DeadLetters(), 1)[0].Body, len(large.Body))
	assert.Zero(t, w.Logs.Count("outage"))
}

func TestSQLiteSharedWithAnotherProcess(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.DB.MustExec("CREATE TABLE counter (n INTEGER)")
		w.DB.MustExec("INSERT INTO counter VALUES (0)")
		node := w.NewProcessConfig()
		node.Service, node.Exchange, node.Queue, node.Mode, node.SendRate = "other", "other", "other", testharness.InTx, 200
		other := w.Run(node)
		increment := func(ctx context.Context, tx testharness.Tx) error {
			n, err := tx.Number(ctx, "SELECT n FROM counter")
			if err != nil {
				return err
			}
			return tx.Exec(ctx, "UPDATE counter SET n = ?", n+1)
		}
		s, _ := w.Consumer(bus.Listener{Retry: noRetries}, func(ctx context.Context, tx testharness.Tx, _ testharness.Event) error {
			assert.Equal(t, 1, handler.DeliveryOf(ctx).Attempt)
			return increment(ctx, tx)
		})
		for _, key := range testharness.Keys(150) {
			w.Publish(s, key)
			require.NoError(t, s.InTx(t.Context(), increment))
		}
		testenv.WaitUntilEqual(t, 300, func() int { return w.DB.Number("SELECT n FROM counter") })
		other.Signal(syscall.SIGTERM)
		testenv.Receive(t, other.Exited)
		assert.Positive(t, w.DB.Rows("effects")())
	}, testenv.SQLite)
}

func TestSQLiteBusyUsesNoAttempt(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		impatient := sqlx.MustOpen("sqlite", strings.TrimPrefix(w.DB.URL, "sqlite:"))
		defer impatient.Close()
		var runs atomic.Int32
		w.Consumer(bus.Listener{Retry: noRetries}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if runs.Add(1) <= 2 {
				_, err := impatient.ExecContext(ctx, "DELETE FROM ledger")
				return fmt.Errorf("on another connection: %w", err)
			}
			assert.Equal(t, 1, handler.DeliveryOf(ctx).Attempt)
			return testharness.Record(ctx, tx, e)
		})
		w.Send("a")
		w.WaitForProcessedKeys("a")
	}, testenv.SQLite)
}
