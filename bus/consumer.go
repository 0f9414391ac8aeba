package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/inbox"
	"github.com/millbus/millbus/internal/consumer"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/foreign"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/reply"
	"github.com/millbus/millbus/internal/sagahost"
	"github.com/millbus/millbus/transport"
)

// AnyConsumer is a [*Consumer] or a [*TxConsumer].
type AnyConsumer interface{ getConsumer() *Consumer }

// Consumer is a listener that has been added to a bus.
type Consumer struct {
	bus                 *core
	callSite            string
	config              Listener
	registrations       []*executor.Registration
	hooks               []deadLetterHook
	hasExplicitPrefetch bool
	gate                *flow.Gate

	registry  executor.Registry
	executor  executor.Executor
	responder *reply.Responder
}

// TxConsumer is a listener on a bus with a database.
type TxConsumer[Tx any] struct {
	*Consumer
	sagaHandle
}

// Listen adds a listener. Give it handlers with [Handle], [HandleBatch] and [HandleNoTx].
func (b *Bus[Tx]) Listen(l Listener) *TxConsumer[Tx] {
	added := b.listen(getCallSite(), l)
	return &TxConsumer[Tx]{added, sagahost.NewHandle(added.newSagaHost())}
}

// Listen adds a listener. Give it handlers with [HandleNoTx].
func (d *Direct) Listen(l Listener) *Consumer { return d.listen(getCallSite(), l) }

func (c *core) listen(callSite string, l Listener) *Consumer {
	added := &Consumer{bus: c, callSite: callSite, config: l.clone(), hasExplicitPrefetch: l.Prefetch != 0, gate: flow.NewGate(c.clock, l.CircuitBreaker)}
	if _, canBrowse := c.client.(transport.Browser); !canBrowse && c.storage != nil {
		added.config.DeadLettersInTable = true
	}
	c.register(callSite, func() error {
		for _, other := range c.consumers {
			if other.config.Queue == l.Queue {
				return fmt.Errorf("queue %q already has a listener, added at %s", l.Queue, other.callSite)
			}
			if name := added.config.getQueue().DeadLetter; name != "" && name == other.config.getQueue().DeadLetter {
				return fmt.Errorf("%q is already the dead-letter queue of the listener added at %s", name, other.callSite)
			}
		}
		c.consumers = append(c.consumers, added)
		if c.storage != nil {
			c.storage.pauses.Gates[l.Queue] = added.gate
		}
		return nil
	})
	return added
}

func (c *Consumer) getConsumer() *Consumer { return c }

// DeadLetters returns the listener's dead letters, to list, replay or discard.
func (c *Consumer) DeadLetters() *deadletter.Queue {
	return c.newAdminListener().DeadLetters
}

// Pause stops the listener's attempts until [Consumer.Resume]: in this process at once, and on other replicas within 2 s.
// Attempts in progress finish. The pause survives restarts, except on a bus without a database, where it holds only
// for this process.
func (c *Consumer) Pause(ctx context.Context, reason string) error { return c.PauseFor(ctx, reason, 0) }

// PauseFor is [Consumer.Pause] for a duration.
func (c *Consumer) PauseFor(ctx context.Context, reason string, duration time.Duration) error {
	if err := c.newAdminListener().Pause(ctx, reason, duration); err != nil {
		return fmt.Errorf("millbus: pause %s: %w", c.config.Queue, err)
	}
	return nil
}

// Resume ends a pause, if there is one.
func (c *Consumer) Resume(ctx context.Context) error {
	if _, err := c.newAdminListener().Resume(ctx); err != nil {
		return fmt.Errorf("millbus: resume %s: %w", c.config.Queue, err)
	}
	return nil
}

func (c *Consumer) newAdminListener() *admin.Listener {
	l := admin.NewListener(c.bus.getAdminBackends(), c.bus.config.Service, c.getListenerInfo())
	l.SetLocalControl(c.getControl(), c.gate)
	return l
}

func (c *Consumer) getControl() flow.Control {
	if c.bus.storage == nil {
		return c.gate
	}
	return c.bus.storage.pauses.GetControl(c.config.Queue)
}

// Inbox returns the listener's inbox, for its parked messages.
func (c *TxConsumer[Tx]) Inbox() *inbox.Inbox {
	return inbox.New(c.bus.storage.db, c.bus.config.Service, c.config.Queue)
}

func (c *Consumer) getListenerInfo() admin.ListenerInfo {
	return admin.ListenerInfo{Queue: c.config.Queue, DeadLetterQueue: c.config.getQueue().DeadLetter}
}

func (c *Consumer) hasBatchHandler() bool {
	return slices.ContainsFunc(c.registrations, func(r *executor.Registration) bool { return r.Mode == executor.InBatches })
}

func (c *Consumer) hasRole(role executor.Role) bool {
	return slices.ContainsFunc(c.registrations, func(r *executor.Registration) bool { return r.Role == role })
}

// build applies the defaults, and adds each error in the listener and its handlers to the bus's.
func (c *Consumer) build() {
	bus := c.bus
	c.config = c.config.withDefaults(c.hasBatchHandler())
	err := c.config.validate(bus.storage != nil)
	if len(c.registrations) == 0 {
		err = errors.Join(err, fmt.Errorf("the listener on %q has no handler", c.config.Queue))
	}
	bus.addError(c.callSite, err)

	c.registry = executor.Registry{Ignore: c.config.Ignore, IgnoreUnknown: c.config.IgnoreUnknown, RequireTenant: c.config.RequireTenant, MaxBodyBytes: bus.config.MaxBodyBytes}
	for _, registration := range c.registrations {
		bus.addError(registration.CallSite, c.buildHandler(registration))
	}
	for i, hook := range c.hooks {
		bus.addError(hook.callSite, c.buildHook(i))
	}
	if name := c.config.DefaultType; name != "" && len(bus.registrationErrs) == 0 && !c.registry.IsKnown(name) {
		bus.addError(c.callSite, fmt.Errorf("Listener.DefaultType is %.255q, which has no handler on this listener", name))
	}
	c.executor = executor.Executor{
		Timeout: c.config.Timeout, Reader: c.newReader(), Logger: bus.config.Logger.With("listener", c.config.Queue),
		Telemetry: bus.telemetry, Owner: bus,
	}
	c.responder = c.newResponder()
	if err == nil {
		c.executor.Middleware = executor.ComposeMiddleware(slices.Concat(bus.config.Middleware, c.config.Middleware))
	}
}

func (c *Consumer) newReader() *foreign.Reader {
	reader := c.bus.newReader()
	reader.DefaultType, reader.IsKnown = c.config.DefaultType, c.registry.IsKnown
	if c.config.Map != nil {
		reader.Map = func(raw contracts.Envelope) (result contracts.Envelope, err error) {
			err = executor.CallWithRecover(func() (err error) {
				result, err = c.config.Map(raw)
				return err
			})
			return result, err
		}
	}
	return reader
}

// newRuntimeConfig connects the listener to the bus's transport and database.
func (c *Consumer) newRuntimeConfig() consumer.Config {
	bus, queue, deadLetterQueue := c.bus, c.config.getQueue(), c.config.getDeadLetterQueue()
	if bus.storage != nil && !c.hasExplicitPrefetch { // without a database, messages that wait for a retry take slots too
		queue.Concurrency = c.config.Concurrency
		if c.hasBatchHandler() {
			queue.Concurrency *= c.config.BatchSize
		} else if c.config.GroupCommit {
			queue.Concurrency *= c.config.getGroupSize()
		}
	}
	config := consumer.Config{
		Queue: queue, Concurrency: c.config.Concurrency, BatchSize: c.config.BatchSize, GroupSize: c.config.getGroupSize(),
		Subscriber: bus.client.Subscriber(queue), Registry: &c.registry, Executor: &c.executor,
		DeadLetterQueue: transport.Destination{Queue: deadLetterQueue, Declare: []string{deadLetterQueue}}, Send: bus.send,
		Origin: deadletter.FormatQueueURI(bus.client.Scheme(), queue.Name), RedactError: bus.config.RedactError,
		Logger: c.executor.Logger, Telemetry: bus.telemetry, TestHooks: bus.testHooks, Responder: c.responder, IsMultiTenant: bus.config.MultiTenant,
		Flow: consumer.FlowConfig{
			Gate: c.gate, Clock: bus.clock, Rate: flow.Rate(c.config.RateLimit), KeyRate: flow.Rate(c.config.KeyRateLimit),
			GlobalConcurrency: c.config.GlobalConcurrency, MaxSnooze: c.config.MaxSnooze,
		},
	}
	if bus.storage == nil {
		return config
	}
	db := bus.storage.db
	deadLetters := &consumer.DeadLetterWriter{
		DB: db, Inbox: inboxdb.NewWriter(db, bus.config.Service, queue.Name), Outbox: bus.storage.outbox,
		Destination: config.DeadLetterQueue, Send: bus.send, NotifyCommitted: bus.storage.relay.NotifyCommitted,
	}
	deadLetters.Inbox.Types = c.registry.ListNames()
	if c.config.DeadLettersInTable {
		deadLetters.Table = &deadletter.Table{DB: db, Service: bus.config.Service, Listener: queue.Name}
	}
	config.Database = &consumer.Database{
		DB: db, Inbox: deadLetters.Inbox, DeadLetters: deadLetters, RunTx: bus.storage.runTx, History: bus.storage.history,
		Isolation: c.config.Isolation, Lease: bus.config.InboxLease, Retention: bus.config.DedupeRetention,
	}
	return config
}
