package bus_test

import (
	"context"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestBackToBackMessagesKeepTransactionsOfTheirOwn(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		w.DB.MustExec("CREATE TABLE once (n INTEGER UNIQUE DEFERRABLE INITIALLY DEFERRED)")
		proxy := testenv.NewProxy(t, w.DB.URL)
		// A prepared COMMIT has no text to wait for, so the cut is at whatever follows the last statement.
		cut, cutAtCommit := sync.OnceFunc(proxy.Cut), sync.OnceFunc(func() { proxy.CutAfter("last statement", "") })
		first := newBarrier()
		var transactions sync.Map
		var s *testharness.Service
		var l *testharness.Listener
		s, l = w.Consumer(bus.Listener{Concurrency: 1, Prefetch: 100, Retry: noRetries}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			assert.NoError(t, first.wait(ctx))
			id := testenv.Must(tx.Number(ctx, "SELECT txid_current()"))
			_, shared := transactions.LoadOrStore(id, true)
			assert.False(t, shared)
			assert.Zero(t, testenv.Must(tx.Number(ctx, "SELECT length(COALESCE(current_setting('app.tenant', true), ''))")))
			assert.NoError(t, tx.Exec(ctx, "SET LOCAL app.tenant = 'acme'"))
			assert.NoError(t, testharness.Record(ctx, tx, e))
			assert.NoError(t, s.Publish(ctx, tx, e, bus.WithID(e.Key))) // comes back as a duplicate
			switch e.Key {
			case "fails":
				return errBoom
			case "rolls back":
				return tx.Rollback()
			case "rolls back by text":
				return tx.Exec(ctx, "ROLLBACK")
			case "fails its commit":
				return tx.Exec(ctx, "INSERT INTO once VALUES (1), (1)")
			case "read only":
				return tx.Exec(ctx, "SET TRANSACTION READ ONLY")
			case "cut":
				cut()
			case "cut at commit":
				cutAtCommit()
				return tx.Exec(ctx, "SELECT ?::text", "last statement")
			}
			return nil
		}, noRelay, func(s *testharness.Settings) { s.DatabaseURL = proxy.URL })

		keys := testharness.Keys(30)
		bad := []string{"fails", "rolls back", "rolls back by text", "fails its commit"}
		good := []string{"read only", "cut", "cut at commit"}
		for i, key := range slices.Concat(bad, good) {
			w.Send(keys[2*i], key, keys[2*i+1])
		}
		w.Send(keys[14], keys[14], keys[0], keys[15])
		w.SendRaw(contracts.Envelope{ID: "broken", Headers: contracts.Headers{contracts.HeaderType: testharness.EventType}, Body: []byte("{")})
		w.Send(keys[16])
		w.SendRaw(contracts.Envelope{ID: "untyped"})
		w.Send(keys[17:]...)
		testenv.WaitUntilEqual(t, 0, testharness.Depth(w.InQueue(w.Queue)))
		first.open()

		w.WaitForProcessedKeys(slices.Concat(keys, good)...)
		assert.False(t, proxy.Armed())
		testenv.WaitUntilEqual(t, len(keys)+len(good)+len(bad)+2, w.DB.Rows("millbus_outbox")) // with the dead letters
		w.Start(w.Service())
		var dead []string
		for _, letter := range w.WaitForDeadLetters(l.DeadLetters(), len(bad)+2) {
			dead = append(dead, letter.ID)
		}
		assert.ElementsMatch(t, append(bad, "broken", "untyped"), dead)
		testenv.WaitUntilEqual(t, len(keys)+len(good), w.DB.Rows("millbus_inbox"))
	}, testenv.Postgres, testenv.PostgresSQL, testenv.PostgresPgx, testenv.PgBouncer)
}
