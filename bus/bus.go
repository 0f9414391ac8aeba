// Package bus joins a store and a transport into a message bus: it publishes in your transaction, runs
// your handlers on a Watermill router, and owns starting and stopping.
//
//	b, err := bus.New(postgres.New(db), rabbitmq.New(url), bus.Config{Service: "ordering"})
//	bus.Route[OrderPlaced](b, "shop.ordering")
//	l := b.Listen(bus.Listener{Queue: "ordering.catalog-events", Bind: []string{"shop.catalog"}})
//	bus.Handle(l, priceChanged)
//
//	err = b.Start(ctx)
//	defer b.Stop()
//
// Routes, listeners and handlers are registered before Start, which reports every error in them.
package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/history"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/transaction"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/transport"
)

// Bus is a service's bus on a database whose transactions have the type Tx.
type Bus[Tx any] struct {
	*core
	store *sqldb.Store[Tx]
}

// New returns a bus, or every error in its settings. It does no I/O.
func New[Tx any](s *store.Store[Tx], t transport.Transport, config Config) (*Bus[Tx], error) {
	storeErr := errors.New("the store is nil; a service without a database uses bus.NewWithoutDB")
	if s != nil {
		storeErr = sqldb.Unwrap(s).Validate()
	}
	c, err := newCore(t, config, storeErr)
	if err != nil {
		return nil, err
	}
	b := &Bus[Tx]{c, sqldb.Unwrap(s)}
	c.storage = &storage{
		db:        b.store.DB,
		outbox:    outboxdb.NewWriter(b.store.DB, config.Service),
		relay:     outboxdb.NewRelay(outboxdb.New(b.store.DB, config.Service), c.client, config.Relay, c.telemetry),
		telemetry: c.telemetry,
		runTx:     transaction.NewRunner(b.store),
		pauses:    &flow.PauseTable{DB: b.store.DB, Service: config.Service, Gates: map[string]*flow.Gate{}},
	}
	c.storage.outbox.IsMultiTenant = config.MultiTenant
	if config.History > 0 {
		c.storage.history = &history.Recorder{DB: b.store.DB, Service: config.Service, Retention: config.History, HasBodies: config.HistoryBodies, Logger: c.config.Logger}
		c.storage.tasks = append(c.storage.tasks, func(ctx context.Context) { c.storage.history.Prune(ctx, c.telemetry.Database) })
	}
	if sender, ok := c.client.(txSender); ok && sender.IsStoredIn(b.store.DB) {
		c.storage.txSender = sender
	}
	if c.testHooks != nil {
		b.store.SetVirtualClock(c.clock)
	}
	return b, nil
}

// Outbox returns the service's outbox, for its backlog and its held messages.
func (b *Bus[Tx]) Outbox() *outbox.Outbox { return outbox.New(b.store.DB, b.config.Service) }

// RelayOnce sends what is waiting in the outbox, and returns how many messages the broker confirmed. It
// is for jobs that run with [outbox.RelayConfig.Disabled].
func (b *Bus[Tx]) RelayOnce(ctx context.Context) (int, error) { return b.storage.relay.RunOnce(ctx) }

// InTx runs work in a transaction, and commits if it returns nil. What work published is sent at once,
// without waiting for the relay's next poll. It cannot be nested, nor called by a handler that has a
// transaction.
func (b *Bus[Tx]) InTx(ctx context.Context, work func(ctx context.Context, tx Tx) error) error {
	return b.storage.runTx(ctx, sqldb.TxOptions{}, func(ctx context.Context, tx *transaction.Tx) error { return work(ctx, tx.Value.(Tx)) })
}

// Finish ends a [HandleNoTx] handler with a transaction that also records its message as processed, so that
// what work writes and publishes takes effect exactly once. The handler should return Finish's result.
func (b *Bus[Tx]) Finish(ctx context.Context, work func(ctx context.Context, tx Tx) error) error {
	if transaction.FromContext(ctx, b.store.DB) != nil {
		return transaction.ErrNested
	}
	return executor.Finish(ctx, b.core, func(ctx context.Context, tx any) error { return work(ctx, tx.(Tx)) })
}

// Publish writes msg to the outbox, or under dbqueue to its queues, in tx, which may be any transaction on the bus's database. The message
// is sent if and only if tx commits. To publish several in one statement, pass [Many].
func (b *Bus[Tx]) Publish(ctx context.Context, tx Tx, msg any, options ...PublishOption) error {
	q, err := b.store.Querier(tx)
	if err != nil {
		return wrapPublishError(err)
	}
	return b.publish(ctx, msg, options, func(messages []transport.Outgoing, schedule outboxdb.Schedule) error {
		return b.storage.write(ctx, q, messages, schedule)
	})
}

// Cancel deletes, in tx, the messages that were published for later with this id, or else with this [WithTimerName].
// It reports false if there is none, as when it is already due. After an error, roll back.
func (b *Bus[Tx]) Cancel(ctx context.Context, tx Tx, idOrName string) (cancelled bool, err error) {
	q, err := b.store.Querier(tx)
	if err = cmp.Or(err, b.validateTenant(ctx)); err == nil {
		q, err = b.store.RequireTx(ctx, q)
	}
	if err == nil {
		cancelled, err = b.storage.outbox.Cancel(ctx, q, b.findPublishedTenant(ctx), idOrName)
	}
	if err != nil {
		return false, fmt.Errorf("millbus: cancel: %w", err)
	}
	return cancelled, nil
}
