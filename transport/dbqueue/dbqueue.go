// Package dbqueue is the transport that needs no broker: its exchanges and queues are tables in PostgreSQL, MySQL or
// SQLite. Every replica consumes, also from an ordered queue.
//
//	s := postgres.New(db)
//	b, err := bus.New(s, dbqueue.New(s), bus.Config{Service: "shop"})
package dbqueue

import (
	"context"
	"errors"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/tablequeue"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/transport"
)

// New returns the transport whose queues are in s. On a bus with the same store, Publish writes to the queues in the
// caller's transaction, and a handler's transaction removes its message. Any other bus uses them as it would a broker.
func New[Tx any](s *store.Store[Tx]) transport.Transport {
	if s == nil {
		return tablequeue.New(tablequeue.Config{Err: errors.New("the store given to dbqueue.New is nil")})
	}
	db := sqldb.Unwrap(s).DB
	return tablequeue.New(tablequeue.Config{
		Scheme: tablequeue.DatabaseScheme, DB: db, IsTransient: db.Dialect().IsTransient, Err: db.Validate(),
		Open: func(ctx context.Context) (*sqldb.DB, func() error, error) { return db, nil, db.Prepare(ctx) },
	})
}
