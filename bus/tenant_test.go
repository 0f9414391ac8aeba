package bus_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/postgres"
)

func publishFor(t *testing.T, s *testharness.Service, tenant string, msg any, options ...bus.PublishOption) {
	t.Helper()
	require.NoError(t, s.InTx(bus.WithTenant(t.Context(), tenant), func(ctx context.Context, tx testharness.Tx) error { return s.Publish(ctx, tx, msg, options...) }))
}

func cancelIn(ctx context.Context, t *testing.T, s *testharness.Service, idOrName string) (cancelled bool) {
	t.Helper()
	require.NoError(t, s.InTx(ctx, func(ctx context.Context, tx testharness.Tx) (err error) {
		cancelled, err = s.Cancel(ctx, tx, idOrName)
		return err
	}))
	return cancelled
}

func recordWithTenant(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
	return testharness.Record(ctx, tx, testharness.Event{Key: bus.TenantOf(ctx) + "/" + e.Key})
}

func newTenantEnvelope(tenant, key string) contracts.Envelope {
	e := testharness.Envelope(key)
	e.Headers[contracts.HeaderTenantID] = tenant
	return e
}

func TestTenantsShareNoIDAndNoKey(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		s := w.Service(testharness.SetMultiTenant)
		bus.Route[testharness.FollowUpEvent](s, w.Broker.Name("unbound"))
		w.Listen(s, bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}}).Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if e.Data == "fails" {
				return errBoom
			}
			return recordWithTenant(ctx, tx, e)
		})
		w.Start(s)
		// Tenant a has a parked message of the key k, and tenant b a held one.
		publishFor(t, s, "a", testharness.Event{Key: "1@k", Data: "fails"}, bus.WithID("1"))
		publishFor(t, s, "b", testharness.FollowUpEvent{}, bus.WithKey("k"))
		testenv.WaitUntilEqual(t, 1, w.Counted("retried"))
		for _, tenant := range []string{"a", "b", "c", "c", "d"} {
			publishFor(t, s, tenant, testharness.Event{Key: "2@k"}, bus.WithID(map[bool]string{true: "2", false: "1"}[tenant == "a"]))
		}
		w.SendRaw(newTenantEnvelope("*DEFAULT*", "1"))
		testenv.WaitUntilEqual(t, 1, w.Counted("repeated"))
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_inbox WHERE line IS NOT NULL AND due_at IS NULL"))
		w.WaitForProcessedKeys("c/2@k", "d/2@k", "/1")
		assert.Contains(t, w.Logs.String(), "tenant=a")
	})
}

func TestTenantsShareNoTimer(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		ids := make(chan string, 4)
		s, _ := w.Consumer(bus.Listener{}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			ids <- handler.DeliveryOf(ctx).ID
			assert.Empty(t, handler.DeliveryOf(ctx).Header("millbus-id"))
			return recordWithTenant(ctx, tx, e)
		}, testharness.SetMultiTenant)
		for _, tenant := range []string{"a", "b"} {
			publishFor(t, s, tenant, testharness.Event{Key: "by id"}, bus.WithDelay(time.Hour), bus.WithID("timeout"))
			publishFor(t, s, tenant, testharness.Event{Key: "by name"}, bus.WithDelay(time.Hour), bus.WithTimerName("reminder"))
		}
		for _, idOrName := range []string{"timeout", "reminder"} {
			assert.False(t, cancelIn(t.Context(), t, s, idOrName))
			assert.True(t, cancelIn(bus.WithTenant(t.Context(), "a"), t, s, idOrName))
			assert.False(t, cancelIn(bus.WithTenant(t.Context(), "a"), t, s, idOrName))
		}
		assert.Equal(t, 1, testenv.Must(s.Admin().SendScheduled(t.Context(), deadletter.Selection{Tenant: "b", IDs: []string{"timeout"}})))
		assert.Equal(t, "timeout", testenv.Receive(t, ids))
		assert.Equal(t, 1, testenv.Must(s.Admin().SendScheduled(t.Context(), deadletter.Selection{Tenant: "b", Type: testharness.EventType})))
		w.WaitForProcessedKeys("b/by id", "b/by name")
	}, testenv.Engines...)
}

func TestRowsFromBeforeMultiTenantStillApply(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		w.Ordered = true
		var order []string
		var isFixed atomic.Bool
		handle := func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if e.Key == "1@k" && !isFixed.Load() {
				return errBoom
			}
			if e.MessageKey() == "k" {
				order = append(order, e.Key)
			}
			return recordWithTenant(ctx, tx, e)
		}
		l := bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}}
		old := w.Service()
		bus.Route[testharness.FollowUpEvent](old, w.Broker.Name("unbound"))
		w.Listen(old, l).Handle(handle)
		w.Start(old)
		w.SendRaw(newTenantEnvelope("a", "done"), newTenantEnvelope("a", "1@k"))
		require.NoError(t, old.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			ofA, later := bus.WithHeader("tenant-id", "a"), bus.WithDelay(time.Hour)
			return errors.Join(
				old.Publish(ctx, tx, testharness.FollowUpEvent{}, bus.WithKey("held"), ofA),
				old.Publish(ctx, tx, testharness.Event{}, later, bus.WithID("timeout"), ofA),
				old.Publish(ctx, tx, testharness.Event{}, later, bus.WithID("timeout"), bus.WithHeader("tenant-id", "b")),
				old.Publish(ctx, tx, testharness.Event{}, later, bus.WithTimerName("reminder"), ofA))
		}))
		testenv.WaitUntilEqual(t, 2, func() int { return w.Counted("retried")() + w.Counted("handled")() })
		require.NoError(t, old.Stop())

		s, listener := w.Consumer(l, handle, testharness.SetMultiTenant)
		publishFor(t, s, "a", testharness.Event{Key: "behind@held"})
		w.SendRaw(newTenantEnvelope("a", "done"), newTenantEnvelope("b", "done"), newTenantEnvelope("a", "1@k"), newTenantEnvelope("a", "2@k"))
		testenv.WaitUntilEqual(t, 2, w.Counted("repeated"))
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_inbox WHERE line IS NOT NULL AND due_at IS NULL"))
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_outbox WHERE hold = 'waiting'"))
		w.WaitForProcessedKeys("a/done", "b/done")

		isFixed.Store(true)
		testenv.Must(listener.Inbox.SkipCooldowns(t.Context()))
		testenv.Must(s.Admin().DiscardHeld(t.Context(), deadletter.Selection{All: true}))
		w.WaitForProcessedKeys("a/done", "b/done", "a/1@k", "a/2@k", "a/behind@held")
		ofA := bus.WithTenant(t.Context(), "a")
		assert.True(t, cancelIn(ofA, t, s, "timeout") && cancelIn(ofA, t, s, "reminder"))
		assert.Equal(t, "b", testenv.Must(s.Outbox().Scheduled(t.Context(), 0, 2))[0].Tenant)
		require.NoError(t, s.Stop())
		assert.Equal(t, []string{"1@k", "2@k"}, order)
	}, testenv.Engines...)
}

func TestRowLevelSecurityHoldsInBatches(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.Postgres)
	w.DB.MustExec(`CREATE TABLE accounts (tenant text, k text); ALTER TABLE accounts ENABLE ROW LEVEL SECURITY;
		CREATE POLICY own ON accounts USING (tenant = current_setting('app.tenant'))`)
	secured := store.Adapt(postgres.New(w.DB.DB), store.Adapter[*sqlx.Tx, *sqlx.Tx]{
		Wrap: func(ctx context.Context, tx *sqlx.Tx) (context.Context, *sqlx.Tx, error) {
			_, err := tx.ExecContext(ctx, "SELECT set_config('app.tenant', $1, true)", bus.TenantOf(ctx))
			return ctx, tx, err
		},
		Unwrap: func(tx *sqlx.Tx) *sqlx.Tx { return tx },
	})
	config := w.Config()
	config.MultiTenant = true
	b := testenv.Must(bus.New(secured, w.Broker.Transport, config))
	t.Cleanup(func() { assert.NoError(t, b.Stop()) })
	bus.RouteToQueue[testharness.FollowUpEvent](b, w.Broker.Name("echoes"), bus.DeclareQueues(w.Broker.Name("echoes")))
	l := b.Listen(w.Listener(bus.Listener{RequireTenant: true, Retry: retry.Policy{retry.Any().DeadLetter()}}))
	var maxBatchSize atomic.Int64
	bus.HandleBatch(l, func(ctx context.Context, tx *sqlx.Tx, events []testharness.Event) error {
		maxBatchSize.Store(max(maxBatchSize.Load(), int64(len(events))))
		tx.MustExec("SET LOCAL ROLE pg_write_all_data") // policies do not apply to the superuser
		for i, d := range handler.Deliveries(ctx) {
			assert.Equal(t, bus.TenantOf(ctx), d.Tenant) // the policy's error would only split the batch
			tx.MustExec("INSERT INTO accounts VALUES ($1, $2)", d.Tenant, events[i].Key)
		}
		tx.MustExec("RESET ROLE")
		return b.Publish(ctx, tx, testharness.FollowUpEvent{Key: bus.TenantOf(ctx)})
	})
	w.Declare()
	envelopes := []contracts.Envelope{testharness.Envelope("no tenant")}
	for _, key := range testharness.Keys(300) {
		envelopes = append(envelopes, newTenantEnvelope("a", key), newTenantEnvelope("b", key))
	}
	w.SendRaw(envelopes...)
	w.Start(b)
	testenv.WaitUntilEqual(t, 600, w.DB.Rows("accounts"))
	assert.Greater(t, maxBatchSize.Load(), int64(1))
	assert.Equal(t, "millbus.MissingTenant", w.WaitForDeadLetters(l.DeadLetters(), 1)[0].ErrorType)
	testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
	echoes := testenv.Must(w.InQueue(w.Broker.Name("echoes")).List(t.Context(), deadletter.Selection{Tenant: "b"}))
	require.NotEmpty(t, echoes)
	assert.JSONEq(t, `{"key": "b"}`, string(echoes[0].Body))
}

func TestWithTenantIsNeverUnscoped(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	for tenant, s := range map[string]*testharness.Service{"a": w.Service(), "": w.Service(testharness.SetMultiTenant)} {
		expected := map[string]string{"a": "requires Config.MultiTenant", "": "WithTenant is empty"}[tenant]
		require.NoError(t, s.InTx(bus.WithTenant(t.Context(), tenant), func(ctx context.Context, tx testharness.Tx) error {
			assert.ErrorContains(t, s.Publish(ctx, tx, testharness.Event{}), expected)
			_, err := s.Cancel(ctx, tx, "id")
			assert.ErrorContains(t, err, expected)
			return nil
		}))
	}
}
