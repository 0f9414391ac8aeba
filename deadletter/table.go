package deadletter

import (
	"context"
	"log/slog"
	"slices"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// Table is one listener's part of the dead-letter table.
type Table struct {
	DB       *sqldb.DB
	Service  string
	Listener string // the name of its queue
}

// NewTableQueue returns the dead letters in a table. Replays and discards are logged to log.
func NewTableQueue(table Table, log *slog.Logger) *Queue { return &Queue{backend: table, log: log} }

// Add inserts a sealed letter through tx.
func (t Table) Add(ctx context.Context, tx sqldb.Querier, sealed contracts.Envelope) error {
	size := rows.Size(sealed)
	if err := t.DB.CheckSize(size); err != nil {
		return err
	}
	_, err := tx.Exec(ctx, t.DB.SQL("INSERT INTO {dead_letters} (service, listener, size, message_id, headers, body) "+
		"VALUES (?, ?, ?, ?, ?, ?)"), rows.Values([]any{t.Service, t.Listener, size}, sealed)...)
	return err
}

func (t Table) queueTable() rows.QueueTable {
	return rows.QueueTable{DB: t.DB, Table: "{dead_letters}", Where: "service = ? AND listener = ?", Args: []any{t.Service, t.Listener}}
}

func (t Table) count(ctx context.Context) (int, error) { return t.queueTable().Depth(ctx) }

func (t Table) browse(ctx context.Context, onlyID string, visit transport.Visitor) (int, error) {
	table := t.queueTable()
	if onlyID != "" {
		table.Where, table.Args = table.Where+" AND message_id = ?", append(table.Args, []byte(onlyID))
	}
	return 0, table.Browse(ctx, visit)
}

// requeue parks the letters as due now, so a replay needs no broker. A letter goes through the queue instead if it
// has an ordering key or a tenant, or if its id is in use, so that the listener orders it, scopes it or compares it.
func (t Table) requeue(ctx context.Context, letters []Letter) []error {
	return slices.Repeat([]error{t.requeueAll(ctx, letters)}, len(letters))
}

func (t Table) requeueAll(ctx context.Context, letters []Letter) error {
	messages := make([]contracts.Envelope, len(letters))
	for i, letter := range letters {
		messages[i] = letter.Original()
	}
	writer := inboxdb.NewWriter(t.DB, t.Service, t.Listener)
	isInUse, err := writer.FindUsedIDs(ctx, messages)
	if err != nil {
		return err
	}
	var parked []contracts.Envelope
	var queued []transport.Outgoing
	for _, message := range messages {
		if message.Headers[contracts.HeaderGroupID] == "" && message.Tenant() == "" && !isInUse[message.DedupeKey()] {
			parked = append(parked, message)
		} else {
			queued = append(queued, transport.Outgoing{Envelope: message, To: transport.Destination{Queue: t.Listener}})
		}
		isInUse[message.DedupeKey()] = true
	}
	if err := writer.Add(ctx, parked); err != nil || len(queued) == 0 {
		return err
	}
	return t.DB.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error {
		return outboxdb.NewWriter(t.DB, t.Service).Add(ctx, tx, queued...)
	})
}
