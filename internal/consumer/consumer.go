// Package consumer takes one listener's messages from delivery to ack. It owns the workers, batching, the order of
// each key, and the limits that listeners share. [Consumer.process] shows a message's path.
package consumer

import (
	"context"
	"database/sql"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/sync/semaphore"

	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/history"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/reply"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/testhook"
	"github.com/millbus/millbus/internal/transaction"
	"github.com/millbus/millbus/transport"
)

// Config is what a consumer needs from its bus.
type Config struct {
	Queue                  transport.Queue
	Concurrency, BatchSize int
	Subscriber             transport.Subscriber
	Registry               *executor.Registry
	Executor               *executor.Executor
	Flow                   FlowConfig
	Responder              *reply.Responder
	// GroupSize is the most messages of plain handlers that share a transaction, or 0.
	GroupSize     int
	IsMultiTenant bool
	// Database is nil on a bus without one, whose dead letters go to DeadLetterQueue through Send.
	Database        *Database
	DeadLetterQueue transport.Destination
	Send            func(context.Context, ...transport.Outgoing) error
	// Origin is the queue's address in dead letters.
	Origin      string
	RedactError func(string) string
	Logger      *slog.Logger
	Telemetry   *telemetry.Telemetry
	// TestHooks is nil outside bustest.
	TestHooks testhook.Kit
}

// Database is the part of a [Config] that needs one.
type Database struct {
	DB          *sqldb.DB
	Inbox       *inboxdb.Writer
	DeadLetters *DeadLetterWriter
	RunTx       transaction.Runner
	History     *history.Recorder // nil if the bus has none
	Isolation   sql.IsolationLevel
	// Lease and Retention are the bus's InboxLease and DedupeRetention.
	Lease, Retention time.Duration
}

// state is a step of a consumer's lifecycle. Each follows the one before.
type state int

const (
	running    state = iota
	draining         // no attempt begins
	cancelling       // attempts are cancelled
	stopped          // no result is recorded
)

// lifecycle has, for each state but the last, a context that ends with that state.
type lifecycle struct {
	intake, handling, recording context.Context
	cancels                     [stopped]context.CancelFunc
}

func newLifecycle(ctx context.Context) *lifecycle {
	l := &lifecycle{}
	l.intake, l.cancels[running] = context.WithCancel(ctx)
	l.handling, l.cancels[draining] = context.WithCancel(ctx)
	l.recording, l.cancels[cancelling] = context.WithCancel(ctx)
	return l
}

func (l *lifecycle) advanceTo(next state) {
	for _, cancel := range l.cancels[:next] {
		cancel()
	}
}

// Consumer runs one listener's handlers on a fixed number of workers.
type Consumer struct {
	config         Config
	lifecycle      *lifecycle
	limiter        *limiter
	flow           *flowControl
	store          deliveryStore
	keys           *keyScheduler // nil unless the listener is ordered
	requeueLimited requeueLimitedSet
	abandoned      abandonedSet

	ready            chan *delivery
	due              chan inboxdb.DueEntry
	unrouted         chan *delivery            // nil unless routing a delivery can need a query
	loadedBytes      *semaphore.Weighted       // of large parked messages
	unhandledMetrics *telemetry.HandlerMetrics // counts what reaches no handler
	busyWorkerCount  atomic.Int64
	workers          sync.WaitGroup
	background       sync.WaitGroup
}

func newConsumer(ctx context.Context, config Config, limiter *limiter) *Consumer {
	c := &Consumer{
		config: config, lifecycle: newLifecycle(ctx), limiter: limiter,
		requeueLimited: requeueLimitedSet{parkSlots: semaphore.NewWeighted(maxConcurrentParks)},
		ready:          make(chan *delivery, config.Queue.Prefetch), due: make(chan inboxdb.DueEntry), loadedBytes: semaphore.NewWeighted(maxLoadedBytes),
		unhandledMetrics: config.Telemetry.NewHandlerMetrics(config.Queue.Name, "_OTHER"),
	}
	c.flow = newFlowControl(c.lifecycle.recording, config)
	if config.Database == nil {
		c.store = newMemoryStore(config, c.ready)
	} else {
		c.store = &inboxStore{database: config.Database, subscriber: config.Subscriber, limiter: limiter, lifecycle: c.lifecycle, monitor: config.Telemetry.Database}
	}
	if config.Queue.Ordered {
		c.keys = newKeyScheduler(&keyInbox{c}, c.lifecycle, c.ready, config.Queue.Prefetch, config.Concurrency)
	}
	if config.Queue.Ordered && config.Registry.IgnoreUnknown || config.IsMultiTenant && config.Database != nil {
		c.unrouted = make(chan *delivery, config.Queue.Prefetch)
	}
	config.Flow.Gate.Observe(c.applyGateState) // before the subscription, which a pause prevents
	return c
}

// subscribe adds the listener to the router. The router starts a goroutine for each message, which would lose their
// order, so an ordered listener takes its messages from the subscriber.
func (c *Consumer) subscribe(router *message.Router) (err error) {
	var subscriber message.Subscriber = c.config.Subscriber
	awaitAck := consume.SettleByAcknowledger(subscriber)
	route := func(m *message.Message) error {
		c.accept(m)
		return awaitAck(m)
	}
	if c.keys != nil {
		route = awaitAck
		subscriber, err = message.MessageTransformSubscriberDecorator(c.accept)(subscriber)
	}
	router.AddConsumerHandler(c.config.Queue.Name, c.config.Queue.Name, subscriber, route)
	return err
}

func (c *Consumer) start() {
	ctx := c.lifecycle.intake
	c.unhandledMetrics.InitCounters(ctx)
	for registration := range c.config.Registry.All() {
		registration.Metrics.InitCounters(ctx)
	}
	c.config.Executor.Goroutines = executor.NewGoroutinePool(c.lifecycle.recording)
	for range c.config.Concurrency {
		c.workers.Go(c.runWorker)
	}
	if database := c.config.Database; database != nil {
		onNoneDue := func() { c.config.Flow.Gate.SetBacklog(false) }
		c.background.Go(func() {
			database.Inbox.DispatchDue(ctx, 64+4*c.config.Concurrency, c.config.Telemetry.Database, c.due, onNoneDue)
		})
	}
	if c.unrouted != nil {
		c.background.Go(c.runRouting)
	}
	c.startFlowTasks()
	if c.keys != nil {
		c.background.Go(c.keys.run)
	}
}

func (c *Consumer) newDelivery(entry inboxdb.Entry) *delivery {
	d := &delivery{Entry: entry, retryState: decodeRetryState(entry.RetryState), receivedAt: time.Now()}
	d.handler, d.dispatchErr = c.config.Registry.Lookup(d.Envelope)
	return d
}

// drain stops the subscriber of a draining consumer, and returns once the attempts in progress have been completed.
func (c *Consumer) drain() {
	c.config.Subscriber.StopIntake()
	c.workers.Wait()
	if c.keys != nil {
		c.keys.restoreFences()
	}
	c.saveRequeueLimited()
}

// Status is what health checks see of a consumer.
type Status struct {
	Queue string
	// SubscriberErr is why the consumer has lost its queue, if it has.
	SubscriberErr error
	// AbandonedCount is the number of handlers that are still running past their timeout.
	AbandonedCount int
	Flow           flow.State
	// IsLimited is set if parked messages may be overdue because of a limit.
	IsLimited bool
}
