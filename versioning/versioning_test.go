package versioning_test

import (
	"context"
	"database/sql"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/versioning"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type fields struct {
	*testharness.Service
	price, title testharness.Field
}

func newFields(w *testharness.Fixture) fields {
	s := w.Service()
	// "order" is a reserved word, so this also shows that names are quoted.
	w.DB.MustExec("CREATE TABLE " + s.DB.Quote("order") + ` (shop INTEGER, id VARCHAR(20), amount INTEGER, currency VARCHAR(3),
		price_version BIGINT, title VARCHAR(20), title_version BIGINT, PRIMARY KEY (shop, id))`)
	key := []string{"shop", "id"}
	return fields{
		s,
		s.Field(versioning.Columns{Table: "order", Key: key, Version: "price_version", Values: []string{"amount", "currency"}}),
		s.Field(versioning.Columns{Table: "order", Key: key, Version: "title_version", Values: []string{"title"}}),
	}
}

func (f fields) rows(w *testharness.Fixture, where string) int {
	return w.DB.Rows(f.DB.Quote("order") + " WHERE " + where)()
}

func TestAppliedStaleAndNoSuchRowAreToldApart(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		f, key := newFields(w), versioning.Key{1, "a"}
		require.NoError(t, f.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			must := testenv.Must[versioning.Result]
			assert.Equal(t, versioning.NoSuchRow, must(f.price.Apply(ctx, tx, key, 1, 10, "TRY")))
			assert.Equal(t, versioning.Applied, must(f.price.Upsert(ctx, tx, key, 7, 70, "TRY")))
			assert.Equal(t, versioning.Stale, must(f.price.Apply(ctx, tx, key, 7, 1, "EUR")))
			assert.Equal(t, versioning.Stale, must(f.price.Upsert(ctx, tx, key, 5, 1, "EUR")))
			assert.Equal(t, versioning.Applied, must(f.title.Apply(ctx, tx, key, 1, "from NULL")))
			assert.Equal(t, versioning.Applied, must(f.price.Apply(ctx, tx, key, 8, 70, "TRY")), "the same values")
			assert.Equal(t, versioning.NoSuchRow, must(f.price.Apply(ctx, tx, versioning.Key{2, "a"}, 9, 1, "EUR")))

			_, err := f.price.Upsert(ctx, tx, key, 0, 1, "EUR")
			assert.ErrorIs(t, err, versioning.ErrBadVersion)
			_, err = f.price.Apply(ctx, tx, key, 9, 1)
			assert.ErrorContains(t, err, "1 values for the columns")
			_, err = f.Field(versioning.Columns{Table: "a;b", Key: []string{"k"}, Version: "v", Values: []string{"x"}}).Apply(ctx, tx, key, 1)
			assert.ErrorContains(t, err, `"a;b" for the name`)
			return nil
		}))
		assert.Equal(t, 1, f.rows(w, "amount = 70 AND currency = 'TRY' AND price_version = 8 AND title = 'from NULL' AND title_version = 1"))
	})
}

func TestAnyShuffleEndsAtTheHighestVersions(t *testing.T) {
	const rows, versions = 12, 8
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
				f := newFields(w)
				l := w.Listen(f.Service, bus.Listener{Retry: retry.Policy{retry.Any().Backoff(10, 10*time.Millisecond, time.Second)}})
				l.Handle(func(ctx context.Context, tx testharness.Tx, e testharness.Event) (err error) {
					var row, version, copyNumber int64
					testenv.Must(fmt.Sscan(e.Key, &row, &version, &copyNumber))
					if key := (versioning.Key{1, fmt.Sprint(row)}); version%2 == 0 {
						_, err = f.price.Upsert(ctx, tx, key, version, version*10, "TRY")
					} else {
						_, err = f.title.Upsert(ctx, tx, key, version, fmt.Sprint("title ", version))
					}
					return err
				})
				w.Start(f)

				random := rand.New(rand.NewPCG(seed, 0))
				var events []string
				for i := range rows * versions {
					for copyNumber := range 1 + random.IntN(3) { // under ids of their own, so that the inbox lets them through
						events = append(events, fmt.Sprint(i/versions, i%versions+1, copyNumber))
					}
				}
				random.Shuffle(len(events), func(i, j int) { events[i], events[j] = events[j], events[i] })
				w.Send(events...)

				testenv.WaitUntilEqual(t, len(events), w.Counted("handled"))
				assert.Equal(t, rows, f.rows(w, "amount = 80 AND price_version = 8 AND title = 'title 7' AND title_version = 7"))
				assert.GreaterOrEqual(t, w.Counted("stale")(), len(events)-rows*versions)
				assert.GreaterOrEqual(t, w.Logs.Count("stale version skipped"), len(events)-rows*versions)
			})
		})
	}
}

func TestRowInsertedDuringTheCheckIsNeverStale(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		f := newFields(w)
		insert := "INSERT INTO " + f.DB.Quote("order") + " (shop, id, title_version) VALUES (1, '%s', 1)"
		for _, id := range testharness.Keys(100) {
			var inserting sync.WaitGroup
			require.NoError(t, f.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				testenv.Must(tx.Number(ctx, "SELECT COUNT(*) FROM ledger")) // on MySQL, fixes the snapshot
				inserting.Go(func() { w.DB.MustExec(fmt.Sprintf(insert, id)) })
				result, err := f.title.Apply(ctx, tx, versioning.Key{1, id}, 2, "new")
				assert.Contains(t, []versioning.Result{versioning.Applied, versioning.NoSuchRow}, result)
				return err
			}))
			inserting.Wait()
		}
	}, testenv.Engines...)
}

// A trigger does the insert at the one moment that matters: after the update has found nothing.
func TestRowThatAppearsAfterTheUpdateIsApplied(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		f := newFields(w)
		w.DB.MustExec(strings.Join([]string{
			`CREATE FUNCTION arrive() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
				INSERT INTO "order" (shop, id, title_version) VALUES (1, 'a', 1) ON CONFLICT DO NOTHING; RETURN NULL; END $$`,
			`CREATE TRIGGER arrive AFTER UPDATE ON "order" FOR EACH STATEMENT EXECUTE FUNCTION arrive()`,
		}, ";"))
		require.NoError(t, f.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			assert.Equal(t, versioning.Applied, testenv.Must(f.title.Apply(ctx, tx, versioning.Key{1, "a"}, 2, "new")))
			return nil
		}))
	}, testenv.Postgres)
}

func TestConflictInAVersionCheckUsesNoAttempt(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		f, key := newFields(w), versioning.Key{1, "a"}
		w.DB.MustExec("INSERT INTO " + f.DB.Quote("order") + " (shop, id) VALUES (1, 'a')")
		changeRow := sync.OnceFunc(func() { w.DB.MustExec("UPDATE " + f.DB.Quote("order") + " SET amount = 1") })
		l := w.Listen(f.Service, bus.Listener{Isolation: sql.LevelRepeatableRead, Retry: retry.Policy{retry.Any().DeadLetter()}})
		l.Handle(func(ctx context.Context, tx testharness.Tx, _ testharness.Event) error {
			if w.DB.Store.IsMySQL() {
				_ = tx.Exec(ctx, "SET innodb_snapshot_isolation = ON") // only MariaDB has it
			}
			testenv.Must(tx.Number(ctx, "SELECT COUNT(*) FROM ledger"))
			changeRow()
			_, err := f.title.Upsert(ctx, tx, key, 1, "new")
			return err
		})
		w.Start(f)
		w.Send("a")
		testenv.WaitUntilEqual(t, 1, func() int { return f.rows(w, "title = 'new'") })
	}, testenv.Postgres, testenv.MySQL)
}

func TestUpsertInsertsARowThatOnlyTheSnapshotStillHas(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		f := newFields(w)
		w.DB.MustExec("INSERT INTO " + f.DB.Quote("order") + " (shop, id) VALUES (1, 'a')")
		require.NoError(t, f.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			testenv.Must(tx.Number(ctx, "SELECT COUNT(*) FROM ledger"))
			w.DB.MustExec("DELETE FROM " + f.DB.Quote("order"))
			_, err := f.title.Upsert(ctx, tx, versioning.Key{1, "a"}, 1, "new")
			return err
		}))
		assert.Equal(t, 1, f.rows(w, "title = 'new'"))
	}, testenv.Postgres, testenv.MySQL)
}
