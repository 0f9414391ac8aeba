package tablequeue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// Each declaration commits by itself, so that services which start together cannot deadlock.

func (c *client) Prepare(ctx context.Context, topology transport.Topology) error {
	err := c.declareTopology(ctx, topology)
	switch {
	case err == nil, errors.Is(err, transport.ErrRefused):
		return err
	case ctx.Err() != nil, errors.Is(err, context.DeadlineExceeded), c.broker.config.IsTransient(err) && !isLoginRefused(err):
		return fmt.Errorf("%w: %w", transport.ErrUnavailable, err)
	}
	return fmt.Errorf("%w: %w", transport.ErrRefused, err) // such as a wrong password, or a path that cannot be opened
}

// isLoginRefused matches PostgreSQL's errors for a wrong password or database, which it counts as failures to connect.
func isLoginRefused(err error) bool {
	reported, ok := errors.AsType[interface {
		error
		SQLState() string
	}](err)
	return ok && (strings.HasPrefix(reported.SQLState(), "28") || reported.SQLState() == "3D000")
}

func (c *client) declareTopology(ctx context.Context, topology transport.Topology) error {
	db, err := c.getDatabase(ctx)
	if err != nil {
		return err
	}
	for _, to := range topology.Destinations {
		if err := declareExchange(ctx, db, to.Exchange, to.Kind); err != nil {
			return err
		}
	}
	return declareQueues(ctx, db, topology.AllQueues()...)
}

func declareQueues(ctx context.Context, db *sqldb.DB, queues ...transport.Queue) error {
	for _, queue := range queues {
		if queue.Temporary {
			if err := cmp.Or(renewTemporaryQueue(ctx, db, queue.Name), removeExpiredQueues(ctx, db)); err != nil {
				return err
			}
		}
		_, err := db.Exec(ctx, db.SQL("{insert_ignore} {queues} (name) VALUES (?), (?) {on_conflict_do_nothing}"), queue.Name, cmp.Or(queue.DeadLetter, queue.Name))
		if err != nil {
			return err
		}
		for _, b := range queue.Bind {
			if err := declareExchange(ctx, db, b.Exchange, b.Kind); err != nil {
				return err
			}
			_, err := db.Exec(ctx, db.SQL("{insert_ignore} {bindings} (exchange, queue, kind, binding_key) VALUES (?, ?, ?, ?) {on_conflict_do_nothing}"),
				b.Exchange, queue.Name, string(b.Kind), b.Key)
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// declareExchange records a new exchange's kind, and refuses another kind for an existing one, as RabbitMQ does.
func declareExchange(ctx context.Context, db *sqldb.DB, name string, kind transport.Kind) error {
	if name == "" {
		return nil
	}
	_, err := db.Exec(ctx, db.SQL("{insert_ignore} {exchanges} (name, kind) VALUES (?, ?) {on_conflict_do_nothing}"), name, string(kind))
	if err != nil {
		return err
	}
	var existing string
	err = db.Read(ctx, sqldb.Into(&existing), db.SQL("SELECT kind FROM {exchanges} WHERE name = ?"), name)
	if err == nil && existing != string(kind) {
		return fmt.Errorf("%w: exchange %q exists with another type than %s, so it would route differently: it is a %s exchange",
			transport.ErrRefused, name, cmp.Or(kind, "fanout"), cmp.Or(existing, "fanout"))
	}
	return err
}

// route is where a destination leads.
type route struct {
	queues []string
	// isDeclared is set if the exchange exists with the destination's kind, and all of its queues to declare are bound.
	isDeclared bool
}

type queryFunc func(ctx context.Context, each func(sqldb.Row) error, query string, args ...any) error

func findRoute(ctx context.Context, db *sqldb.DB, query queryFunc, to transport.Destination) (r route, err error) {
	if to.Queue != "" {
		r.isDeclared = true
		err = query(ctx, sqldb.Column(&r.queues), db.SQL("SELECT name FROM {queues} WHERE name = ?"), to.Queue)
	} else {
		err = query(ctx, func(row sqldb.Row) error {
			var kind, queue, bindingKey string
			err := row.Scan(&kind, &queue, &bindingKey)
			r.isDeclared = kind == string(to.Kind)
			if queue != "" && matches(transport.Routing{Kind: to.Kind, Key: bindingKey}, to.Key) {
				r.queues = append(r.queues, queue)
			}
			return err
		}, db.SQL("SELECT e.kind, COALESCE(b.queue, ''), COALESCE(b.binding_key, '') FROM {exchanges} AS e "+
			"LEFT JOIN {bindings} AS b ON b.exchange = e.name WHERE e.name = ?"), to.Exchange)
	}
	slices.Sort(r.queues)
	r.queues = slices.Compact(r.queues)
	r.isDeclared = r.isDeclared && !slices.ContainsFunc(to.Declare, func(queue string) bool { return !slices.Contains(r.queues, queue) })
	return r, err
}

// declareRoute is findRoute, after declaring what the destination lacks.
func declareRoute(ctx context.Context, db *sqldb.DB, to transport.Destination) (route, error) {
	r, err := findRoute(ctx, db, db.Read, to)
	if err != nil || r.isDeclared {
		return r, err
	}
	if err := declareExchange(ctx, db, to.Exchange, to.Kind); err != nil {
		return route{}, err
	}
	if err := declareQueues(ctx, db, to.Queues()...); err != nil {
		return route{}, err
	}
	return findRoute(ctx, db, db.Read, to)
}
