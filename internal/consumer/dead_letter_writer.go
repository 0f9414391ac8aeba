package consumer

import (
	"context"
	"errors"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// DeadLetterWriter stores one listener's dead letters for a bus with a database.
type DeadLetterWriter struct {
	DB     *sqldb.DB
	Inbox  *inboxdb.Writer
	Outbox *outboxdb.Writer
	// Table is nil if the letters go through the outbox to Destination.
	Table       *deadletter.Table
	Destination transport.Destination
	// Send sends a letter that the database cannot hold straight to the broker.
	Send func(context.Context, ...transport.Outgoing) error
	// NotifyCommitted wakes the relay.
	NotifyCommitted func()
}

// Move replaces a message's inbox row, if it has one, with its letter. It reports false if the id is meanwhile
// processed or parked elsewhere.
func (w *DeadLetterWriter) Move(ctx context.Context, entry inboxdb.Entry, letter deadletter.Letter) (moved bool, err error) {
	envelope := letter.ToEnvelope()
	transact := func(write func(context.Context, sqldb.Querier, contracts.Envelope) error) error {
		return w.DB.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) (err error) {
			if moved, err = w.Inbox.Remove(ctx, tx, entry); err != nil || !moved {
				return err
			}
			return write(ctx, tx, envelope)
		})
	}
	defer w.NotifyCommitted()
	err = transact(w.insert)
	switch {
	case !errors.Is(err, sqldb.ErrUnstorable):
		return moved, err
	case entry.IsLeased():
		err = transact(w.send) // the row stays locked meanwhile, so that an immediate replay does not find it
		return moved, err
	}
	return true, w.send(ctx, nil, envelope)
}

// MoveInTx is [DeadLetterWriter.Move] in the transaction of a dead-letter hook. Call NotifyCommitted after its commit.
func (w *DeadLetterWriter) MoveInTx(ctx context.Context, tx sqldb.Querier, entry inboxdb.Entry, letter deadletter.Letter) (bool, error) {
	removed, err := w.Inbox.Remove(ctx, tx, entry)
	if err != nil || !removed {
		return false, err
	}
	return true, w.insert(ctx, tx, letter.ToEnvelope())
}

// Add stores a letter whose id belongs to another message in the inbox.
func (w *DeadLetterWriter) Add(ctx context.Context, letter deadletter.Letter) error {
	envelope := letter.ToEnvelope()
	defer w.NotifyCommitted()
	err := w.DB.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) error { return w.insert(ctx, q, envelope) })
	if errors.Is(err, sqldb.ErrUnstorable) {
		return w.send(ctx, nil, envelope)
	}
	return err
}

func (w *DeadLetterWriter) insert(ctx context.Context, tx sqldb.Querier, envelope contracts.Envelope) error {
	if w.Table != nil {
		return w.Table.Add(ctx, tx, envelope)
	}
	return w.Outbox.Add(ctx, tx, transport.Outgoing{Envelope: envelope, To: w.Destination})
}

func (w *DeadLetterWriter) send(ctx context.Context, _ sqldb.Querier, envelope contracts.Envelope) error {
	return w.Send(ctx, transport.Outgoing{Envelope: envelope, To: w.Destination})
}
