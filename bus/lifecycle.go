package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/millbus/millbus/internal/consumer"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/reply"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/transport"
)

const (
	// brokerStartTimeout is how long Start waits for a broker that does not answer. RabbitMQ takes 3 s to refuse a login.
	brokerStartTimeout = 5 * time.Second
	// For one that answers but declares slowly, it then waits topologyTimeout, and queueTimeout for each queue.
	topologyTimeout, queueTimeout = 30 * time.Second, 2 * time.Second
)

// The states of a bus, in order.
const (
	stateNew int32 = iota
	stateRunning
	stateStopping
	stateStopped
)

// ErrDrainTimeout is returned by Stop if it had to cancel handlers. Their messages run again, and lose no
// attempt.
var ErrDrainTimeout = errors.New("millbus: handlers were still running at the drain timeout, and were cancelled")

// Start reports every error in the registrations, prepares the schema, and begins to relay and to
// listen. It needs the database but not the broker, though it fails if the broker refuses its login or
// its topology. ctx bounds only the start: the bus runs until Stop. A Start that failed may be tried again.
func (c *core) Start(ctx context.Context) error {
	c.lifecycleLock.Lock()
	defer c.lifecycleLock.Unlock()
	if c.state.Load() != stateNew {
		return errors.New("millbus: a bus starts once")
	}
	topology, err := c.Topology()
	if err == nil && c.storage != nil {
		err = c.prepareDatabase(ctx)
	}
	if err == nil {
		err = c.prepareBroker(ctx, topology)
	}
	if err == nil && c.storage != nil && c.storage.schedules != nil {
		err = c.storage.schedules.Declare(ctx) // last, so that a Start which fails changes no expression
	}
	if err == nil {
		c.tasks, err = c.startTasks(context.WithoutCancel(ctx))
	}
	if err != nil {
		return fmt.Errorf("millbus: start: %w", err)
	}
	c.state.Store(stateRunning)
	return nil
}

// prepareDatabase records the heartbeat before any binding or message of this replica can reach another.
func (c *core) prepareDatabase(ctx context.Context) error {
	for _, step := range []func(context.Context) error{c.storage.db.Prepare, c.storage.replica.Renew, c.admin.Register, c.storage.pauses.Refresh} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (c *core) prepareBroker(ctx context.Context, topology transport.Topology) error {
	prepare := func(ctx context.Context) error { return c.client.Prepare(ctx, topology) }
	err := callWithTimeout(ctx, brokerStartTimeout, prepare)
	if errors.Is(err, context.DeadlineExceeded) {
		// A queue that is not bound when Start returns would miss messages.
		if pingErr := callWithTimeout(ctx, pingTimeout, c.client.Ping); pingErr == nil {
			err = callWithTimeout(ctx, topologyTimeout+queueTimeout*time.Duration(len(topology.AllQueues())), prepare)
		}
	}
	if errors.Is(err, transport.ErrRefused) {
		return err
	}
	if err != nil && ctx.Err() == nil {
		c.config.Logger.Warn("starting without the broker", "error", text.FormatError(err))
	}
	return ctx.Err()
}

func callWithTimeout(ctx context.Context, timeout time.Duration, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return call(ctx)
}

// tasks is what runs between Start and Stop.
type tasks struct {
	consumers      *consumer.Group
	poller         *inboxdb.Poller // nil without a database or a listener
	gauges         metric.Registration
	background     sync.WaitGroup
	stopBackground context.CancelFunc
}

func (c *core) startTasks(ctx context.Context) (_ *tasks, err error) {
	t := &tasks{}
	if t.gauges, err = c.telemetry.Observe(c.readGauges); err != nil {
		return nil, err
	}
	configs := make([]consumer.Config, len(c.consumers))
	for i, consumer := range c.consumers {
		configs[i] = consumer.newRuntimeConfig()
	}
	if t.consumers, err = consumer.StartGroup(ctx, configs); err != nil {
		return nil, errors.Join(err, t.gauges.Unregister())
	}
	ctx, t.stopBackground = context.WithCancel(ctx)
	if c.storage != nil {
		t.background.Go(func() { c.storage.db.MonitorWritable(ctx, c.telemetry.Database) })
		t.background.Go(func() { c.storage.replica.Run(ctx) })
		if !c.config.Relay.Disabled {
			t.background.Go(func() { c.storage.relay.Run(ctx) })
		}
		for _, task := range c.storage.tasks {
			t.background.Go(func() { task(ctx) })
		}
		if slices.ContainsFunc(c.consumers, func(l *Consumer) bool { return l.hasRole(executor.Replies) }) {
			t.background.Go(func() { reply.Prune(ctx, c.storage.db, c.telemetry.Database) })
		}
		if len(configs) > 0 {
			t.poller = c.newPoller(configs)
			t.background.Go(func() { t.poller.Run(ctx) })
		}
	}
	if c.testHooks != nil {
		c.testHooks.Attach(c.newTestView(t))
	}
	return t, nil
}

func (c *core) newPoller(configs []consumer.Config) *inboxdb.Poller {
	poller := &inboxdb.Poller{
		DB: c.storage.db, Service: c.config.Service, Monitor: c.telemetry.Database, Lease: c.config.InboxLease, Retention: c.config.DedupeRetention,
		Watcher: c.storage.pauses,
	}
	for i, config := range configs {
		poller.Writers = append(poller.Writers, config.Database.Inbox)
		poller.HasOrderedListener = poller.HasOrderedListener || config.Queue.Ordered || c.consumers[i].hasRole(executor.RunsSaga)
	}
	return poller
}

// Stop ends intake, lets handlers finish for up to [Config.DrainTimeout], flushes their acks, lets the
// relay send a last batch, and closes the transport. A [Bus] can still publish to its outbox afterwards.
// Calling it again does nothing.
func (c *core) Stop() error {
	c.lifecycleLock.Lock()
	defer c.lifecycleLock.Unlock()
	if c.state.Load() == stateStopped {
		return nil
	}
	previous := c.state.Swap(stateStopping)
	defer c.state.Store(stateStopped)
	var err error
	if previous == stateRunning {
		err = c.tasks.stop(c.config.DrainTimeout)
	}
	return errors.Join(err, c.replies.Close(), c.client.Close())
}

func (t *tasks) stop(drainTimeout time.Duration) error {
	gaugeErr := t.gauges.Unregister()
	var drainErr error
	if finished := t.consumers.Drain(drainTimeout); !finished {
		drainErr = ErrDrainTimeout
	}
	t.stopBackground() // only now, so that the relay sends what the last handlers published
	defer t.background.Wait()
	return errors.Join(gaugeErr, drainErr, t.consumers.Close())
}
