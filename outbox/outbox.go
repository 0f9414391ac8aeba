// Package outbox shows the messages that are committed but not yet confirmed by the broker, and resolves those
// that are held or scheduled:
//
//	backlog, err := b.Outbox().Backlog(ctx)
package outbox

import (
	"github.com/millbus/millbus/internal/sqldb"
)

// Outbox is one service's part of the outbox table.
type Outbox struct {
	db      *sqldb.DB
	service string
}

// New returns the outbox of a service. Programs get theirs from a bus.
func New(db *sqldb.DB, service string) *Outbox { return &Outbox{db, service} }
