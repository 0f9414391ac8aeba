package store_test

import (
	"context"
	"database/sql"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/store/sqlite"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func with(options ...store.Option) func(*testharness.Settings) {
	return func(s *testharness.Settings) { s.StoreOptions = options }
}

func TestExportedSchemaIsOnlyChecked(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service(with(store.CheckSchemaOnly()))
		w.Listen(s, bus.Listener{}).Handle(testharness.Record)
		require.ErrorIs(t, s.Start(t.Context()), store.ErrSchemaBehind)
		assert.Equal(t, -1, w.DB.Rows("millbus_schema")(), "nothing was created")

		for _, migration := range s.DB.Migrations() {
			for statement := range strings.SplitSeq(strings.TrimSpace(migration.SQL), ";\n") {
				w.DB.MustExec(statement)
			}
		}
		w.Start(s)
		w.Publish(s, "a")
		w.WaitForProcessedKeys("a")
	}, testenv.Engines...)
}

func TestNewerSchema(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		require.NoError(t, w.Service().DB.Migrate(t.Context()))
		w.DB.MustExec("ALTER TABLE millbus_outbox ADD COLUMN later INTEGER")
		w.DB.MustExec("INSERT INTO millbus_schema VALUES (98, 1)")
		s, _ := w.Consumer(bus.Listener{}, testharness.Record)
		w.Publish(s, "a")
		w.WaitForProcessedKeys("a")
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
		require.NoError(t, s.Stop())

		w.Publish(s, "waits for a newer program")
		w.DB.MustExec("INSERT INTO millbus_schema VALUES (99, 99)")
		require.ErrorContains(t, w.Service().Start(t.Context()), "is at version 99 and needs a program that knows version 99")
		assert.Equal(t, 1, w.DB.Rows("millbus_outbox WHERE claim = 0")())
	}, testenv.Engines...)
}

func TestTableNamesAreSettings(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		options, inbox := []store.Option{store.TablePrefix("bus_")}, "bus_inbox"
		if w.DB.Store != testenv.SQLite {
			schema := testenv.UniqueName()
			w.DB.MustExec("CREATE SCHEMA " + schema)
			t.Cleanup(func() { _, _ = w.DB.Exec("DROP SCHEMA " + schema) }) // MySQL's are outside the test's database
			options, inbox = append(options, store.InSchema(schema)), schema+".bus_inbox"
		}
		s, _ := w.Consumer(bus.Listener{}, testharness.Record, with(options...))
		w.Publish(s, "a")
		w.WaitForProcessedKeys("a")
		assert.Equal(t, 1, w.DB.Rows(inbox)())
		assert.Equal(t, -1, w.DB.Rows("millbus_inbox")())
	}, testenv.Engines...)
}

func TestServicesShareADatabaseWithoutSeeingEachOther(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		other := w.Service(func(s *testharness.Settings) { s.Service, s.Relay.Disabled = "Test", true })
		w.Start(other)
		w.Publish(other, "other's")
		s, _ := w.Consumer(bus.Listener{}, testharness.Record)
		w.Publish(s, "ours")
		testenv.WaitUntilEqual(t, 0, func() int { return testenv.Must(s.Outbox().Backlog(t.Context())).Pending })
		w.WaitForProcessedKeys("ours")
		assert.Equal(t, 1, testenv.Must(other.Outbox().Backlog(t.Context())).Pending)
	}, testenv.Engines...)
}

func TestIsolationCanBeSet(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(_ *testing.T, w *testharness.Fixture) {
		w.Consumer(bus.Listener{Isolation: sql.LevelSerializable}, func(ctx context.Context, tx testharness.Tx, _ testharness.Event) error {
			return tx.Exec(ctx, "INSERT INTO ledger SELECT current_setting('transaction_isolation')")
		})
		w.Send("a")
		w.WaitForProcessedKeys("serializable")
	}, testenv.Postgres, testenv.PostgresPgx)
}

func TestSQLiteOpenedByTheUser(t *testing.T) {
	path := filepath.Join(t.TempDir(), "own.db")
	open := func(dsn string) *store.Store[*sql.Tx] {
		db := testenv.Must(sql.Open("sqlite", dsn))
		t.Cleanup(func() { _ = db.Close() })
		return sqlite.NewSQL(db)
	}
	require.ErrorContains(t, open(path).Prepare(t.Context()), "sqlite.Open")

	s := open(path + "?_pragma=busy_timeout(5000)")
	require.NoError(t, s.Prepare(t.Context()))
	require.NoError(t, sqldb.Unwrap(s).InTx(t.Context(), sqldb.TxOptions{}, func(context.Context, *sql.Tx) error {
		_, err := sqldb.Unwrap(open(path)).Exec(t.Context(), "DELETE FROM millbus_outbox")
		assert.True(t, sqlite.IsTransient(err), "the write lock is taken before the first read")
		return nil
	}))
}

func TestSQLitePathsAreNotURLs(t *testing.T) {
	path := filepath.Join(t.TempDir(), "100% a?b#c.db")
	require.NoError(t, testenv.Must(sqlite.Open(path)).Close())
	assert.FileExists(t, path)
}

func TestBadDatabaseURLsLeakNoPassword(t *testing.T) {
	for _, url := range []string{
		"postgres://user:se/cret@host/db", "mysql://user:se#cret@host/db", "oracle://user:cret@host",
		"postgres://user:cret@host/db?sslmode=nonsense", "postgres://user:12/cret@host/db", "postgres://user:12?cret@host/db", "user:cret@host",
	} {
		_, err := dburl.Open(url)
		require.ErrorContains(t, err, "database URL", url)
		assert.NotContains(t, err.Error(), "cret")
	}
}
