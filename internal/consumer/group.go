package consumer

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/internal/testhook"
)

// cancelGracePeriod is how long cancelled handlers have to return, and their messages to be released.
const cancelGracePeriod = time.Second

// Group is the running consumers of one bus, on one Watermill router.
type Group struct {
	consumers []*Consumer
	router    *message.Router
	routing   sync.WaitGroup
}

// StartGroup starts a consumer for each config. They run until the group is drained.
func StartGroup(ctx context.Context, configs []Config) (*Group, error) {
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	if err != nil {
		return nil, err
	}
	g := &Group{router: router}
	execution := newExecutionLock()
	for _, config := range configs {
		c := newConsumer(ctx, config, &limiter{execution: execution, logger: config.Logger})
		if err := c.subscribe(router); err != nil {
			return nil, err
		}
		g.consumers = append(g.consumers, c)
	}
	if len(configs) == 0 {
		return g, nil
	}
	failed := make(chan error, 1)
	g.routing.Go(func() { failed <- router.Run(ctx) })
	select {
	case <-router.Running():
	case err := <-failed:
		return nil, err
	}
	for _, c := range g.consumers {
		if database := c.config.Database; database != nil {
			c.limiter.connections = joinPool(database.DB.PoolKey(), database.DB.PoolSize(), c.config.Concurrency)
		}
	}
	for _, c := range g.consumers {
		c.start()
	}
	return g, nil
}

// GetStatuses returns the status of each consumer, in the order of their configs.
func (g *Group) GetStatuses() []Status {
	statuses := make([]Status, len(g.consumers))
	for i, c := range g.consumers {
		statuses[i] = Status{c.config.Queue.Name, c.config.Subscriber.Err(), c.abandoned.count(), c.config.Flow.Gate.GetState(), c.flow.isLimited()}
	}
	return statuses
}

// ListActivities returns what bustest needs to know of each consumer.
func (g *Group) ListActivities() []testhook.Activity {
	activities := make([]testhook.Activity, len(g.consumers))
	for i, c := range g.consumers {
		activities[i] = c.flow.getActivity()
	}
	return activities
}

// Drain ends the intake and lets attempts finish. After timeout it cancels them, and reports false.
func (g *Group) Drain(timeout time.Duration) (finished bool) {
	g.advanceTo(draining)
	var drains sync.WaitGroup
	for _, c := range g.consumers {
		drains.Go(c.drain)
	}
	drained := make(chan struct{})
	go func() {
		drains.Wait()
		close(drained)
	}()
	finished = waitWithTimeout(drained, timeout) || !g.hasAttempts()
	g.advanceTo(cancelling)
	waitWithTimeout(drained, cancelGracePeriod) // a handler that ignores its context is left running
	g.advanceTo(stopped)
	return finished
}

func (g *Group) hasAttempts() bool {
	return slices.ContainsFunc(g.consumers, func(c *Consumer) bool { return c.busyWorkerCount.Load() > 0 })
}

func (g *Group) advanceTo(next state) {
	for _, c := range g.consumers {
		c.lifecycle.advanceTo(next)
	}
}

// Close flushes the acks of a drained group, and has the broker requeue what is unacked.
func (g *Group) Close() (err error) {
	if len(g.consumers) > 0 {
		err = g.router.Close()
	}
	g.routing.Wait()
	for _, c := range g.consumers {
		c.background.Wait()
		c.flow.wait()
		c.limiter.connections.leave()
	}
	return err
}

func waitWithTimeout(done <-chan struct{}, timeout time.Duration) bool {
	select {
	case <-done:
		return true
	case <-time.After(timeout):
		return false
	}
}
