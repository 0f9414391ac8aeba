// Package sqlite stores Millbus's tables in a SQLite file, without cgo.
//
//	db, err := sqlite.Open("shop.db")
//	b, err := bus.New(sqlite.New(db), broker, bus.Config{Service: "orders"})
package sqlite

import (
	"context"
	"database/sql"
	"embed"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/jmoiron/sqlx"
	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/store"
)

const busyTimeout = 10 * time.Second

// Open opens or creates a database file with settings that support several writers and lose nothing: a
// write-ahead log that is synced at each commit, transactions that take the write lock as they begin,
// and a wait of up to 10 s for that lock.
func Open(path string) (*sqlx.DB, error) { return OpenWithParameters(path, nil) }

// OpenWithParameters is [Open] with the driver's DSN parameters, which replace the settings that they name.
func OpenWithParameters(path string, parameters url.Values) (*sqlx.DB, error) {
	if path == "" || path == ":memory:" {
		return nil, errors.New("SQLite needs the path of a file")
	}
	escaped := strings.NewReplacer("%", "%25", "?", "%3F", "#", "%23", "//", "/").Replace(path)
	db, err := sqlx.Open("sqlite", "file:"+escaped+"?"+addDefaults(parameters).Encode())
	if err != nil {
		return nil, err
	}
	db.SetMaxIdleConns(8)
	// Processes that switch a new file to WAL together get "busy" at once, whatever the timeout.
	_, err = backoff.Retry(context.Background(), func() (struct{}, error) {
		err := db.Ping()
		if err != nil && !IsTransient(err) {
			err = backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithBackOff(outage.NewBackOff()), backoff.WithMaxElapsedTime(busyTimeout))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open %s: %w", path, err), db.Close())
	}
	return db, nil
}

func addDefaults(parameters url.Values) url.Values {
	merged := url.Values{}
	pragmas := strings.ToLower(strings.Join(parameters["_pragma"], " "))
	for name, value := range map[string]string{
		"busy_timeout": fmt.Sprint(busyTimeout.Milliseconds()), "journal_mode": "WAL", "synchronous": "FULL", "foreign_keys": "1", "txlock": "immediate",
	} {
		if !strings.Contains(pragmas, name) {
			merged.Set("_"+name, value)
		}
	}
	maps.Copy(merged, parameters)
	return merged
}

// New returns a store whose transactions are *sqlx.Tx.
func New(db *sqlx.DB, options ...store.Option) *store.Store[*sqlx.Tx] {
	return store.New(dialect, sqldb.NewSQLXDriver(db, dialect), options...)
}

// NewSQL returns a store whose transactions are *sql.Tx.
func NewSQL(db *sql.DB, options ...store.Option) *store.Store[*sql.Tx] {
	return store.New(dialect, sqldb.NewSQLDriver(db, dialect), options...)
}

// IsTransient reports whether err says that another connection held a lock.
func IsTransient(err error) bool { return classify(err) == sqldb.Busy }

//go:embed migrations
var migrations embed.FS

var dialect = sqldb.Dialect{
	Placeholders: sqlx.QUESTION,
	Quote:        "`", // a name in double quotes that matches no column would be read as a string
	Macros: map[string]string{
		"{now}":         "CAST(unixepoch('subsec') * 1000000 AS INTEGER)",
		"{skip_locked}": "",
		"{for_update}":  "",
		"{unnest_ids}":  "(SELECT value AS n FROM json_each(?)) AS numbers",
	},
	InList: sqldb.InList,
	DeleteFirst: func(table, where, orderBy string, limit int) string {
		return fmt.Sprintf("DELETE FROM %s WHERE rowid IN (SELECT rowid FROM %[1]s WHERE %s ORDER BY %s LIMIT %d)",
			table, where, orderBy, limit)
	},
	OnConflictDoNothing: sqldb.OnConflictDoNothing,
	UpdateReturning:     true,
	SingleWriter:        true,
	// A transaction that reads first may fail to get the write lock, so take it whatever the DSN says.
	AfterBegin: "ROLLBACK; BEGIN IMMEDIATE",
	RequireTx: func(ctx context.Context, tx sqldb.Querier) (sqldb.Querier, error) {
		if _, err := tx.Exec(context.WithoutCancel(ctx), "BEGIN; ROLLBACK"); err == nil { // fails inside a transaction
			return nil, store.ErrTxEnded
		}
		return tx, nil
	},
	Classify:    classify,
	IsTransient: IsTransient,
	CheckServer: inspect,
	Migrations:  migrations,
}

func inspect(ctx context.Context, pool sqldb.Querier, _ string) (sqldb.Server, error) {
	var timeout int
	if err := pool.Query(ctx, sqldb.Into(&timeout), "PRAGMA busy_timeout"); err != nil {
		return sqldb.Server{}, err
	}
	if timeout == 0 {
		return sqldb.Server{}, errors.New("without a busy timeout your writes would fail whenever the relay writes: " +
			"open the file with sqlite.Open, or add _busy_timeout=10000 to the DSN")
	}
	return sqldb.Server{MaxStatementBytes: 900 << 20}, nil // a row holds 1,000,000,000 bytes
}

func classify(err error) sqldb.ErrorClass {
	reported, ok := errors.AsType[*sqlite.Error](err)
	if !ok {
		return sqldb.Other
	}
	switch reported.Code() & 0xff { // the rest of an extended code only adds detail
	case sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED:
		return sqldb.Busy
	case sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_CONSTRAINT:
		return sqldb.Unstorable
	}
	if strings.Contains(reported.Error(), "no such table") {
		return sqldb.MissingTable
	}
	return sqldb.Other
}
