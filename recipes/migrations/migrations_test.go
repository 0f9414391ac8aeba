package migrations

import (
	"testing"
	"testing/fstest"

	"github.com/golang-migrate/migrate/v4"
	"github.com/golang-migrate/migrate/v4/database"
	migratemysql "github.com/golang-migrate/migrate/v4/database/mysql"
	migratepgx "github.com/golang-migrate/migrate/v4/database/pgx/v5"
	migratesqlite "github.com/golang-migrate/migrate/v4/database/sqlite"
	"github.com/golang-migrate/migrate/v4/source/iofs"
	"github.com/pressly/goose/v3"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/dburl"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func check(t *testing.T, apply func(*testing.T, *testenv.Database, fstest.MapFS)) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		options := []store.Option{store.TablePrefix("bus_"), store.CheckSchemaOnly()}
		files := fstest.MapFS{}
		for _, migration := range dburl.Store(w.DB.DB, options...).Migrations() {
			files[migration.File] = &fstest.MapFile{Data: []byte(migration.SQL)}
		}
		s := w.Service(func(s *testharness.Settings) { s.StoreOptions = options })
		w.Listen(s, bus.Listener{}).Handle(testharness.Record)
		require.ErrorIs(t, s.Start(t.Context()), store.ErrSchemaBehind)
		apply(t, w.DB, files)
		w.Start(s)
		w.Publish(s, "a")
		w.WaitForProcessedKeys("a")
	}, testenv.Engines...)
}

func TestGoose(t *testing.T) {
	check(t, func(t *testing.T, db *testenv.Database, files fstest.MapFS) {
		dialects := map[testenv.Store]goose.Dialect{testenv.Postgres: goose.DialectPostgres, testenv.MySQL: goose.DialectMySQL, testenv.SQLite: goose.DialectSQLite3}
		provider := testenv.Must(goose.NewProvider(dialects[db.Store], db.DB.DB, files))
		testenv.Must(provider.Up(t.Context()))
		testenv.Must(provider.DownTo(t.Context(), 0))
		_, err := provider.Up(t.Context())
		require.NoError(t, err)
	})
}

func TestGolangMigrate(t *testing.T) {
	check(t, func(t *testing.T, db *testenv.Database, files fstest.MapFS) {
		var target database.Driver
		switch db.Store {
		case testenv.Postgres:
			target = testenv.Must(migratepgx.WithInstance(testenv.Must(dburl.Open(db.URL)).DB, &migratepgx.Config{}))
		case testenv.MySQL:
			target = testenv.Must(migratemysql.WithInstance(testenv.Must(dburl.Open(db.URL+"?multiStatements=true")).DB, &migratemysql.Config{}))
		default:
			target = testenv.Must(migratesqlite.WithInstance(testenv.Must(dburl.Open(db.URL)).DB, &migratesqlite.Config{}))
		}
		m := testenv.Must(migrate.NewWithInstance("files", testenv.Must(iofs.New(files, ".")), "database", target))
		defer m.Close()
		require.NoError(t, m.Up())
		require.NoError(t, m.Down())
		require.NoError(t, m.Up())
	})
}
