package bus_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

func TestCooldownSurvivesARestartAndHoldsNothing(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		const cooldown = 2 * time.Second
		var calls runs
		listener := bus.Listener{Concurrency: 1, Prefetch: 1, Retry: retry.Policy{retry.Is(errBoom).Cooldown(cooldown), retry.Any().Cooldown(time.Hour)}}
		handle := func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			switch {
			case e.Key == "for an hour":
				return errors.New("later")
			case e.Key == "slow" && calls.add(ctx) == 1:
				return errBoom
			}
			return testharness.Record(ctx, tx, e)
		}
		s, l := w.Consumer(listener, handle, func(s *testharness.Settings) { s.PoolSize = 1 })
		w.Send("for an hour", "behind it")
		w.WaitForProcessedKeys("behind it")
		parked := testenv.Must(l.Inbox.Parked(t.Context(), 10))
		require.Len(t, parked, 1)
		assert.Equal(t, []any{"for an hour", testharness.EventType, 1, "later"}, []any{parked[0].ID, parked[0].Type, parked[0].Attempts, parked[0].Reason})
		assert.InDelta(t, time.Hour, parked[0].DueIn, float64(testenv.DefaultTimeout))

		w.Send("slow")
		testenv.WaitUntilEqual(t, 2, w.Counted("retried"))
		require.NoError(t, s.Stop())
		assert.Zero(t, testharness.Depth(w.InQueue(w.Queue))(), "parked messages are acked")

		w.Consumer(listener, handle)
		w.WaitForProcessedKeys("behind it", "slow")
		assert.Equal(t, []int{1, 2}, calls.seen())
		assert.GreaterOrEqual(t, calls.gap(2), cooldown)
	})
}

func TestReplicasShareOneAttemptCounter(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		cooldowns := []time.Duration{time.Second, 2 * time.Second, 4 * time.Second}
		var calls runs
		var l *testharness.Listener
		for range 4 {
			_, l = w.Consumer(bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(cooldowns...)}}, func(ctx context.Context, _ testharness.Tx, _ testharness.Event) error {
				calls.add(ctx)
				return errBoom
			})
		}
		w.Send("a")
		assert.Equal(t, 4, w.WaitForDeadLetters(l.DeadLetters(), 1)[0].Attempts)
		require.Equal(t, []int{1, 2, 3, 4}, calls.seen())
		for i, cooldown := range cooldowns {
			assert.GreaterOrEqual(t, calls.gap(i+2), cooldown)
		}
		assert.Zero(t, w.DB.Rows("millbus_inbox")())
	}, testenv.Engines...)
}

type throttled struct{ wait time.Duration }

func (*throttled) Error() string { return "throttled" }

func TestTheNearestMatchingRuleDecides(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		errHandler, errListener, errBus := errors.New("handler"), errors.New("listener"), errors.New("bus")
		failures := map[string]error{
			"handler":   errors.Join(errBus, errListener, errHandler),
			"listener":  fmt.Errorf("wrapped: %w", errors.Join(errBus, errListener)),
			"bus":       fmt.Errorf("wrapped: %w", errBus),
			"by type":   fmt.Errorf("wrapped: %w", &fs.PathError{Op: "open", Err: fs.ErrInvalid}),
			"throttled": &throttled{time.Millisecond},
		}
		s := w.Service(func(s *testharness.Settings) { s.Retry = retry.Policy{retry.Is(errBus).Cooldown(0, 0, 0, 0)} })
		l := w.Listen(s, bus.Listener{Retry: retry.Policy{
			retry.Is(errListener).Backoff(2, time.Millisecond, time.Second),
			retry.As[*fs.PathError]().DeadLetter(),
			retry.After(1, func(e *throttled) time.Duration { return e.wait }),
		}})
		l.Handle(func(_ context.Context, _ testharness.Tx, e testharness.Event) error { return failures[e.Key] }, retry.Is(errHandler).Discard())
		w.Start(s)
		for key := range failures {
			w.Send(key)
		}

		attempts := map[string]int{}
		for _, letter := range w.WaitForDeadLetters(l.DeadLetters(), len(failures)-1) {
			attempts[letter.ID] = letter.Attempts
			if letter.ID == "by type" {
				assert.Equal(t, "*fs.PathError", letter.ErrorType)
				assert.Contains(t, letter.Stack, "*fmt.wrapError: wrapped: open")
			}
		}
		assert.Equal(t, map[string]int{"listener": 3, "bus": 5, "by type": 1, "throttled": 2}, attempts)
		testenv.WaitUntilEqual(t, 1, w.Counted("discarded"))
		w.Send("handler")
		testenv.WaitUntilEqual(t, 1, w.Counted("repeated"), "a discarded message is finished")
	}, testenv.Engines...)
}

func TestFailuresThatUseAnAttempt(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		misdeeds := map[string]testharness.Work{
			"panics":              func(context.Context, testharness.Tx) error { panic("boom") },
			"returns a typed nil": func(context.Context, testharness.Tx) error { return (*fs.PathError)(nil) },
			"rolls back":          func(_ context.Context, tx testharness.Tx) error { return tx.Rollback() },
			"rolls back by text":  func(ctx context.Context, tx testharness.Tx) error { return tx.Exec(ctx, "ROLLBACK") },
			"times out": func(ctx context.Context, _ testharness.Tx) error {
				<-ctx.Done()
				return nil
			},
		}
		if w.DB.Store.IsPostgres() {
			misdeeds["leaves it aborted"] = func(ctx context.Context, tx testharness.Tx) error {
				assert.Error(t, tx.Exec(ctx, "SELECT 1/0"))
				return nil
			}
			misdeeds["times out in a query"] = func(ctx context.Context, tx testharness.Tx) error { return tx.Exec(ctx, "SELECT pg_sleep(4)") }
		}
		if !w.DB.Store.IsMySQL() { // which has no deferred constraints
			w.DB.MustExec("CREATE TABLE parent (id INTEGER PRIMARY KEY)")
			w.DB.MustExec("CREATE TABLE child (parent INTEGER REFERENCES parent DEFERRABLE INITIALLY DEFERRED)")
			misdeeds["fails the commit"] = func(ctx context.Context, tx testharness.Tx) error {
				return tx.Exec(ctx, "INSERT INTO child VALUES (1)")
			}
		}
		_, l := w.Consumer(bus.Listener{Timeout: 2 * time.Second, Retry: retry.Policy{retry.Any().Cooldown(0)}},
			func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
				if err := testharness.Record(ctx, tx, e); err != nil {
					return err
				}
				return misdeeds[e.Key](ctx, tx)
			})
		for key := range misdeeds {
			w.Send(key)
		}
		for _, letter := range w.WaitForDeadLetters(l.DeadLetters(), len(misdeeds)) {
			assert.Equal(t, 2, letter.Attempts, "%s: %s", letter.ID, letter.Error)
			if strings.HasPrefix(letter.ID, "times out") {
				assert.Equal(t, "millbus.Timeout", letter.ErrorType, letter.ID)
			}
			if letter.ID == "panics" {
				assert.Equal(t, "panic: boom", letter.Error)
				assert.Contains(t, letter.Stack, "retry_test.go")
			}
		}
		assert.Empty(t, w.ListProcessedKeys())
	})
}

func TestLostConnectionUsesNoAttempt(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		proxy := testenv.NewProxy(t, w.DB.URL)
		var calls runs
		w.Consumer(bus.Listener{Retry: retry.Policy{retry.Any().DeadLetter()}}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			switch calls.add(ctx) {
			case 1:
				proxy.Cut()
				return errBoom // says nothing of the connection
			case 2:
				proxy.Cut()
				return nil
			case 3:
				proxy.Cut()
				_ = tx.Rollback()
				return errBoom
			}
			return testharness.Record(ctx, tx, e)
		}, func(s *testharness.Settings) { s.DatabaseURL = proxy.URL })
		w.Send("a")
		w.WaitForProcessedKeys("a")
		assert.Equal(t, []int{1, 1, 1, 1}, calls.seen())
	}, testenv.Postgres, testenv.PostgresSQL, testenv.PostgresPgx, testenv.PgBouncer, testenv.MySQL)
}

func TestAttemptThatAlwaysLosesItsConnectionEndsAsADeadLetter(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		idleLimit, self := "SET LOCAL idle_in_transaction_session_timeout = 50", "SELECT pg_backend_pid()"
		sessions := "pg_stat_activity WHERE pid = %d"
		if w.DB.Store == testenv.MySQL {
			idleLimit, self = "SET SESSION wait_timeout = 1", "SELECT CONNECTION_ID()"
			sessions = "information_schema.processlist WHERE id = %d"
		}
		var calls runs
		_, l := w.Consumer(bus.Listener{}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			calls.add(ctx)
			id := testenv.Must(tx.Number(ctx, self))
			assert.NoError(t, tx.Exec(ctx, idleLimit))
			testenv.WaitUntilEqual(t, 0, w.DB.Rows(fmt.Sprintf(sessions, id)))
			return testharness.Record(ctx, tx, e)
		})
		w.Send("a")
		letter := w.WaitForDeadLetters(l.DeadLetters(), 1)[0]
		assert.Equal(t, "millbus.Unfinished", letter.ErrorType)
		assert.Equal(t, []int{1, 1, 1, 1, 1, 1}, calls.seen(), "one run, then five recorded starts")
	}, testenv.Networked...)
}

func TestMessageThatStorageCannotHoldGoesStraightToTheBroker(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		_, l := w.Consumer(bus.Listener{}, alwaysFail)
		for _, table := range []string{"millbus_inbox", "millbus_outbox"} {
			if w.DB.Store == testenv.SQLite {
				w.DB.MustExec(fmt.Sprintf("CREATE TRIGGER %s_small BEFORE INSERT ON %[1]s WHEN length(NEW.body) > 1000 BEGIN SELECT RAISE(ABORT, 'too big'); END", table))
			} else {
				w.DB.MustExec("ALTER TABLE " + table + " ADD CHECK (length(body) < 1000)")
			}
		}
		e := testharness.Envelope("a")
		e.Body = []byte(`{"data":"` + strings.Repeat("x", 2000) + `"}`)
		w.SendRaw(e)
		letter := w.WaitForDeadLetters(l.DeadLetters(), 1)[0]
		assert.Equal(t, e.Body, letter.Body)
		assert.Equal(t, 1, letter.Attempts)
		assert.Contains(t, letter.Error, "boom")
		assert.Contains(t, letter.Error, "cannot hold")
	}, testenv.Postgres, testenv.SQLite)
}

func TestListenerWithoutADatabaseWaitsInMemory(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		var calls runs
		handled := make(chan string, 10)
		start := func() (*bus.Direct, *bus.Consumer) {
			d := testenv.Must(bus.NewWithoutDB(w.Broker, w.Config()))
			t.Cleanup(func() { assert.NoError(t, d.Stop()) })
			l := d.Listen(w.Listener(bus.Listener{Concurrency: 1, Retry: retry.Policy{
				retry.Is(errBoom).Cooldown(100*time.Millisecond, 200*time.Millisecond),
				retry.After(5, func(e *throttled) time.Duration { return e.wait }),
			}}))
			bus.HandleNoTx(l, func(ctx context.Context, e testharness.Event) error {
				switch e.Key {
				case "fails":
					calls.add(ctx)
					return errBoom
				case "waits too long":
					return &throttled{11 * time.Minute}
				case "waits":
					handled <- fmt.Sprint(e.Key, handler.DeliveryOf(ctx).Attempt)
					return &throttled{9 * time.Minute}
				}
				handled <- e.Key
				return nil
			})
			w.Start(d)
			return d, l
		}
		d, l := start()
		w.Send("waits")
		assert.Equal(t, "waits1", testenv.Receive(t, handled))
		w.Send("behind it", "waits too long", "fails")
		assert.Equal(t, "behind it", testenv.Receive(t, handled))

		letters := w.WaitForDeadLetters(l.DeadLetters(), 2)
		slices.SortFunc(letters, func(a, b deadletter.Letter) int { return strings.Compare(a.ID, b.ID) })
		assert.Equal(t, 3, letters[0].Attempts)
		assert.Contains(t, letters[1].Error, "may total 10m")
		assert.Equal(t, []int{1, 2, 3}, calls.seen())
		assert.GreaterOrEqual(t, calls.gap(3), 200*time.Millisecond)

		require.NoError(t, d.Stop())
		testenv.WaitUntilEqual(t, 1, testharness.Depth(w.InQueue(w.Queue)), "the waiting message was never acked")
		start()
		assert.Equal(t, "waits1", testenv.Receive(t, handled))
	})
}
