package history

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"log/slog"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/transport"
)

// maxBodyBytes is the size above which a body is not recorded.
const maxBodyBytes = 256 << 10

// Record is an event, and the message that it is about. The message supplies the event's ids, type and tenant.
type Record struct {
	Event
	Message contracts.Envelope
}

// Recorder writes one service's history.
type Recorder struct {
	DB        *sqldb.DB
	Service   string
	Retention time.Duration
	HasBodies bool
	Logger    *slog.Logger
}

// NewPublishRecords returns a record for each of the messages, all like event.
func NewPublishRecords(event Event, messages []transport.Outgoing) []Record {
	records := make([]Record, len(messages))
	for i, m := range messages {
		event.Destination = cmp.Or(m.To.Exchange, m.To.Queue)
		records[i] = Record{event, m.Envelope}
	}
	return records
}

// AddWith calls write, and unless that fails adds the records in the same transaction.
func (r *Recorder) AddWith(ctx context.Context, tx sqldb.Querier, records []Record, write func(sqldb.Querier) error) error {
	chunks, err := rows.ChunkByStatementLimit(r.DB, records, r.getStoredMessage)
	if err != nil {
		return err
	}
	for i, chunk := range chunks {
		if i == 0 && len(chunks) > 1 { // write checks all of its messages before any record is added
			if err := write(tx); err != nil {
				return err
			}
			write = writeNothing
		}
		if err := r.DB.RunWithInsert(ctx, tx, r.buildInsert(chunk), write); err != nil {
			return err
		}
	}
	return nil
}

func writeNothing(sqldb.Querier) error { return nil }

// AddInTx adds records in tx. It fails if user code has ended tx, where they would commit by themselves.
func (r *Recorder) AddInTx(ctx context.Context, tx sqldb.Querier, records ...Record) error {
	guarded, err := r.DB.RequireTx(ctx, tx)
	if err != nil {
		return err
	}
	return r.AddWith(ctx, guarded, records, writeNothing)
}

// AddOrLog adds records of what has already happened, which a failure here must not repeat.
func (r *Recorder) AddOrLog(ctx context.Context, records ...Record) {
	err := r.DB.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) error { return r.AddWith(ctx, q, records, writeNothing) })
	if err != nil {
		r.Logger.Warn("an event is missing from the history", "message_id", text.Name(records[0].Message.ID), "error", text.FormatError(err))
	}
}

// getStoredMessage is empty unless bodies are recorded. A body is stored when it is sent, and when it first arrives.
func (r *Recorder) getStoredMessage(record Record) contracts.Envelope {
	if !r.HasBodies || record.Attempt > 1 || len(record.Message.Body) > maxBodyBytes {
		return contracts.Envelope{}
	}
	return record.Message
}

func (r *Recorder) buildInsert(records []Record) sqldb.Statement {
	const columnCount = 5
	values := make([]any, 0, columnCount*len(records))
	for _, record := range records {
		event, m := record.Event, record.Message
		event.MessageID, event.Type, event.Tenant = text.Name(m.ID), text.Name(m.Type()), text.Name(m.Tenant())
		event.CausationID, event.IDScope = text.Name(m.Headers[contracts.HeaderCausationID]), text.Name(m.Headers[contracts.HeaderIDScope])
		encoded, _ := json.Marshal(event, jsontext.AllowInvalidUTF8(true)) // no field can fail: a due time's year is at most 9999
		values = rows.Values(append(values, []byte(text.Name(cmp.Or(m.Headers[contracts.HeaderCorrelationID], m.ID))), encoded), r.getStoredMessage(record))
	}
	source := r.DB.BuildValues(sqldb.Statement{Query: "{now} + ?, ?", Args: []any{r.Retention.Microseconds(), r.Service}}, columnCount, values)
	return sqldb.Statement{Query: "INSERT INTO {history} (expires_at, service, correlation_id, event, message_id, headers, body) " + source.Query, Args: source.Args}
}

// Prune deletes the expired events of every service on the tables, until ctx ends.
func (r *Recorder) Prune(ctx context.Context, monitor *outage.Monitor) {
	r.DB.PruneExpired(ctx, "{history}", min(r.Retention, time.Minute), monitor)
}
