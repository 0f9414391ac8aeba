package outbox

import (
	"context"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/stored"
)

// Scheduled is [Outbox.Pending] for the messages that are not due yet.
func (o *Outbox) Scheduled(ctx context.Context, after int64, limit int) ([]Message, error) {
	return o.readPage(ctx, stored.ListScheduled(o.db, o.service, "seq"), after, limit)
}

// CountScheduled returns how many messages are scheduled.
func (o *Outbox) CountScheduled(ctx context.Context) (count int, err error) {
	err = o.db.Read(ctx, sqldb.Into(&count), o.db.SQL("SELECT COUNT(*) FROM {scheduled} WHERE service = ?"), o.service)
	return count, err
}

// SendNow makes scheduled messages due, and returns how many it found.
func (o *Outbox) SendNow(ctx context.Context, seqs ...int64) (int, error) {
	return o.updateServiceRows(ctx, "UPDATE {scheduled} {index:primary} SET due_at = {now} WHERE TRUE", seqs)
}

// Unschedule deletes scheduled messages, and returns how many it found.
func (o *Outbox) Unschedule(ctx context.Context, seqs ...int64) (int, error) {
	return o.deleteServiceRows(ctx, "{scheduled}", "TRUE", seqs)
}
