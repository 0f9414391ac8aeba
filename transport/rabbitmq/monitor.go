package rabbitmq

import (
	"context"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

func (c *client) Ping(ctx context.Context) error {
	if s := c.sender.Load(); s != nil && !s.IsClosed() {
		if err := s.getAlarm(); err != nil {
			return newUnavailableError(err)
		}
	}
	return c.withMonitorConnection(ctx, func(conn *connection) error {
		if err := conn.withChannel(func(*amqp.Channel) error { return nil }); err != nil {
			return err
		}
		return c.verifyPendingDestinations(conn)
	})
}

// verifyPendingDestinations completes a Prepare that failed, so that a refusal shows before any message is sent.
func (c *client) verifyPendingDestinations(conn *connection) error {
	var errs []error
	for key, to := range c.pendingDestinations.Range {
		err := c.topology.ensureDestination(conn, to.(transport.Destination))
		if err == nil {
			c.pendingDestinations.Delete(key)
		}
		if errors.Is(err, transport.ErrRefused) {
			errs = append(errs, err)
		}
	}
	err := errors.Join(errs...)
	if err != nil && !c.refusalLogged {
		c.log.Error("the broker refuses a route's topology", "error", text.FormatError(err))
	}
	c.refusalLogged = err != nil
	return err
}

func (c *client) Depth(ctx context.Context, name string) (int, error) {
	depth, _, err := c.CountConsumers(ctx, name)
	return depth, err
}

func (c *client) CountConsumers(ctx context.Context, name string) (depth, consumerCount int, err error) {
	if err := contracts.ValidateName("the queue's name", name); err != nil {
		return 0, 0, err
	}
	err = c.withMonitorConnection(ctx, func(conn *connection) error {
		heldBefore, ownBefore := c.countBrowsed(name)
		state, err := readQueueState(conn, name)
		heldAfter, ownAfter := c.countBrowsed(name)
		depth, consumerCount = state.Messages+heldAfter, max(state.Consumers-max(ownBefore, ownAfter), 0)
		if depth == 0 { // a Browse has just ended
			depth = heldBefore
		}
		return err
	})
	return depth, consumerCount, err
}

func readDepth(conn *connection, name string) (int, error) {
	state, err := readQueueState(conn, name)
	return state.Messages, err
}

func readQueueState(conn *connection, name string) (amqp.Queue, error) {
	state, err := inspectQueue(conn, name)
	if hasCode(err, amqp.AccessRefused) {
		return state, fmt.Errorf("%w: counting the messages in queue %q requires a permission on it, "+
			"which is configure on RabbitMQ 4.2.6 and 4.3.0: %w", transport.ErrRefused, name, err)
	}
	return state, classifyTopologyError("queue", name, err)
}

// withMonitorConnection passes use a connection that stays open, since health checks and charts call often.
func (c *client) withMonitorConnection(ctx context.Context, use func(*connection) error) (err error) {
	select {
	case c.monitorLock <- struct{}{}:
		defer func() { <-c.monitorLock }()
	case <-ctx.Done():
		return newUnavailableError(ctx.Err())
	}
	if c.open.Err() != nil {
		return errClosed
	}
	ctx, cancel := wake.MergeCancel(ctx, c.open)
	defer cancel()
	if c.monitor == nil || c.monitor.IsClosed() {
		c.monitor, err = c.dialer.dial(ctx, "monitoring")
		if err != nil {
			return err
		}
	}
	defer context.AfterFunc(ctx, c.monitor.close)()
	return use(c.monitor)
}
