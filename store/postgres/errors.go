package postgres

import (
	"errors"
	"slices"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/store"
)

// IsTransient reports whether the same work may succeed if it is tried again: after a deadlock, a
// serialization failure, a timeout on the server, a lack of resources, a lost connection or a failover.
func IsTransient(err error) bool {
	_, isConnectError := errors.AsType[*pgconn.ConnectError](err)
	state := getSQLState(err)
	return isConnectError || sqldb.IsConnectionError(err) || errors.Is(err, pgconn.ErrConnClosed) || errors.Is(err, store.ErrConflict) ||
		pgerrcode.IsConnectionException(state) || pgerrcode.IsTransactionRollback(state) ||
		pgerrcode.IsInsufficientResources(state) || pgerrcode.IsOperatorIntervention(state) ||
		slices.Contains(transientStates, state)
}

// transactionTimeout is newer than the pgerrcode package.
const transactionTimeout = "25P04"

var transientStates = []string{
	pgerrcode.LockNotAvailable, pgerrcode.ReadOnlySQLTransaction, pgerrcode.IdleInTransactionSessionTimeout, transactionTimeout,
}

func classify(err error) sqldb.ErrorClass {
	switch state := getSQLState(err); {
	case state == pgerrcode.UndefinedTable:
		return sqldb.MissingTable
	case state == pgerrcode.ReadOnlySQLTransaction:
		return sqldb.ReadOnly
	case state == pgerrcode.SerializationFailure:
		return sqldb.Conflict
	case pgerrcode.IsDataException(state), pgerrcode.IsIntegrityConstraintViolation(state), pgerrcode.IsProgramLimitExceeded(state):
		return sqldb.Unstorable
	}
	return sqldb.Other
}

// getSQLState returns "" for an error that did not come from the server.
func getSQLState(err error) string {
	if reported, ok := errors.AsType[*pgconn.PgError](err); ok {
		return reported.Code
	}
	return ""
}
