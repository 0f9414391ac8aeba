// Package outboxdb writes the outbox table in the caller's transaction, and runs the relay that empties it.
// Package outbox has the operator's view of the same table.
package outboxdb

import (
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/outbox"
)

// Table is one service's part of the outbox table.
type Table struct {
	db      *sqldb.DB
	service string
}

// New returns the outbox of a service.
func New(db *sqldb.DB, service string) *Table { return &Table{db, service} }

const isWaiting = "hold = '" + string(outbox.Waiting) + "'"
