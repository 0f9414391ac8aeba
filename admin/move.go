package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/heartbeat"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/reply"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// Move transfers the rows of a renamed listener, or of a renamed service and all its listeners, to the new name.
// Messages in a broker's queues are not moved.
type Move struct {
	DB       *sqldb.DB
	From, To Owner
}

// Preview returns the rows that [Move.Run] would transfer. It fails if a name is invalid, or if a replica runs From.
func (m Move) Preview(ctx context.Context) ([]Orphan, error) {
	owners, err := m.findOwners(ctx)
	if err != nil {
		return nil, err
	}
	return addListenerCounts(ctx, m.DB, owners)
}

// Run transfers the rows, in many short transactions. After an error it can be run again. A moved message precedes
// the messages of its key that are stored under the new name, and an id that either name has processed is a duplicate.
func (m Move) Run(ctx context.Context) error {
	owners, err := m.findOwners(ctx)
	if err != nil {
		return err
	}
	if err := m.register(ctx, Owner{Service: m.To.Service}, ""); err != nil {
		return err
	}
	for _, o := range owners {
		if o.Listener == "" {
			err = m.moveService(ctx)
		} else {
			err = m.moveListener(ctx, o.Owner, Owner{m.To.Service, cmp.Or(m.To.Listener, o.Listener)})
		}
		if err != nil {
			return fmt.Errorf("move %s: %w", o.Owner, err)
		}
	}
	if err := inboxdb.ReleaseSagaMessages(ctx, m.DB, m.To.Service); err != nil {
		return err
	}
	return m.unregister(ctx)
}

func (m Move) validate() error {
	errs := []error{contracts.ValidateName("the new service name", m.To.Service)}
	if m.From.Listener != "" {
		errs = append(errs, contracts.ValidateName("the new queue name", m.To.Listener))
	} else if m.To.Listener != "" {
		errs = append(errs, errors.New("Move.To.Listener is set, but Move.From.Listener is empty"))
	}
	if m.From == m.To {
		errs = append(errs, fmt.Errorf("the old and the new name are both %s", m.From))
	}
	return errors.Join(errs...)
}

// fromCondition selects From, and for a service also its listeners.
func (m Move) fromCondition() sqldb.Statement {
	if m.From.Listener == "" {
		return sqldb.Statement{Query: "service = ?", Args: []any{m.From.Service}}
	}
	return sqldb.Statement{Query: ownerCondition, Args: []any{m.From.Service, m.From.Listener}}
}

const ownerCondition = "service = ? AND listener = ?"

func (m Move) findOwners(ctx context.Context) ([]Orphan, error) {
	if err := m.validate(); err != nil {
		return nil, err
	}
	if err := m.DB.CheckSchema(ctx); err != nil {
		return nil, err
	}
	from := m.fromCondition()
	owners, err := countOwnerRows(ctx, m.DB, "SELECT service, listener FROM ("+selectAllOwners+") AS owners WHERE "+from.Query, from.Args...)
	if err != nil {
		return nil, err
	}
	if len(owners) == 0 {
		return nil, fmt.Errorf("this database has no %s", m.From)
	}
	for _, o := range owners {
		if o.isRunning {
			return nil, fmt.Errorf("%s has a running replica; stop it first, or after a crash wait %v for its heartbeat to expire", o.Owner, heartbeat.Lifetime)
		}
	}
	return owners, nil
}

func (m Move) moveService(ctx context.Context) error {
	from, to := m.From.Service, m.To.Service
	for _, table := range []rows.KeyedTable{
		{Name: "{sagas}", Key: "row_key", IsReplaceable: "status = 0", FailsOnConflict: true},
		{Name: "{timers}", Key: "row_key", IsReplaceable: "FALSE"},
		{Name: "{schedules}", Key: "name", IsReplaceable: "last_at = 0"},
	} {
		if err := table.Move(ctx, m.DB, from, to); err != nil {
			return err
		}
	}
	return outboxdb.Move(ctx, outboxdb.New(m.DB, from), outboxdb.New(m.DB, to))
}

func (m Move) moveListener(ctx context.Context, from, to Owner) error {
	deadLetterQueue, err := m.selectDeadLetterQueue(ctx, from)
	if err != nil {
		return err
	}
	if err := m.register(ctx, to, deadLetterQueue); err != nil {
		return err
	}
	if err := flow.MovePause(ctx, m.DB, from.Service, from.Listener, to.Service, to.Listener); err != nil {
		return err
	}
	requeue := func(ctx context.Context, tx sqldb.Querier, message contracts.Envelope) error {
		return outboxdb.NewWriter(m.DB, to.Service).Add(ctx, tx, transport.Outgoing{Envelope: message, To: transport.Destination{Queue: to.Listener}})
	}
	if err := inboxdb.Move(ctx, inboxdb.NewWriter(m.DB, from.Service, from.Listener), inboxdb.NewWriter(m.DB, to.Service, to.Listener), requeue); err != nil {
		return err
	}
	if err := reply.Move(ctx, m.DB, from.Service, from.Listener, to.Service, to.Listener); err != nil {
		return err
	}
	if from.Listener != to.Listener {
		for service := range map[string]bool{from.Service: true, to.Service: true} {
			if err := outboxdb.Readdress(ctx, outboxdb.New(m.DB, service), from.Listener, to.Listener); err != nil {
				return err
			}
		}
	}
	deadLetterQueue, err = m.selectDeadLetterQueue(ctx, to)
	if err != nil {
		return err
	}
	source := deadletter.Table{DB: m.DB, Service: from.Service, Listener: from.Listener}
	return source.MoveTo(ctx, deadletter.Table{DB: m.DB, Service: to.Service, Listener: to.Listener}, deadLetterQueue)
}

func (m Move) selectDeadLetterQueue(ctx context.Context, o Owner) (queue string, err error) {
	err = m.DB.Read(ctx, sqldb.Into(&queue), m.DB.SQL("SELECT dead_letter_queue FROM {listeners} WHERE "+ownerCondition), o.Service, o.Listener)
	return queue, err
}

// register records a name that has never started as stopped, so that rows moved to a mistyped name stay visible.
func (m Move) register(ctx context.Context, o Owner, deadLetterQueue string) error {
	return m.DB.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error {
		insertedCount, err := tx.Exec(ctx, m.DB.SQL(insertListener), deadLetterQueue, o.Service, o.Listener)
		if err != nil || insertedCount == 0 {
			return err
		}
		_, err = tx.Exec(ctx, m.DB.SQL("{insert_ignore} {heartbeats} (service, listener, replica, expires_at) VALUES (?, ?, 0, {now}) {on_conflict_do_nothing}"), o.Service, o.Listener)
		return err
	})
}

func (m Move) unregister(ctx context.Context) error {
	from := m.fromCondition()
	return m.DB.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error {
		for _, table := range []string{"{listeners}", "{heartbeats}", "{pauses}", "{rate_limits}", "{global_slots}"} {
			if _, err := tx.Exec(ctx, m.DB.SQL("DELETE FROM "+table+" WHERE "+from.Query), from.Args...); err != nil {
				return err
			}
		}
		return nil
	})
}
