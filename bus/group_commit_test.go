package bus_test

import (
	"cmp"
	"context"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"go.opentelemetry.io/otel/baggage"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/internal/transaction"
	"github.com/millbus/millbus/retry"
)

// startGroups starts a listener with one worker on a backlog. handle also gets a value that is the same within one transaction.
func startGroups(w *testharness.Fixture, l bus.Listener, backlog []contracts.Envelope, handle func(ctx context.Context, tx testharness.Tx, txID any, key string) error) *testharness.Listener {
	w.Declare()
	w.SendRaw(backlog...)
	s := w.Service()
	l.GroupCommit, l.Concurrency = true, cmp.Or(l.Concurrency, 1)
	listener := w.Listen(s, l)
	record := func(ctx context.Context, tx testharness.Tx, key string) error {
		if err := testharness.Record(ctx, tx, testharness.Event{Key: key}); err != nil {
			return err
		}
		return handle(ctx, tx, transaction.FromContext(ctx, s.DB), key)
	}
	listener.Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) error { return record(ctx, tx, e.Key) })
	listener.HandleFollowUp(func(ctx context.Context, tx testharness.Tx, e testharness.FollowUpEvent) error {
		return record(ctx, tx, e.Key)
	})
	w.Start(s)
	return listener
}

func newBacklog(keys []string) (backlog []contracts.Envelope) {
	for _, key := range keys {
		backlog = append(backlog, testharness.Envelope(key))
	}
	return backlog
}

func TestGroupSharesATransactionAndNothingElse(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		keys := testharness.Keys(240)
		backlog := newBacklog(keys)
		for i, e := range backlog {
			e.Headers[contracts.HeaderType] = []string{testharness.EventType, "Test.Echo"}[i%2]
			e.Headers[contracts.HeaderCorrelationID], e.Headers[contracts.HeaderGroupID] = e.ID, fmt.Sprint(i%7)
			e.Headers[contracts.HeaderTenantID], e.Headers["baggage"] = fmt.Sprint(i/3%2), fmt.Sprint("region=", i/10%2)
		}
		groups := map[any][]handler.Delivery{}
		startGroups(w, bus.Listener{}, append(backlog, backlog[230:]...), func(ctx context.Context, _ testharness.Tx, txID any, key string) error {
			d := handler.DeliveryOf(ctx)
			assert.Equal(t, []any{key, d.Header("baggage"), 1}, []any{d.CorrelationID, baggage.FromContext(ctx).String(), d.Attempt})
			for _, other := range groups[txID] {
				assert.Equal(t, []any{other.Tenant, other.Header("baggage"), false}, []any{d.Tenant, d.Header("baggage"), d.Key == other.Key})
			}
			groups[txID] = append(groups[txID], d)
			return nil
		})
		testenv.WaitUntilEqual(t, 10, w.Counted("repeated"))
		testenv.WaitUntilEqual(t, len(keys), w.Counted("handled"))
		w.WaitForProcessedKeys(keys...)
		assert.True(t, slices.ContainsFunc(slices.Collect(maps.Values(groups)), func(group []handler.Delivery) bool {
			return len(group) > 1 && group[0].Type != group[1].Type
		}))
	}, testenv.Postgres, testenv.PostgresPgx, testenv.MySQL, testenv.SQLite)
}

func TestGroupIsolatesEachKindOfFailure(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		keys := testharness.Keys(200)
		failing, panicking, rollingBack, hidden, skipped := keys[50], keys[80], keys[110], keys[140], keys[170]
		middleware := func(next message.HandlerFunc) message.HandlerFunc {
			return func(m *message.Message) (_ []*message.Message, err error) {
				if m.UUID != skipped {
					_, err = next(m)
				}
				if m.UUID == hidden {
					err = nil
				}
				return nil, err
			}
		}
		config := bus.Listener{Retry: retry.Policy{retry.Any().DeadLetter()}, Middleware: []message.HandlerMiddleware{middleware}}
		l := startGroups(w, config, newBacklog(keys), func(ctx context.Context, tx testharness.Tx, _ any, key string) error {
			switch key {
			case failing, hidden:
				return errBoom
			case panicking:
				panic("boom")
			case rollingBack:
				return tx.Rollback()
			}
			assert.Equal(t, 1, handler.DeliveryOf(ctx).Attempt)
			return nil
		})
		var failedIDs []string
		for _, letter := range w.WaitForDeadLetters(l.DeadLetters(), 3) {
			failedIDs = append(failedIDs, letter.ID)
		}
		assert.ElementsMatch(t, []string{failing, panicking, rollingBack}, failedIDs)
		w.WaitForProcessedKeys(slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return slices.Contains(append(failedIDs, hidden, skipped), key) })...)
	}, testenv.Postgres, testenv.PostgresPgx, testenv.MySQL, testenv.SQLite)
}

func TestGroupsThatDeadlockUseNoAttempt(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.DB.MustExec("CREATE TABLE counters (id INTEGER PRIMARY KEY, n INTEGER)")
		w.DB.MustExec("INSERT INTO counters VALUES (0, 0), (1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (6, 0)")
		keys := testharness.Keys(300)
		startGroups(w, bus.Listener{Concurrency: 4, Retry: retry.Policy{retry.Any().DeadLetter()}}, newBacklog(keys), func(ctx context.Context, tx testharness.Tx, _ any, key string) error {
			return tx.Exec(ctx, "UPDATE counters SET n = n + 1 WHERE id = ?", int(crc32.ChecksumIEEE([]byte(key))%7))
		})
		w.WaitForProcessedKeys(keys...)
		assert.Equal(t, len(keys), w.DB.Number("SELECT SUM(n) FROM counters"))
	}, testenv.Postgres, testenv.MySQL)
}
