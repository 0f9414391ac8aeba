package rabbitmq

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/transport"
)

const consumerTag = "millbus"

// consumer is a source's channel and its subscription.
type consumer struct {
	conn  *connection
	queue transport.Queue
	// stopping is set once the prefetch must not change any more.
	stopping atomic.Bool

	// mu also serializes synchronous methods on channel, whose replies the library could otherwise swap.
	mu           sync.Mutex
	channel      *amqp.Channel
	closeReasons chan *amqp.Error
	closed       bool
	tag          string
	acks         ackTracker
	window       prefetchWindow
}

// start opens the channel and subscribes. It can be called again after a refusal.
func (c *consumer) start(exclusive bool) (_ <-chan amqp.Delivery, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, amqp.ErrClosed
	}
	c.channel, err = c.conn.Channel()
	if err != nil {
		return nil, err
	}
	c.closeReasons = c.channel.NotifyClose(make(chan *amqp.Error, 1))
	c.window = prefetchWindow{maxPrefetch: c.queue.Prefetch, bodyBytes: map[uint64]int{}}
	if c.queue.Ordered {
		return c.subscribe(c.queue.Prefetch, exclusive)
	}
	return c.subscribe(min(initialPrefetch, c.queue.Prefetch), false)
}

func (c *consumer) subscribe(prefetch int, exclusive bool) (<-chan amqp.Delivery, error) {
	if err := c.channel.Qos(prefetch, 0, false); err != nil {
		return nil, err
	}
	c.window.startConsumer(prefetch)
	c.tag = fmt.Sprint(consumerTag, "-", c.window.lastTag)
	return c.channel.Consume(c.queue.Name, c.tag, false, exclusive, false, false, nil)
}

func (c *consumer) trackDelivery(d amqp.Delivery) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.window.add(d.DeliveryTag, len(d.Body))
}

// adjustPrefetch replaces the subscription if budgetBytes calls for another prefetch, which a subscription cannot
// change. It returns the new one's deliveries, or nil. An ordered queue's subscription is never replaced, since
// another replica could take over in between.
func (c *consumer) adjustPrefetch(budgetBytes int) (<-chan amqp.Delivery, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.queue.Ordered || c.stopping.Load() {
		return nil, nil
	}
	prefetch := c.window.choosePrefetch(budgetBytes)
	if prefetch == 0 {
		return nil, nil
	}
	replacedTag := c.tag
	deliveries, err := c.subscribe(prefetch, false) // first, as an auto-delete queue goes with its last consumer
	if err != nil {
		return nil, err
	}
	return deliveries, c.channel.Cancel(replacedTag, false)
}

func (c *consumer) settle(acked, nacked []uint64, all bool) (deferred []uint64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	multipleTag, individualTags := c.acks.settle(acked, nacked)
	// The caller's batches assume the maximum prefetch, and would stall a smaller one.
	if !all && c.window.prefetch == c.window.maxPrefetch {
		deferred, individualTags = individualTags, nil
	}
	c.acks.forget(deferred)
	isDeferred := func(tag uint64) bool { return len(deferred) > 0 && tag > c.acks.contiguousTag }
	c.window.remove(nacked)
	c.window.remove(slices.DeleteFunc(slices.Clone(acked), isDeferred))
	c.conn.socket.withCork(func() {
		// Nacks go first, so that the multiple ack does not cover them.
		for i := 0; i < len(nacked) && err == nil; i++ {
			err = c.channel.Nack(nacked[i], false, true)
		}
		if err == nil {
			err = sendAcks(c.channel, multipleTag, individualTags)
		}
	})
	return deferred, err
}

// waitForInFlight makes a round trip to the queue and one to the channel. Their replies follow the deliveries that
// each had already sent.
func (c *consumer) waitForInFlight() {
	_, _ = inspectQueue(c.conn, c.queue.Name)
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.channel.Qos(c.window.prefetch, 0, false)
}

func (c *consumer) cancel() {
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.channel.Cancel(c.tag, true)
}

// getCloseReason returns why the deliveries have ended.
func (c *consumer) getCloseReason() error {
	if !c.channel.IsClosed() {
		return errors.New("the broker cancelled the consumer: its queue was deleted or is down, or an ack timed out")
	}
	return fmt.Errorf("the channel closed: %v", <-c.closeReasons) //nolint:errorlint // may be a nil pointer
}

// close returns once the broker has processed every ack. It requeues the other deliveries.
func (c *consumer) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	if c.channel != nil {
		_ = c.channel.Close()
	}
}
