package store_test

import (
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/store/mysql"
	"github.com/millbus/millbus/store/postgres"
)

func TestTablesDoNotDependOnTheCallersSession(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		tenant := testenv.UniqueName()
		w.DB.MustExec("CREATE SCHEMA " + tenant)
		t.Cleanup(func() { _, _ = w.DB.Exec("DROP SCHEMA " + tenant) }) // MySQL's are outside the test's database
		require.NoError(t, w.Service(with(store.InSchema(tenant))).DB.Migrate(t.Context()))
		selectTenant := "SET LOCAL search_path = " + tenant
		if w.DB.Store.IsMySQL() {
			selectTenant = "USE " + tenant
		}
		started, _ := w.Consumer(bus.Listener{}, func(context.Context, testharness.Tx, testharness.Event) error { return nil })
		for _, s := range []*testharness.Service{started, w.Service()} {
			tx := testenv.Must(s.Begin(t.Context()))
			require.NoError(t, tx.Exec(t.Context(), selectTenant))
			require.NoError(t, s.Publish(t.Context(), tx, testharness.Event{}))
			require.NoError(t, tx.Commit())
		}
		assert.Zero(t, w.DB.Rows(tenant+".millbus_outbox")())
		testenv.WaitUntilEqual(t, 2, w.Counted("handled"))
		assert.Zero(t, w.DB.Rows(tenant+".millbus_inbox")())
	}, testenv.Postgres, testenv.PostgresPgx, testenv.PgBouncer, testenv.MySQL)
}

func TestInternalStatementsSetTheirIsolation(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		s := w.Service(func(s *testharness.Settings) { s.DatabaseURL += "&default_transaction_isolation=serializable" })
		w.Start(s)
		w.DB.MustExec(`CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
			$$ BEGIN INSERT INTO ledger VALUES (TG_OP || ' ' || current_setting('transaction_isolation')); RETURN NULL; END $$`)
		w.DB.MustExec("CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON millbus_outbox FOR EACH ROW EXECUTE FUNCTION note()")
		for range 3 {
			w.Publish(s, "a")
			testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
		}
		assert.Equal(t, []string{"DELETE read committed", "INSERT serializable", "UPDATE read committed"}, slices.Compact(w.ListProcessedKeys()))
		var isolation string
		require.NoError(t, s.DB.Read(t.Context(), func(row sqldb.Row) error { return row.Scan(&isolation) }, "SHOW transaction_isolation"))
		assert.Equal(t, "read committed", isolation)
	}, testenv.Postgres, testenv.PostgresPgx)
}

func TestStartNamesAMySQLSettingThatCannotWork(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		parameters := map[string]string{"autocommit": "autocommit=0"}
		if w.DB.Number("SELECT @@log_bin") == 1 {
			parameters["binlog_format"] = "binlog_format=STATEMENT"
		}
		for setting, parameter := range parameters {
			s := w.Service(func(s *testharness.Settings) { s.DatabaseURL += "?" + parameter })
			assert.ErrorContains(t, s.Start(t.Context()), setting+" is ")
		}
	}, testenv.MySQL)
}

func TestBatchesOfAnyLengthShareTheirStatements(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service(func(s *testharness.Settings) { s.PoolSize, s.Relay.Disabled = 1, true })
		w.Start(s)
		countQuery := "SELECT COUNT(*) FROM pg_prepared_statements WHERE statement LIKE 'INSERT%millbus_outbox%'"
		require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			for length := range 40 {
				events := make([]testharness.Event, length)
				for i := range events {
					events[i].Key = strings.Repeat("@key", i%2)
				}
				require.NoError(t, s.Publish(ctx, tx, bus.Many(events)))
			}
			assert.Equal(t, 2, testenv.Must(tx.Number(ctx, countQuery)))
			return nil
		}))
		assert.Equal(t, 780, w.DB.Rows("millbus_outbox")())
		assert.Equal(t, 380, w.DB.Rows("millbus_outbox WHERE line IS NOT NULL")())
	}, testenv.Postgres, testenv.PostgresPgx)
}

func TestIdleServiceKeepsAtMostTwoConnections(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		pool := testenv.Must(dburl.Open(w.DB.URL))
		t.Cleanup(func() { _ = pool.Close() })
		b := testenv.Must(bus.New(dburl.Store(pool), w.Broker, w.Config()))
		t.Cleanup(func() { assert.NoError(t, b.Stop()) })
		const burstSize = 8
		var burst sync.WaitGroup
		burst.Add(burstSize)
		bus.Handle(b.Listen(w.Listener(bus.Listener{})), func(context.Context, *sqlx.Tx, testharness.Event) error {
			burst.Done()
			burst.Wait()
			return nil
		})
		w.Start(b)
		w.Send(testharness.Keys(burstSize)...)
		testenv.WaitUntilEqual(t, burstSize, w.Counted("handled"))
		exceedsTwo := func() bool { return pool.Stats().OpenConnections > 2 }
		testenv.WaitUntilEqual(t, false, exceedsTwo)
		assert.Never(t, exceedsTwo, 6*time.Second, 20*time.Millisecond)
	}, testenv.Postgres, testenv.MySQL)
}

func TestConnectionFailuresAreTransient(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		proxy := testenv.NewProxy(t, w.DB.URL)
		pool := testenv.Must(dburl.Open(proxy.URL))
		defer pool.Close()
		isTransient := map[testenv.Store]func(error) bool{testenv.Postgres: postgres.IsTransient, testenv.MySQL: mysql.IsTransient}[w.DB.Store]
		tx := pool.MustBegin()
		defer tx.Rollback()
		proxy.CutAfter("connection lost")
		_, lostErr := tx.Exec(pool.Rebind("INSERT INTO ledger VALUES (?)"), "connection lost")
		assert.True(t, isTransient(lostErr), lostErr)

		address := testenv.Must(url.Parse(w.DB.URL))
		address.Host = testenv.NoServer()
		unreachable := testenv.Must(dburl.Open(address.String()))
		defer unreachable.Close()
		assert.True(t, isTransient(unreachable.Ping()))
		_, syntaxErr := pool.Exec("SELEKT")
		assert.False(t, isTransient(syntaxErr))
	}, testenv.Postgres, testenv.MySQL)
	for _, state := range []string{"25P03", "25P04", "25006"} {
		assert.True(t, postgres.IsTransient(&pgconn.PgError{Code: state}), state)
	}
}

func TestDriversOwnDSNsAreAccepted(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		parsed := testenv.Must(url.Parse(w.DB.URL))
		user, name := parsed.User.Username(), strings.TrimPrefix(parsed.Path, "/")
		password, _ := parsed.User.Password()
		addresses := map[testenv.Store][]string{
			testenv.Postgres: {fmt.Sprintf("host=%s port=%s user=%s password='%s' dbname=%s sslmode=disable", parsed.Hostname(), parsed.Port(), user, password, name)},
			testenv.MySQL: {
				fmt.Sprintf("%s:%s@tcp(%s)/%s?parseTime=true&loc=Europe%%2FIstanbul", user, password, parsed.Host, name),
				fmt.Sprintf("mysql://%s:%s@tcp(%s)/%s", user, password, parsed.Host, name),
			},
			testenv.SQLite: {"file:" + parsed.Path, "sqlite://" + parsed.Path + "?_txlock=deferred"},
		}[w.DB.Store]
		for _, address := range addresses {
			pool, err := dburl.Open(address)
			require.NoError(t, err, address)
			_, err = pool.Exec("DELETE FROM ledger")
			assert.NoError(t, err, address)
			require.NoError(t, pool.Close())
		}
	}, testenv.Engines...)
}

func TestURLParametersReachTheDriver(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		parameters, query, expected := "?_pragma=busy_timeout(1234)", "SELECT timeout + ? FROM pragma_busy_timeout", 1234
		if w.DB.Store == testenv.MySQL {
			parameters, expected = "?interpolateParams=false", 1
			query = "SELECT ? + 1"
		}
		pool := testenv.Must(dburl.Open(w.DB.URL + parameters))
		defer pool.Close()
		pool.SetMaxOpenConns(1)
		var actual int
		require.NoError(t, pool.Get(&actual, query, 0))
		if w.DB.Store == testenv.MySQL {
			require.NoError(t, pool.QueryRow("SHOW SESSION STATUS LIKE 'Com_stmt_prepare'").Scan(new(string), &actual))
		}
		assert.Equal(t, expected, actual)
	}, testenv.MySQL, testenv.SQLite)
}
