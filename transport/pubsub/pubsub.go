// Package pubsub makes any Watermill Pub/Sub a transport, such as watermill-sql, NATS JetStream or Kafka.
//
// An exchange is a topic. A listener subscribes to the topics that it binds, and to one that is named
// like its queue. Its dead letters go to the database, or without one to a topic. There are no routing keys
// and no ordered listeners, and a message is as safe as the Pub/Sub makes it.
package pubsub

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/produce"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

// Subscribers returns the subscriber for a listener's queue. The replicas of one queue must share its
// messages and other queues get copies, so make the queue the consumer group.
type Subscribers func(queue string) (message.Subscriber, error)

// New returns the transport on a publisher, which must return only once a message is stored. A bus closes
// the subscribers that it asked for, and leaves the publisher open. A service that only sends, or only
// listens, may pass nil for the other.
func New(publisher message.Publisher, subscribers Subscribers) transport.Transport {
	return pubSub{publisher, subscribers}
}

type pubSub struct {
	publisher   message.Publisher
	subscribers Subscribers
}

func (p pubSub) Open(_ string, log *slog.Logger) (transport.Client, error) {
	return &client{pubSub: p, log: log, opened: map[string]message.Subscriber{}}, nil
}

type client struct {
	pubSub
	log     *slog.Logger
	failing atomic.Pointer[error] // why the last send stored nothing

	mu     sync.Mutex
	opened map[string]message.Subscriber // nil once closed
}

func (*client) Scheme() string { return "pubsub" }

// Ping can only repeat what the last send found.
func (c *client) Ping(context.Context) error {
	if err := c.failing.Load(); err != nil {
		return *err
	}
	return nil
}

func (c *client) Publish(topic string, messages ...*message.Message) error {
	return produce.Publish(c, topic, messages)
}

func (c *client) Subscriber(queue transport.Queue) transport.Subscriber {
	queue.Prefetch = 1 // most subscribers wait for each ack, so acks cannot be batched
	subscriber := consume.NewSubscriber(c, queue, c.log)
	subscriber.MustStaySubscribed = true // as on GoChannel
	return subscriber
}

func (c *client) Prepare(ctx context.Context, topology transport.Topology) error {
	if err := c.validateTopology(topology); err != nil {
		return fmt.Errorf("%w: %w", transport.ErrRefused, err)
	}
	_, err := wake.CallWithContext(ctx, func() (_ struct{}, err error) {
		for _, queue := range topology.AllQueues() {
			err = errors.Join(err, c.initialize(queue))
		}
		return struct{}{}, err
	})
	return err
}

func (c *client) validateTopology(topology transport.Topology) error {
	const noKeys = "a Watermill Pub/Sub has no routing keys, so %q cannot be a %s exchange"
	for _, to := range topology.Destinations {
		switch {
		case c.publisher == nil:
			return errors.New("the bus has routes, and pubsub.New was given no publisher")
		case to.Kind != transport.Fanout:
			return fmt.Errorf(noKeys, to.Exchange, to.Kind)
		}
	}
	for _, queue := range topology.AllQueues() {
		switch {
		case c.subscribers == nil:
			return errors.New("the bus has queues, and pubsub.New was given no subscribers")
		case queue.Ordered:
			return fmt.Errorf("a Watermill Pub/Sub cannot keep order, which the listener on %q asks for", queue.Name)
		}
		for _, b := range queue.Bind {
			if b.Kind != transport.Fanout {
				return fmt.Errorf(noKeys, b.Exchange, b.Kind)
			}
		}
	}
	return nil
}

// initialize makes the Pub/Sub keep a queue's messages from now on, if it has a way to.
func (c *client) initialize(queue transport.Queue) error {
	subscriber, err := c.getSubscriber(queue.Name)
	if initializer, ok := subscriber.(message.SubscribeInitializer); ok {
		for _, topic := range listTopics(queue) {
			err = errors.Join(err, initializer.SubscribeInitialize(topic))
		}
	}
	return err
}

func listTopics(queue transport.Queue) []string {
	topics := []string{queue.Name}
	for _, b := range queue.Bind {
		topics = append(topics, b.Exchange)
	}
	return slices.Compact(slices.Sorted(slices.Values(topics)))
}

func (c *client) getSubscriber(queue string) (message.Subscriber, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.opened == nil {
		return nil, errors.New("the client is closed")
	}
	if c.opened[queue] == nil {
		subscriber, err := c.subscribers(queue)
		if err != nil {
			return nil, err
		}
		c.opened[queue] = subscriber
	}
	return c.opened[queue], nil
}

func (c *client) Close() (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, subscriber := range c.opened {
		err = errors.Join(err, subscriber.Close())
	}
	c.opened = nil
	return err
}
