package sqldb

import (
	"context"
	"database/sql"
	"io"
	"io/fs"
)

// Dialect holds what differs between databases. Each query is written once, by the package that owns
// its table, with "?" for arguments and {macros} for the rest; see [DB.SQL].
type Dialect struct {
	// Placeholders is one of sqlx's bind types.
	Placeholders int
	// Quote surrounds identifiers.
	Quote string
	// Macros replaces entries of defaultMacros.
	Macros map[string]string
	// InList returns a predicate, such as "IN (1,2)", and its arguments.
	InList func(numbers []int64) (string, []any)
	// DeleteBySeq, if any, starts [DB.Delete]'s statement, up to the end of a condition on seq.
	DeleteBySeq func(table string, seqs []int64) Statement
	// DeleteFirst returns a statement that deletes up to limit rows, without waiting for other rows.
	DeleteFirst func(table, where, orderBy string, limit int) string
	// OnConflictDoNothing ends an INSERT into a user's table, so that it does nothing if the key exists and
	// still reports any other error.
	OnConflictDoNothing func(quotedKey []string) string
	// UpdateReturning is set if an UPDATE can return rows.
	UpdateReturning bool
	// WritableCTE is set if a WITH clause can hold an INSERT.
	WritableCTE bool
	// Arrays is set if an argument can be a slice, which unnest turns into rows.
	Arrays bool
	// SingleWriter is set if only one transaction can write at a time.
	SingleWriter bool
	// GapLocks is set if a statement at the default isolation can block inserts of other rows.
	GapLocks bool
	// CommitIgnoresContext is set if the driver ignores the context of a commit or a rollback.
	CommitIgnoresContext bool

	// AfterBegin, if any, is the first statement of each transaction that is passed to a callback.
	AfterBegin string
	// CheckOpen, if any, returns an error if the server has already ended tx.
	CheckOpen func(ctx context.Context, conn *sql.Conn, tx *sql.Tx) error
	// RequireTx is [DB.RequireTx].
	RequireTx func(ctx context.Context, tx Querier) (Querier, error)
	// GetSocket, if any, returns the network connection of a database/sql driver's connection, or nil.
	GetSocket func(driverConn any) io.Closer
	// SelectUsesSnapshot, if any, selects whether its transaction cannot see or lock rows that were committed after it began.
	SelectUsesSnapshot string
	// UseIndexes, if any, makes the rest of a transaction use indexes, whatever the statistics say.
	UseIndexes string
	// LimitLockWait, if any, makes the rest of a transaction give up on a lock sooner than the server detects a deadlock.
	LimitLockWait string
	// Classify returns the class of a driver's error.
	Classify func(error) ErrorClass
	// IsTransient is that of the store's package.
	IsTransient func(error) bool
	// CheckServer checks the server's settings. schemaTable is the quoted, unqualified name of the table {schema}.
	CheckServer func(ctx context.Context, pool Querier, schemaTable string) (Server, error)

	// ScanFloor is set if the deleted rows of a queue slow its scans while any snapshot is open.
	ScanFloor *ScanFloorSQL
	// Notifications is set if one connection can wake another.
	Notifications *Notifications

	// Migrations holds files named like 001_init.sql, in a directory named migrations.
	Migrations fs.FS
	// LockSchema and UnlockSchema, if any, run first and last in the transaction that migrates.
	LockSchema, UnlockSchema string
}

// ScanFloorSQL holds the queries that show below which seq no row of a table can appear any more.
type ScanFloorSQL struct {
	// SelectSequence takes a table's name, and selects the last seq that was handed out, or 0, and the server's start time.
	SelectSequence string
	// SelectWriters takes a table's name, and selects an identifier for each open transaction that has written to it.
	// The identifier is empty for one that cannot be followed.
	SelectWriters string
	// Guard takes a server's start time and a number. It is that number on that server, and otherwise 0.
	Guard string
}

// Notifications carries short texts between the processes on one database.
type Notifications struct {
	// Send takes a []string.
	Send string
	// Listen calls onReady and then onPayload for each text, on a connection of its own, until that fails or ctx ends.
	// It returns [errors.ErrUnsupported] if the pool cannot give such a connection.
	Listen func(ctx context.Context, pool Pool, onReady func(), onPayload func(string)) error
}

// ErrorClass is a kind of database error that Millbus acts on.
type ErrorClass int

// The kinds of error that a dialect distinguishes.
const (
	Other        ErrorClass = iota
	Busy                    // another connection holds the one write lock
	MissingTable            // the table does not exist
	Unstorable              // the data itself is refused
	ReadOnly                // the server or the transaction accepts no writes
	Conflict                // a row changed after the transaction's snapshot
)
