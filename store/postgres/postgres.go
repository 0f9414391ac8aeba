// Package postgres stores Millbus's tables in PostgreSQL, through pgx. Any pool on that driver works;
// importing this package registers it as "pgx".
//
//	db, err := postgres.Open("postgres://localhost/shop")
//	b, err := bus.New(postgres.New(db), broker, bus.Config{Service: "orders"})
package postgres

import (
	"context"
	"database/sql"
	"embed"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/store"
)

// New returns a store whose transactions are *sqlx.Tx.
func New(db *sqlx.DB, options ...store.Option) *store.Store[*sqlx.Tx] {
	return store.New(dialect, sqldb.NewSQLXDriver(db, dialect), options...)
}

// NewSQL returns a store whose transactions are *sql.Tx.
func NewSQL(db *sql.DB, options ...store.Option) *store.Store[*sql.Tx] {
	return store.New(dialect, sqldb.NewSQLDriver(db, dialect), options...)
}

// NewPgx returns a store whose transactions are pgx.Tx.
func NewPgx(pool *pgxpool.Pool, options ...store.Option) *store.Store[pgx.Tx] {
	return store.New(dialect, pgxDriver{pool}, options...)
}

//go:embed migrations
var migrations embed.FS

const serverStartTime = "(date_part('epoch', pg_postmaster_start_time()) * 1000000)::bigint"

var dialect = sqldb.Dialect{
	Placeholders: sqlx.DOLLAR,
	Quote:        `"`,
	Macros: map[string]string{
		"{now}":             "(date_part('epoch', statement_timestamp()) * 1000000)::bigint",
		"{unnest_ids}":      "unnest(translate(?::text, '[]', '{}')::bigint[]) AS numbers (n)",
		"{equals_n}":        "BETWEEN n AND n", // after "=", the planner may take the order from another index
		"{seq_below}":       "(line, seq) < (n, ?)",
		"{limit}":           "LIMIT (SELECT",
		"{integer}":         "?::bigint",
		"{end_limit}":       ")",
		"{in_subquery}":     "= ANY (ARRAY",
		"{end_in_subquery}": ")",
		"{guard_session}": "AND (SELECT set_config('idle_in_transaction_session_timeout', '5s', true) || set_config('enable_seqscan', 'off', true) || " +
			"set_config('enable_bitmapscan', 'off', true) || set_config('jit', 'off', true)) IS NOT NULL",
		"{async_commit}": "AND (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL",
	},
	InList: func(numbers []int64) (string, []any) {
		return "= ANY (?::bigint[])", []any{"{" + sqldb.JoinNumbers(numbers) + "}"}
	},
	DeleteFirst: func(table, where, orderBy string, limit int) string {
		return fmt.Sprintf("DELETE FROM %s WHERE ctid = ANY (ARRAY(SELECT ctid FROM %[1]s WHERE %s ORDER BY %s LIMIT %d {skip_locked}))",
			table, where, orderBy, limit)
	},
	OnConflictDoNothing: sqldb.OnConflictDoNothing,
	UpdateReturning:     true,
	WritableCTE:         true,
	Arrays:              true,
	CheckOpen:           checkOpenOnSQL,
	RequireTx:           requireTx,
	SelectUsesSnapshot:  "SELECT current_setting('transaction_isolation') IN ('repeatable read', 'serializable')",
	GetSocket:           getSocket,
	// A queue's statistics are always out of date, and a plan that sorts the whole backlog for each batch
	// is a hundred times slower. A disabled step looks costly enough to start the JIT compiler.
	// The timeout frees the rows that a frozen process has locked.
	UseIndexes: "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off; " +
		"SET LOCAL jit = off; SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL idle_in_transaction_session_timeout = '10s'",
	LimitLockWait: "SET LOCAL lock_timeout = '100ms'",
	Classify:      classify,
	IsTransient:   IsTransient,
	CheckServer:   inspect,
	Migrations:    migrations,
	ScanFloor: &sqldb.ScanFloorSQL{
		SelectSequence: "SELECT COALESCE(CASE WHEN has_sequence_privilege(s, 'SELECT, USAGE') THEN pg_sequence_last_value(s::regclass) END, 0), " +
			serverStartTime + " FROM pg_get_serial_sequence(?, 'seq') AS s",
		// A statement takes this lock before its first seq, and any account can see it. A prepared transaction has no pid.
		SelectWriters: "SELECT CASE WHEN pid IS NULL THEN '' ELSE virtualtransaction END FROM pg_locks WHERE mode = 'RowExclusiveLock' " +
			"AND relation = to_regclass(?) AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
		Guard: "(SELECT CASE WHEN " + serverStartTime + " = ? THEN ?::bigint ELSE 0 END)",
	},
	Notifications: &sqldb.Notifications{Send: "SELECT pg_notify('" + notificationChannel + "', payload) FROM unnest(?::text[]) AS payload", Listen: listen},
	// The lock belongs to the transaction, so it works through PgBouncer. The key spells "millbus".
	LockSchema: "SELECT pg_advisory_xact_lock(x'6d696c6c627573'::bigint);\n",
}

func inspect(ctx context.Context, pool sqldb.Querier, schemaTable string) (sqldb.Server, error) {
	// A message to the server holds 1 GiB, and the simple protocol doubles binary data.
	server := sqldb.Server{MaxStatementBytes: 500 << 20}
	err := pool.Query(ctx, sqldb.Into(&server.Schema, &server.NeedsExplicitIsolation), `SELECT
		COALESCE((SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace WHERE pg_class.oid = to_regclass($1)), current_schema(), ''),
		current_setting('default_transaction_isolation') IN ('repeatable read', 'serializable')`, schemaTable)
	if lookup, ok := errors.AsType[*net.DNSError](err); ok && strings.Contains(lookup.Name, "@") {
		return server, errBadDSN // the host name starts with the end of a password
	}
	return server, err
}
