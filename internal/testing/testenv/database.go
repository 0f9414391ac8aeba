package testenv

import (
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/store/dburl"
)

// Store is a kind of database, with a way to reach it.
type Store string

// The stores that the suite runs against. PostgresSQL and MySQLPlain use pools as sql.Open makes them.
const (
	Postgres    Store = "postgres"
	PostgresSQL Store = "postgres-sql"
	PostgresPgx Store = "postgres-pgx"
	PgBouncer   Store = "pgbouncer"
	MySQL       Store = "mysql"
	MySQLPlain  Store = "mysql-plain"
	SQLite      Store = "sqlite"
)

var (
	// Stores lists every store.
	Stores = []Store{Postgres, PostgresSQL, PostgresPgx, PgBouncer, MySQL, MySQLPlain, SQLite}
	// Engines lists one store for each kind of database.
	Engines = []Store{Postgres, MySQL, SQLite}
	// Networked lists one store for each driver that has a connection to lose.
	Networked = []Store{Postgres, PostgresPgx, MySQL}
)

// IsPostgres reports whether the store is one of the ways to reach PostgreSQL.
func (s Store) IsPostgres() bool { return !s.IsMySQL() && s != SQLite }

// IsMySQL reports whether the store is one of the ways to reach MySQL.
func (s Store) IsMySQL() bool { return s == MySQL || s == MySQLPlain }

// Each runs test for each of the kinds, in parallel with each other and with other tests.
func Each[K ~string](t *testing.T, kinds []K, test func(*testing.T, K)) {
	t.Parallel()
	for _, kind := range kinds {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			test(t, kind)
		})
	}
}

// Database is an empty database, and a pool through which a test looks into it.
type Database struct {
	*sqlx.DB
	Store Store
	URL   string
}

// NewDatabase creates a database on the shared server.
func NewDatabase(t testing.TB, store Store) *Database {
	t.Helper()
	switch store {
	case SQLite:
		return openDatabase(t, store, "sqlite:"+filepath.Join(t.TempDir(), "test.db"))
	case MySQL, MySQLPlain:
		return DatabaseOn(t, store, RequireEnv(t, servers.MySQLVariable))
	}
	db := DatabaseOn(t, store, RequireEnv(t, servers.PostgresVariable))
	if store == PgBouncer {
		RequireEnv(t, servers.BinVariable)
		pooled := Must(url.Parse(pgBouncer().URL))
		pooled.Path = Must(url.Parse(db.URL)).Path
		db.URL = pooled.String()
	}
	return db
}

var pgBouncer = sync.OnceValue(func() *servers.Server {
	server := Must(servers.PgBouncer(os.Getenv(servers.PostgresVariable)))
	cleanups = append(cleanups, server.Remove)
	return server
})

// DatabaseOn creates a database on a server.
func DatabaseOn(t testing.TB, store Store, serverURL string) *Database {
	t.Helper()
	name := UniqueName()
	onServer := func(statement string) error {
		admin := Must(dburl.Open(serverURL))
		defer admin.Close()
		_, err := admin.Exec(statement)
		return err
	}
	require.NoError(t, onServer("CREATE DATABASE "+name))
	t.Cleanup(func() {
		if store.IsPostgres() {
			name += " WITH (FORCE)"
		}
		_ = onServer("DROP DATABASE " + name) // a private server may be down by now
	})
	own := Must(url.Parse(serverURL))
	own.Path = "/" + name
	return openDatabase(t, store, own.String())
}

func openDatabase(t testing.TB, store Store, databaseURL string) *Database {
	db := Must(dburl.Open(databaseURL))
	t.Cleanup(func() { _ = db.Close() })
	return &Database{db, store, databaseURL}
}

// Number returns the one number that a query selects, or -1 while the query fails.
func (db *Database) Number(query string, args ...any) (n int) {
	if db.Get(&n, db.Rebind(query), args...) != nil {
		return -1
	}
	return n
}

// Rows returns a function for [WaitUntilEqual] that counts the rows of a table. A condition may follow its name.
func (db *Database) Rows(table string) func() int {
	return func() int { return db.Number("SELECT COUNT(*) FROM " + table) }
}
