package tablequeue

import (
	"context"
	"errors"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

// renewTemporaryQueue declares the queue again too, since it may have expired while its process was frozen.
func renewTemporaryQueue(ctx context.Context, db *sqldb.DB, name string) error {
	lifetime := transport.TemporaryQueueLifetime.Microseconds()
	updatedCount, err := db.Exec(ctx, db.SQL("UPDATE {temporary_queues} SET expires_at = {now} + ? WHERE name = ?"), lifetime, name)
	if err != nil || updatedCount > 0 {
		return err
	}
	if _, err := db.Exec(ctx, db.SQL("{insert_ignore} {temporary_queues} (name, expires_at) VALUES (?, {now} + ?) {on_conflict_do_nothing}"), name, lifetime); err != nil {
		return err
	}
	return declareQueues(ctx, db, transport.Queue{Name: name})
}

// removeExpiredQueues removes the temporary queues of processes that crashed.
func removeExpiredQueues(ctx context.Context, db *sqldb.DB) error {
	var names []string
	err := db.Read(ctx, sqldb.Column(&names), db.SQL("SELECT name FROM {temporary_queues} WHERE expires_at < {now}"))
	for _, name := range names {
		err = errors.Join(err, removeTemporaryQueue(ctx, db, name))
	}
	return err
}

func (c *client) RemoveTemporaryQueue(ctx context.Context, name string) error {
	db, err := c.getDatabase(ctx)
	if err != nil {
		return err
	}
	return removeTemporaryQueue(ctx, db, name)
}

// removeTemporaryQueue deletes the queue's row first, so that senders stop routing to it.
func removeTemporaryQueue(ctx context.Context, db *sqldb.DB, name string) error {
	for _, statement := range []string{"DELETE FROM {queues} WHERE name = ?", "DELETE FROM {messages} WHERE queue = ?", "DELETE FROM {temporary_queues} WHERE name = ?"} {
		if _, err := db.Exec(ctx, db.SQL(statement), name); err != nil {
			return err
		}
	}
	return nil
}

// startTemporaryRenewal keeps a temporary queue, and removes expired ones, until stop is called.
func startTemporaryRenewal(ctx context.Context, db *sqldb.DB, name string) (stop func()) {
	return wake.StartRenewal(ctx, transport.TemporaryQueueLifetime, func(ctx context.Context) {
		if renewTemporaryQueue(ctx, db, name) == nil { // the source reports an outage
			_ = removeExpiredQueues(ctx, db)
		}
	})
}
