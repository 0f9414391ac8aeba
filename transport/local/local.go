// Package local is the transport that needs no server: exchanges, queues and dead letters in a SQLite
// file. It loses nothing when a process is killed, and processes on one machine can share the file.
//
//	b, err := bus.New(store, local.New("queues.db"), bus.Config{Service: "orders"})
package local

import (
	"context"
	"errors"
	"time"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/tablequeue"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport"
)

// New returns the transport kept in the file at path, which is created if it is missing. Buses that share
// the returned value wake each other at once; others notice a message within 200 ms.
func New(path string) transport.Transport {
	config := tablequeue.Config{
		Scheme: "local", MaxPollInterval: 200 * time.Millisecond, IsLocalFile: true, IsTransient: sqlite.IsTransient,
		Open: func(ctx context.Context) (*sqldb.DB, func() error, error) { return open(ctx, path) },
	}
	if path == "" {
		config.Err = errors.New("the local transport needs the path of a file")
	}
	return tablequeue.New(config)
}

const schema = `
CREATE TABLE IF NOT EXISTS millbus_local_queues (name TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS millbus_local_temporary_queues (name TEXT PRIMARY KEY, expires_at INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS millbus_local_exchanges (name TEXT PRIMARY KEY, kind TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS millbus_local_bindings (
	exchange TEXT NOT NULL, queue TEXT NOT NULL, kind TEXT NOT NULL, binding_key TEXT NOT NULL,
	PRIMARY KEY (exchange, queue, kind, binding_key)
);
CREATE TABLE IF NOT EXISTS millbus_local_messages (
	seq        INTEGER PRIMARY KEY AUTOINCREMENT,
	queue      TEXT NOT NULL,
	due_at     INTEGER NOT NULL DEFAULT 0, -- the end of its lease, or 0
	claim      INTEGER,
	deliveries INTEGER NOT NULL DEFAULT 0,
	size       INTEGER NOT NULL,
	message_id BLOB NOT NULL,
	headers    BLOB NOT NULL,
	body       BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS millbus_local_messages_queue ON millbus_local_messages (queue, seq);
CREATE INDEX IF NOT EXISTS millbus_local_messages_claim ON millbus_local_messages (claim) WHERE claim IS NOT NULL`

func open(ctx context.Context, path string) (_ *sqldb.DB, closeFile func() error, err error) {
	pool, err := sqlite.Open(path)
	if err != nil {
		return nil, nil, err
	}
	if _, err := pool.ExecContext(ctx, schema); err != nil {
		return nil, nil, errors.Join(err, pool.Close())
	}
	return sqldb.Unwrap(sqlite.New(pool, store.TablePrefix("millbus_local_"))).DB, pool.Close, nil
}
