// Package mysql stores Millbus's tables in MySQL 8 and later, or MariaDB 10.6 and later. Importing it
// registers the driver "mysql". Any pool on that driver works, with any ordinary DSN.
//
//	db, err := mysql.Open("shop:secret@tcp(localhost:3306)/shop")
//	b, err := bus.New(mysql.New(db), broker, bus.Config{Service: "orders"})
package mysql

import (
	"cmp"
	"context"
	"database/sql"
	"embed"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/store"
)

// Open returns a pool for a DSN. Unlike one from sql.Open, it has up to 32 connections, keeps each until it
// has been unused for 5 s, stops connecting after 10 s, and has the driver fill in arguments, which avoids two
// round trips for each statement. It does no I/O.
func Open(dsn string) (*sqlx.DB, error) {
	config, err := mysql.ParseDSN(dsn)
	if err != nil {
		return nil, errors.New("the MySQL DSN is not like user:password@tcp(host:3306)/name?parameter=value")
	}
	config.Timeout = cmp.Or(config.Timeout, 10*time.Second)
	// That is safe in the driver's own character set, but not in every other.
	if !strings.Contains(dsn, "interpolateParams=") && !strings.Contains(dsn, "charset=") && config.Collation == "" {
		config.InterpolateParams = true
	}
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, err
	}
	return sqldb.SizePool(sqlx.NewDb(sql.OpenDB(connector), "mysql")), nil
}

// New returns a store whose transactions are *sqlx.Tx.
func New(db *sqlx.DB, options ...store.Option) *store.Store[*sqlx.Tx] {
	return store.New(dialect, sqldb.NewSQLXDriver(db, dialect), options...)
}

// NewSQL returns a store whose transactions are *sql.Tx.
func NewSQL(db *sql.DB, options ...store.Option) *store.Store[*sql.Tx] {
	return store.New(dialect, sqldb.NewSQLDriver(db, dialect), options...)
}

// The server's error numbers.
const (
	tooManyConnections        = 1040
	serverShutdown            = 1053
	noSuchTable               = 1146
	packetTooLarge            = 1153
	lockWaitTimeout           = 1205
	deadlock                  = 1213
	noSuchSavepoint           = 1305
	optionPreventsStatement   = 1290
	readOnlyTransaction       = 1792
	readOnlyMode              = 1836
	connectionKilledOnMariaDB = 1927
	clientInteractionTimeout  = 4031
	dataTooLong               = 1406
	checkViolated             = 3819
	checkViolatedOnMariaDB    = 4025
	recordChangedOnMariaDB    = 1020
)

// IsTransient reports whether the same work may succeed if it is tried again: after a deadlock, a lock
// timeout, a lack of connections, a lost connection or a failover.
func IsTransient(err error) bool {
	return sqldb.IsConnectionError(err) || errors.Is(err, mysql.ErrInvalidConn) || classify(err) == sqldb.ReadOnly ||
		hasNumber(err, deadlock, lockWaitTimeout, tooManyConnections, serverShutdown, recordChangedOnMariaDB, connectionKilledOnMariaDB, clientInteractionTimeout)
}

//go:embed migrations
var migrations embed.FS

// A lock's name is server-wide, and holds 64 characters.
const schemaLock = "LEFT(CONCAT('millbus.', COALESCE(DATABASE(), '')), 64)"

var dialect = sqldb.Dialect{
	Placeholders: sqlx.QUESTION,
	Quote:        "`",
	Macros: map[string]string{
		"{now}":          "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
		"{locking_read}": "FOR UPDATE",
		// Unlike ON DUPLICATE KEY UPDATE, this counts rows the same way under clientFoundRows.
		"{insert_ignore}":          "INSERT IGNORE INTO",
		"{on_conflict_do_nothing}": "",
		"{on_conflict_update}":     "ON DUPLICATE KEY UPDATE",
		// A scan, which the planner prefers on a small table, would wait for every uncommitted insert.
		"{index:primary}":  "FORCE INDEX (PRIMARY)",
		"{index:due}":      "FORCE INDEX (due)",
		"{index:id}":       "FORCE INDEX (id)",
		"{index:key_hash}": "FORCE INDEX (line)",
		"{index:queue}":    "FORCE INDEX (queue)",
		"{index:leased}":   "FORCE INDEX (leased)",
		"{unnest_ids}":     "JSON_TABLE(?, '$[*]' COLUMNS (n BIGINT PATH '$')) AS numbers",
	},
	InList: sqldb.InList,
	// Given a list of most of a table's keys, a DELETE scans the table whatever the hint.
	DeleteBySeq: func(table string, seqs []int64) sqldb.Statement {
		return sqldb.Statement{Query: "DELETE t FROM {unnest_ids} STRAIGHT_JOIN " + table + " AS t {index:primary} WHERE seq = n", Args: []any{"[" + sqldb.JoinNumbers(seqs) + "]"}}
	},
	DeleteFirst: func(table, where, orderBy string, limit int) string {
		return fmt.Sprintf("DELETE FROM %s WHERE %s ORDER BY %s LIMIT %d", table, where, orderBy, limit)
	},
	OnConflictDoNothing: func(quotedKey []string) string {
		return fmt.Sprintf("ON DUPLICATE KEY UPDATE %s = %[1]s", quotedKey[0])
	},
	GapLocks:             true,
	CommitIgnoresContext: true,
	// A deadlock rolls the whole transaction back, and a later COMMIT succeeds. The savepoint tells.
	AfterBegin: "SAVEPOINT millbus",
	CheckOpen: func(ctx context.Context, _ *sql.Conn, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "RELEASE SAVEPOINT millbus")
		return explainLostSavepoint(err)
	},
	RequireTx: func(ctx context.Context, tx sqldb.Querier) (sqldb.Querier, error) {
		_, err := tx.Exec(ctx, "SAVEPOINT millbus_probe")
		if err == nil {
			_, err = tx.Exec(ctx, "RELEASE SAVEPOINT millbus_probe")
		}
		return tx, explainLostSavepoint(err)
	},
	Classify:     classify,
	IsTransient:  IsTransient,
	CheckServer:  inspect,
	Migrations:   migrations,
	LockSchema:   "DO GET_LOCK(" + schemaLock + ", 86400);\n",
	UnlockSchema: "DO RELEASE_LOCK(" + schemaLock + ")",
}

func inspect(ctx context.Context, pool sqldb.Querier, _ string) (server sqldb.Server, err error) {
	const driverLimit = 64 << 20
	var packetBytes int
	var autocommit, logsStatements bool
	err = pool.Query(ctx, sqldb.Into(&packetBytes, &server.Schema, &autocommit, &logsStatements),
		"SELECT @@max_allowed_packet, COALESCE(DATABASE(), ''), @@autocommit + 0, @@log_bin AND @@sql_log_bin AND @@binlog_format = 'STATEMENT'")
	server.MaxStatementBytes = min(packetBytes, driverLimit) / 2 // escaping can double the data
	switch {
	case err != nil:
		return server, err
	case !autocommit:
		return server, errors.New("autocommit is 0, so each query would leave a transaction open: add autocommit=1 to the DSN")
	case logsStatements:
		return server, errors.New("binlog_format is STATEMENT, which refuses writes at READ COMMITTED: set it to ROW or MIXED")
	}
	return server, nil
}

func explainLostSavepoint(err error) error {
	if hasNumber(err, noSuchSavepoint) {
		return store.ErrTxEnded
	}
	return err
}

func classify(err error) sqldb.ErrorClass {
	switch {
	case hasNumber(err, noSuchTable):
		return sqldb.MissingTable
	case hasNumber(err, optionPreventsStatement, readOnlyTransaction, readOnlyMode):
		return sqldb.ReadOnly
	case hasNumber(err, recordChangedOnMariaDB):
		return sqldb.Conflict
	case errors.Is(err, mysql.ErrPktTooLarge),
		hasNumber(err, packetTooLarge, dataTooLong, checkViolated, checkViolatedOnMariaDB):
		return sqldb.Unstorable
	}
	return sqldb.Other
}

func hasNumber(err error, numbers ...uint16) bool {
	reported, ok := errors.AsType[*mysql.MySQLError](err)
	return ok && slices.Contains(numbers, reported.Number)
}
