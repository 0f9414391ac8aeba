package outboxdb

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"time"

	wmsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// Writer changes a service's outbox in the caller's transaction.
type Writer struct {
	db      *sqldb.DB
	service string
	// IsMultiTenant scopes ordering keys, and the ids and names of scheduled messages, by tenant.
	IsMultiTenant bool
}

// NewWriter is [New] for a bus.
func NewWriter(db *sqldb.DB, service string) *Writer { return &Writer{db: db, service: service} }

const messageColumns = "service, line, destination, size, message_id, headers, body"

// Add inserts messages through tx. It writes nothing if the database could not hold one of them.
func (o *Writer) Add(ctx context.Context, tx sqldb.Querier, messages ...transport.Outgoing) error {
	due := "{now}"
	if slices.ContainsFunc(messages, func(m transport.Outgoing) bool { return m.Headers[contracts.HeaderGroupID] != "" }) {
		due += truncateToSecondSQL
	}
	return o.insert(ctx, tx, "{outbox}", sqldb.Statement{Query: due}, messages)
}

// Schedule is a delay or a time. The zero value is now.
type Schedule struct {
	After time.Duration
	At    time.Time
	// TimerName, if set, replaces the pending timer of that name.
	TimerName string
}

// IsZero reports whether s is now, and has no name.
func (s Schedule) IsZero() bool { return s.After == 0 && s.At.IsZero() && s.TimerName == "" }

// AddScheduled is [Writer.Add] for later.
func (o *Writer) AddScheduled(ctx context.Context, tx sqldb.Querier, schedule Schedule, messages ...transport.Outgoing) error {
	due := sqldb.Statement{Query: "{now} + ?", Args: []any{schedule.After.Microseconds()}}
	if !schedule.At.IsZero() {
		due = sqldb.Statement{Query: "?", Args: []any{schedule.At.UnixMicro()}}
	}
	if o.IsMultiTenant {
		messages = slices.Clone(messages)
		for i := range messages {
			messages[i].Envelope = rows.WithScopedID(messages[i].Envelope)
		}
	}
	if schedule.TimerName != "" {
		// Before the pending timer is cancelled, since the caller may commit after this error.
		if err := o.db.CheckSize(rows.Size(messages[0].Envelope)); err != nil {
			return err
		}
		if err := o.replaceTimer(ctx, tx, schedule.TimerName, due, messages[0].Envelope); err != nil {
			return err
		}
	}
	return o.insert(ctx, tx, "{scheduled}", due, messages)
}

func (o *Writer) hashKey(e contracts.Envelope) any {
	key := e.Headers[contracts.HeaderGroupID]
	if key == "" || e.IsDeadLetter() {
		return nil
	}
	if o.IsMultiTenant {
		key = rows.ScopeKey(e)
	}
	return rows.HashKey(o.service, key)
}

// FindBlockedKeys returns the ordering keys of those messages that may not overtake the outbox, because it holds an
// earlier row of their key, or because tx reads a snapshot that may hide one.
func (o *Writer) FindBlockedKeys(ctx context.Context, tx sqldb.Querier, messages []transport.Outgoing) (map[string]bool, error) {
	keys := map[int64]string{}
	for _, m := range messages {
		if key := m.Headers[contracts.HeaderGroupID]; key != "" {
			keys[rows.HashKey(o.service, key)] = key
			if o.IsMultiTenant {
				keys[rows.HashKey(o.service, rows.ScopeKey(m.Envelope))] = key
			}
		}
	}
	keyHashes, dialect := slices.Collect(maps.Keys(keys)), o.db.Dialect()
	// MySQL does not say at which isolation a transaction runs, and a locking read would block other writers.
	if len(keys) > 0 && !dialect.GapLocks {
		query := "SELECT n FROM {unnest_ids} WHERE (" + cmp.Or(dialect.SelectUsesSnapshot, "SELECT FALSE") + ") OR " +
			"(SELECT 1 FROM {outbox} WHERE line {equals_n} ORDER BY line, seq {limit} 1{end_limit}) IS NOT NULL"
		list := "[" + sqldb.JoinNumbers(keyHashes) + "]"
		keyHashes = nil
		if err := tx.Query(ctx, sqldb.Column(&keyHashes), o.db.SQL(query), list); err != nil {
			return nil, err
		}
	}
	isBlocked := make(map[string]bool, len(keyHashes))
	for _, keyHash := range keyHashes {
		isBlocked[keys[keyHash]] = true
	}
	return isBlocked, nil
}

// insert writes to a table, with an expression for due_at.
func (o *Writer) insert(ctx context.Context, tx sqldb.Querier, table string, due sqldb.Statement, messages []transport.Outgoing) error {
	chunks, err := rows.ChunkByStatementLimit(o.db, messages, func(m transport.Outgoing) contracts.Envelope { return m.Envelope })
	if err != nil {
		return err
	}
	for _, chunk := range chunks {
		batch := insert{writer: o, table: table, due: due, outgoing: chunk}
		converted := make(message.Messages, len(chunk))
		for i, m := range chunk {
			converted[i] = m.Message()
		}
		publisher, err := wmsql.NewPublisher(executor{ctx: ctx, tx: tx}, wmsql.PublisherConfig{SchemaAdapter: batch}, nil)
		if err == nil {
			err = publisher.Publish("outbox", converted...)
		}
		if err != nil {
			return fmt.Errorf("outbox: %w", err)
		}
	}
	return nil
}

// insert is the schema adapter for one statement. A Publisher calls only InsertQuery.
type insert struct {
	wmsql.SchemaAdapter
	writer   *Writer
	table    string
	due      sqldb.Statement
	outgoing []transport.Outgoing
}

func (in insert) InsertQuery(_ string, messages message.Messages) (wmsql.Query, error) {
	const columnCount = 6
	values := make([]any, 0, columnCount*len(messages))
	for i, m := range messages {
		envelope := contracts.FromMessage(m)
		values = rows.Values(append(values, in.writer.hashKey(envelope), in.outgoing[i].To.String(), int64(rows.Size(envelope))), envelope)
	}
	db := in.writer.db
	shared := sqldb.Statement{Query: "{now}, " + in.due.Query + ", ?", Args: append(slices.Clip(in.due.Args), in.writer.service)}
	source := db.BuildValues(shared, columnCount, values)
	return wmsql.Query{Query: db.SQL("INSERT INTO " + in.table + " (created_at, due_at, " + messageColumns + ") " + source.Query), Args: source.Args}, nil
}

// executor gives a Publisher the caller's transaction, and the context that it would otherwise drop. A
// Publisher calls only ExecContext, and ignores its result.
type executor struct {
	wmsql.ContextExecutor
	ctx context.Context
	tx  sqldb.Querier
}

func (e executor) ExecContext(_ context.Context, query string, args ...any) (sql.Result, error) {
	_, err := e.tx.Exec(e.ctx, query, args...)
	return nil, err
}
