package rows

import (
	"bytes"
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// QueueTable is a queue of messages in a table that also has the columns seq and size.
type QueueTable struct {
	DB    *sqldb.DB
	Table string
	Where string
	Args  []any
}

// Depth returns the number of messages.
func (s QueueTable) Depth(ctx context.Context) (depth int, err error) {
	err = s.DB.Read(ctx, sqldb.Into(&depth), s.DB.SQL("SELECT COUNT(*) FROM "+s.Table+" WHERE "+s.Where), s.Args...)
	return depth, err
}

// Browse shows visit the messages that were there at the call, oldest first.
func (s QueueTable) Browse(ctx context.Context, visit transport.Visitor) error {
	from := " FROM " + s.Table + " WHERE " + s.Where
	var last int64
	if err := s.DB.Read(ctx, sqldb.Into(&last), s.DB.SQL("SELECT COALESCE(MAX(seq), 0)"+from), s.Args...); err != nil {
		return err
	}
	for after := int64(0); ; {
		var seqs []int64
		next := LimitByBytes("SELECT seq, size"+from+" AND seq > ? AND seq <= ? ORDER BY seq LIMIT 500", "seq", BatchBytes)
		err := s.DB.Read(ctx, sqldb.Column(&seqs), s.DB.SQL(next+" ORDER BY seq"), s.appendArgs(after, last)...)
		if err != nil || len(seqs) == 0 {
			return err
		}
		if err := s.visitPage(ctx, after, seqs[len(seqs)-1], visit); err != nil {
			return err
		}
		after = seqs[len(seqs)-1]
	}
}

func (s QueueTable) visitPage(ctx context.Context, after, through int64, visit transport.Visitor) error {
	var seqs []int64
	var page []contracts.Envelope
	var seq int64
	scan := Scanner(&seq)
	err := s.DB.Read(ctx, func(row sqldb.Row) error {
		envelope, err := scan(row)
		seqs, page = append(seqs, seq), append(page, envelope)
		return err
	}, s.selectRows("seq > ? AND seq <= ? ORDER BY seq"), s.appendArgs(after, through)...)
	if err != nil {
		return err
	}
	remove, visitErr := visit(page)
	if len(remove) == 0 {
		return visitErr
	}
	removed := make(map[int64]contracts.Envelope, len(remove))
	for _, index := range remove {
		removed[seqs[index]] = page[index]
	}
	// What visit has acted on must be deleted, even if the caller has cancelled meanwhile.
	return cmp.Or(s.deleteUnchanged(context.WithoutCancel(ctx), removed), visitErr)
}

// deleteUnchanged deletes the rows that still hold the messages, by seq, that were read from them. After a failover
// or a restore, a seq may belong to another message.
func (s QueueTable) deleteUnchanged(ctx context.Context, messages map[int64]contracts.Envelope) error {
	return s.DB.TransactWithIndexHints(ctx, func(ctx context.Context, tx sqldb.Querier) error {
		var unchanged []int64
		var seq int64
		scan := Scanner(&seq)
		inList, args := s.DB.Dialect().InList(slices.Sorted(maps.Keys(messages)))
		err := tx.Query(ctx, func(row sqldb.Row) error {
			stored, err := scan(row)
			expected := messages[seq]
			if stored.ID == expected.ID && maps.Equal(stored.Headers, expected.Headers) && bytes.Equal(stored.Body, expected.Body) {
				unchanged = append(unchanged, seq)
			}
			return err
		}, s.selectRows("seq "+inList), s.appendArgs(args...)...)
		if err != nil {
			return err
		}
		_, err = s.DB.Delete(ctx, tx, s.Table, unchanged, s.Where, s.Args...)
		return err
	})
}

func (s QueueTable) selectRows(condition string) string {
	return s.DB.SQL("SELECT seq, message_id, headers, body FROM " + s.Table + " WHERE " + s.Where + " AND " + condition)
}

func (s QueueTable) appendArgs(more ...any) []any {
	return append(s.Args[:len(s.Args):len(s.Args)], more...)
}
