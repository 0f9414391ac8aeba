package pubsub

import (
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/sync/errgroup"

	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/transport"
)

// source joins the subscriptions of one queue.
type source struct {
	topics    map[string]<-chan *message.Message
	close     context.CancelFunc
	unacked   *consume.UnackedTracker
	lastTag   atomic.Uint64
	unsettled sync.Map // the subscriber's own messages, by tag
}

// Consume implements [consume.Broker].
func (c *client) Consume(ctx context.Context, queue transport.Queue, budget *consume.Budget) (consume.Source, error) {
	subscriber, err := c.getSubscriber(queue.Name)
	if err != nil {
		return nil, err
	}
	// Messages are still settled after the intake has ended.
	open, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, cancel)()
	s := &source{topics: map[string]<-chan *message.Message{}, close: cancel, unacked: budget.NewTracker()}
	for _, topic := range listTopics(queue) {
		if s.topics[topic], err = subscriber.Subscribe(open, topic); err != nil {
			s.Close()
			return nil, fmt.Errorf("topic %q: %w", topic, err)
		}
	}
	return s, nil
}

func (s *source) Receive(ctx context.Context, deliver func(consume.Delivery)) error {
	group, ctx := errgroup.WithContext(ctx)
	for topic, messages := range s.topics {
		group.Go(func() error {
			for s.waitForCapacity(ctx) {
				select {
				case m, open := <-messages:
					if !open {
						return fmt.Errorf("the subscription to topic %q ended", topic)
					}
					tag := s.lastTag.Add(1)
					s.unsettled.Store(tag, m)
					delivery := consume.Delivery{Message: m.Copy(), Tag: tag}
					s.unacked.Add(delivery)
					deliver(delivery)
				case <-ctx.Done():
					return nil
				}
			}
			return nil
		})
	}
	return group.Wait()
}

// waitForCapacity blocks while the listener is over its byte budget. It reports false if ctx ends first.
func (s *source) waitForCapacity(ctx context.Context) bool {
	if s.unacked.Capacity(math.MaxInt) > 0 {
		return true
	}
	for s.unacked.Capacity(math.MaxInt) == 0 {
		select {
		case <-s.unacked.Released:
		case <-ctx.Done():
			return false
		}
	}
	s.unacked.Released.Set() // another topic's goroutine may be waiting too
	return true
}

func (s *source) Settle(acked, nacked []uint64, _ bool) ([]uint64, error) {
	settle := func(tags []uint64, method func(*message.Message) bool) {
		s.unacked.Remove(tags)
		for _, tag := range tags {
			if m, ok := s.unsettled.LoadAndDelete(tag); ok {
				method(m.(*message.Message))
			}
		}
	}
	settle(acked, (*message.Message).Ack)
	settle(nacked, (*message.Message).Nack)
	return nil, nil
}

func (s *source) Close() {
	s.close()
	s.unacked.Close()
	for _, m := range s.unsettled.Range {
		m.(*message.Message).Nack()
	}
}
