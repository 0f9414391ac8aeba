package deadletter

import (
	"context"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/transport"
)

// MoveTo transfers every letter to another listener. If that listener has a deadLetterQueue, they go there through
// its service's outbox.
func (t Table) MoveTo(ctx context.Context, to Table, deadLetterQueue string) error {
	if deadLetterQueue != "" {
		return t.moveToQueue(ctx, to, deadLetterQueue)
	}
	for {
		var seqs []int64
		err := t.DB.TransactWithIndexHints(ctx, func(ctx context.Context, tx sqldb.Querier) error {
			err := tx.Query(ctx, sqldb.Column(&seqs),
				t.DB.SQL("SELECT seq FROM {dead_letters} WHERE service = ? AND listener = ? ORDER BY seq LIMIT 500"), t.Service, t.Listener)
			if err != nil || len(seqs) == 0 {
				return err
			}
			inList, args := t.DB.Dialect().InList(seqs)
			_, err = tx.Exec(ctx, t.DB.SQL("UPDATE {dead_letters} {index:primary} SET service = ?, listener = ? WHERE service = ? AND listener = ? AND seq "+inList),
				append([]any{to.Service, to.Listener, t.Service, t.Listener}, args...)...)
			return err
		})
		if err != nil || len(seqs) == 0 {
			return err
		}
	}
}

func (t Table) moveToQueue(ctx context.Context, to Table, deadLetterQueue string) error {
	return t.queueTable().Browse(ctx, func(page []contracts.Envelope) (remove []int, err error) {
		messages := make([]transport.Outgoing, len(page))
		for i, envelope := range page {
			// A replay from a queue goes to the letter's origin.
			letter := FromEnvelope(envelope)
			scheme, _ := text.ParseQueueURI(letter.Origin)
			letter.Origin = FormatQueueURI(scheme, to.Listener)
			messages[i] = transport.Outgoing{Envelope: letter.ToEnvelope(), To: transport.Destination{Queue: deadLetterQueue}}
			remove = append(remove, i)
		}
		err = t.DB.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error {
			return outboxdb.NewWriter(t.DB, to.Service).Add(ctx, tx, messages...)
		})
		if err != nil {
			return nil, err
		}
		return remove, nil
	})
}
