package tablequeue

import (
	"context"
	"fmt"
	"time"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// listenerLifetime is how long after its last renewal a queue still counts as having a listener.
const listenerLifetime = 3 * listenerRenewalInterval

// manager is a client that implements [transport.QueueManager].
type manager struct{ *client }

func (m manager) ListQueues(ctx context.Context) (queues []transport.QueueInfo, err error) {
	db, err := m.getDatabase(ctx)
	if err != nil {
		return nil, err
	}
	exchanges := map[string][]string{}
	err = db.Read(ctx, func(row sqldb.Row) error {
		var queue, exchange string
		err := row.Scan(&queue, &exchange)
		exchanges[queue] = append(exchanges[queue], exchange)
		return err
	}, db.SQL("SELECT DISTINCT queue, exchange FROM {bindings} ORDER BY queue, exchange"))
	if err != nil {
		return nil, err
	}
	err = db.Read(ctx, func(row sqldb.Row) error {
		var info transport.QueueInfo
		var listenedAt int64
		err := row.Scan(&info.Name, &listenedAt, &info.HasListener, &info.MessageCount)
		if listenedAt != 0 {
			info.ListenedAt = time.UnixMicro(listenedAt).UTC()
		}
		info.Exchanges = append([]string{}, exchanges[info.Name]...)
		queues = append(queues, info)
		return err
	}, db.SQL("SELECT name, listened_at, listened_at > {now} - ?, (SELECT COUNT(*) FROM {messages} WHERE queue = name) FROM {queues} "+
		"WHERE name NOT IN (SELECT t.name FROM {temporary_queues} AS t) ORDER BY name"), listenerLifetime.Microseconds())
	return queues, err
}

// RemoveQueue unbinds the queue first, and deletes its row last, so that after an error it can be called again.
func (m manager) RemoveQueue(ctx context.Context, name string) (messageCount int, err error) {
	db, err := m.getDatabase(ctx)
	if err != nil {
		return 0, err
	}
	var hasListener []bool
	err = db.Read(ctx, sqldb.Column(&hasListener), db.SQL("SELECT listened_at > {now} - ? FROM {queues} WHERE name = ?"), listenerLifetime.Microseconds(), name)
	switch {
	case err != nil:
		return 0, err
	case len(hasListener) == 0:
		return 0, fmt.Errorf("queue %q does not exist", name)
	case hasListener[0]:
		return 0, fmt.Errorf("queue %q had a listener within the last %v; stop any that runs, and try again after that time", name, listenerLifetime)
	}
	if _, err := db.Exec(ctx, db.SQL("DELETE FROM {bindings} WHERE queue = ?"), name); err != nil {
		return 0, err
	}
	const batchSize = 1000
	for deletedCount := int64(batchSize); deletedCount == batchSize; messageCount += int(deletedCount) {
		if deletedCount, err = db.Exec(ctx, db.SQL(db.Dialect().DeleteFirst("{messages}", "queue = ?", "seq", batchSize)), name); err != nil {
			return messageCount, err
		}
	}
	_, err = db.Exec(ctx, db.SQL("DELETE FROM {queues} WHERE name = ?"), name)
	return messageCount, err
}
