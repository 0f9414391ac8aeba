package tablequeue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/produce"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// copyInQueue is one row to insert.
type copyInQueue struct {
	*transport.Outgoing
	queue string
}

// appendValues is [rows.Values] with the headers that a RabbitMQ delivery would gain from its exchange.
func appendValues(args []any, m transport.Outgoing) []any {
	args = rows.Values(args, m.Envelope)
	headers := &args[len(args)-2]
	if m.To.Exchange != "" {
		*headers = rows.AppendHeader((*headers).([]byte), contracts.HeaderExchange, m.To.Exchange)
	}
	if m.To.Key != "" {
		*headers = rows.AppendHeader((*headers).([]byte), contracts.HeaderRoutingKey, m.To.Key)
	}
	return args
}

// routeCache reads the route of each destination once in a call.
type routeCache struct {
	read   func(transport.Destination) (route, error)
	routes map[string]route
}

func (c *routeCache) get(to transport.Destination) (route, error) {
	address := to.String()
	r, isCached := c.routes[address]
	if isCached {
		return r, nil
	}
	r, err := c.read(to)
	if err == nil {
		c.routes[address] = r
	}
	return r, err
}

func (c *client) Send(ctx context.Context, messages []transport.Outgoing) []error {
	results, err := c.send(ctx, messages)
	if err != nil {
		return slices.Repeat([]error{fmt.Errorf("%w: %w", transport.ErrUnavailable, err)}, len(messages))
	}
	return results
}

func (c *client) send(ctx context.Context, messages []transport.Outgoing) ([]error, error) {
	db, err := c.getDatabase(ctx)
	if err != nil {
		return nil, err
	}
	routes := routeCache{func(to transport.Destination) (route, error) { return declareRoute(ctx, db, to) }, map[string]route{}}
	results := make([]error, len(messages))
	var copies []copyInQueue
	for i := range messages {
		m := &messages[i]
		r, err := routes.get(m.To)
		sizeErr := db.CheckSize(rows.Size(m.Envelope))
		switch {
		case errors.Is(err, transport.ErrRefused):
			results[i] = err
		case err != nil:
			return nil, err
		case sizeErr != nil:
			results[i] = fmt.Errorf("%w: %w", transport.ErrRefused, sizeErr)
		case len(r.queues) == 0 && !m.To.AllowNoSubscriber:
			results[i] = produce.NoQueue(m.To)
		default:
			copies = appendCopies(copies, m, r)
		}
	}
	if len(copies) == 0 {
		return results, nil
	}
	// One transaction gives all of a message's queues their copy or none.
	err = db.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error { return c.insert(ctx, db, tx, copies) })
	c.broker.waker.wake(db, listQueues(copies), true)
	return results, err
}

// IsStoredIn reports whether a transaction on db can write to the queues.
func (c *client) IsStoredIn(db *sqldb.DB) bool {
	return c.broker.config.DB != nil && db.SharesTables(c.broker.config.DB)
}

// SendInTx reads the bindings in tx, so a binding misses nothing from a transaction that began after it was declared.
// It declares nothing, and leaves a destination that needs it to the relay. It adds the keys of unsent messages to isBlocked.
func (c *client) SendInTx(ctx context.Context, db *sqldb.DB, tx sqldb.Querier, messages []transport.Outgoing, isBlocked map[string]bool) (unsent []transport.Outgoing, wake func(isCommitted bool), err error) {
	var queues []string
	wake = func(isCommitted bool) { c.broker.waker.wake(db, queues, isCommitted) }
	if len(messages) == 1 && !isBlocked[messages[0].Headers[contracts.HeaderGroupID]] {
		if queues, err = insertThroughBindings(ctx, db, tx, messages[0]); err != nil || len(queues) > 0 {
			return nil, wake, err
		}
	}
	routes := routeCache{func(to transport.Destination) (route, error) { return findRoute(ctx, db, tx.Query, to) }, map[string]route{}}
	var copies []copyInQueue
	for i := range messages {
		m := &messages[i]
		if err := db.CheckSize(rows.Size(m.Envelope)); err != nil {
			return nil, nil, err // before any message is written
		}
		key := m.Headers[contracts.HeaderGroupID]
		var r route
		if !isBlocked[key] {
			if r, err = routes.get(m.To); err != nil {
				return nil, nil, err
			}
		}
		if r.isDeclared && (len(r.queues) > 0 || m.To.AllowNoSubscriber) {
			copies = appendCopies(copies, m, r)
			continue
		}
		unsent = append(unsent, *m)
		isBlocked[key] = key != ""
	}
	queues = listQueues(copies)
	return unsent, wake, c.insert(ctx, db, tx, copies)
}

// insertThroughBindings routes and writes a message in one round trip, where SQL can, and returns its queues. On MySQL
// such a statement would lock the bindings.
func insertThroughBindings(ctx context.Context, db *sqldb.DB, tx sqldb.Querier, m transport.Outgoing) (queues []string, err error) {
	size := rows.Size(m.Envelope)
	if !db.Dialect().UpdateReturning || m.To.Kind == transport.Topic || len(m.To.Declare) > 0 || db.CheckSize(size) != nil {
		return nil, nil
	}
	from := sqldb.Statement{Query: "name FROM {queues} WHERE name = ?", Args: []any{m.To.Queue}}
	if m.To.Queue == "" {
		from = sqldb.Statement{Query: "queue FROM {bindings} WHERE exchange = ? AND kind = ? AND binding_key = ?", Args: []any{m.To.Exchange, string(m.To.Kind), m.To.Key}}
	}
	err = tx.Query(ctx, sqldb.Column(&queues), db.SQL("INSERT INTO {messages} (key_hash, size, message_id, headers, body, queue) SELECT ?, ?, ?, ?, ?, "+from.Query+" RETURNING queue"),
		append(appendValues([]any{hashKey(m.Envelope), int64(size)}, m), from.Args...)...)
	return queues, err
}

func appendCopies(copies []copyInQueue, m *transport.Outgoing, r route) []copyInQueue {
	for _, queue := range r.queues {
		copies = append(copies, copyInQueue{m, queue})
	}
	return copies
}

func listQueues(copies []copyInQueue) (queues []string) {
	for _, c := range copies {
		if !slices.Contains(queues, c.queue) {
			queues = append(queues, c.queue)
		}
	}
	return queues
}

func (c *client) insert(ctx context.Context, db *sqldb.DB, tx sqldb.Querier, copies []copyInQueue) error {
	chunks, err := rows.ChunkByStatementLimit(db, copies, func(c copyInQueue) contracts.Envelope { return c.Envelope })
	if err != nil {
		return err
	}
	columns := []string{"key_hash", "queue", "size", "message_id", "headers", "body"}
	if c.broker.config.IsLocalFile {
		columns = columns[1:]
	}
	for _, chunk := range chunks {
		values := make([]any, 0, len(columns)*len(chunk))
		for _, row := range chunk {
			if !c.broker.config.IsLocalFile {
				values = append(values, hashKey(row.Envelope))
			}
			values = appendValues(append(values, row.queue, int64(rows.Size(row.Envelope))), *row.Outgoing)
		}
		source := db.BuildValues(sqldb.Statement{Query: "0"}, len(columns), values)
		if _, err := tx.Exec(ctx, db.SQL("INSERT INTO {messages} (due_at, "+strings.Join(columns, ", ")+") "+source.Query), source.Args...); err != nil {
			return err
		}
	}
	return nil
}

func hashKey(e contracts.Envelope) any {
	key := e.Headers[contracts.HeaderGroupID]
	if key == "" {
		return nil
	}
	return rows.HashKey(key)
}
