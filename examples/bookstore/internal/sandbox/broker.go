package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/transport"
)

// Broker wraps a transport. It puts a prefix before every name, so that the sandbox touches nothing of
// anyone else's, and it has a switch that cuts senders off.
type Broker struct {
	Cut atomic.Bool

	inner             transport.Transport
	prefix            string
	queues, exchanges sync.Map
	reached           atomic.Bool
}

// Open implements [transport.Transport].
func (b *Broker) Open(name string, log *slog.Logger) (transport.Client, error) {
	inner, err := b.inner.Open(name, log)
	if err != nil {
		return nil, err
	}
	return client{inner, inner.(transport.Browser), b}, nil
}

// Name returns what a queue or an exchange is called on the broker itself.
func (b *Broker) Name(name string) string { return b.prefix + name }

func (b *Broker) rename(made *sync.Map, name string) string {
	if name == "" {
		return ""
	}
	made.Store(b.prefix+name, true)
	return b.prefix + name
}

func (b *Broker) queue(q transport.Queue) transport.Queue {
	q.Name, q.DeadLetter = b.rename(&b.queues, q.Name), b.rename(&b.queues, q.DeadLetter)
	q.Bind = mapped(q.Bind, func(binding transport.Binding) transport.Binding {
		binding.Exchange = b.rename(&b.exchanges, binding.Exchange)
		return binding
	})
	return q
}

func (b *Broker) destination(to transport.Destination) transport.Destination {
	to.Exchange, to.Queue = b.rename(&b.exchanges, to.Exchange), b.rename(&b.queues, to.Queue)
	to.Declare = mapped(to.Declare, func(name string) string { return b.rename(&b.queues, name) })
	return to
}

func (b *Broker) deleteTopology(url string) error {
	if !b.reached.Load() {
		return nil
	}
	conn, err := amqp.Dial(url)
	if err != nil {
		return err
	}
	defer conn.Close()
	ch, err := conn.Channel()
	if err != nil {
		return err
	}
	for name := range b.queues.Range {
		_, queueErr := ch.QueueDelete(name.(string), false, false, false)
		err = errors.Join(err, queueErr)
	}
	for name := range b.exchanges.Range {
		err = errors.Join(err, ch.ExchangeDelete(name.(string), false, false))
	}
	return err
}

type client struct {
	transport.Client
	browser transport.Browser
	broker  *Broker
}

func (c client) Send(ctx context.Context, messages []transport.Outgoing) []error {
	if c.broker.Cut.Load() {
		return slices.Repeat([]error{transport.ErrUnavailable}, len(messages))
	}
	return c.Client.Send(ctx, mapped(messages, func(m transport.Outgoing) transport.Outgoing {
		m.To = c.broker.destination(m.To)
		return m
	}))
}

func (c client) Ping(ctx context.Context) error {
	if c.broker.Cut.Load() {
		return transport.ErrUnavailable
	}
	return c.Client.Ping(ctx)
}

// Prepare turns an absent broker into a refusal: a service would wait for it, but a sandbox should not.
func (c client) Prepare(ctx context.Context, topology transport.Topology) error {
	topology.Destinations, topology.Queues = mapped(topology.Destinations, c.broker.destination), mapped(topology.Queues, c.broker.queue)
	if err := c.Client.Prepare(ctx, topology); err != nil {
		return errors.Join(transport.ErrRefused, err)
	}
	c.broker.reached.Store(true)
	return nil
}

func (c client) Subscriber(q transport.Queue) transport.Subscriber {
	return subscriber{c.Client.Subscriber(c.broker.queue(q)), c.broker.prefix}
}

func (c client) RemoveTemporaryQueue(ctx context.Context, name string) error {
	return c.Client.(transport.TemporaryQueueRemover).RemoveTemporaryQueue(ctx, c.broker.Name(name))
}

func (c client) Depth(ctx context.Context, queue string) (int, error) {
	return c.browser.Depth(ctx, c.broker.Name(queue))
}

func (c client) Browse(ctx context.Context, queue string, visit transport.Visitor) (int, error) {
	return c.browser.Browse(ctx, c.broker.Name(queue), visit)
}

type subscriber struct {
	transport.Subscriber
	prefix string
}

func (s subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	return s.Subscriber.Subscribe(ctx, s.prefix+topic)
}

func mapped[T any](items []T, change func(T) T) []T {
	changed := make([]T, len(items))
	for i, item := range items {
		changed[i] = change(item)
	}
	return changed
}
