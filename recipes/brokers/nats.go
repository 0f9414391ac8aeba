package brokers

import (
	"context"
	"errors"
	"time"

	wmnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"

	"github.com/millbus/millbus/transport/pubsub"
)

const consumerCheckInterval = 5 * time.Second

// JetStream keeps each topic in a NATS stream, whose name cannot contain a dot.
func JetStream(url string) (message.Publisher, pubsub.Subscribers, error) {
	options := []nats.Option{nats.MaxReconnects(-1)}
	publisher, err := wmnats.NewPublisher(wmnats.PublisherConfig{URL: url, NatsOptions: options, JetStream: wmnats.JetStreamConfig{AutoProvision: true}}, nil)
	return publisher, func(queue string) (message.Subscriber, error) {
		conn, err := nats.Connect(url, options...)
		if err != nil {
			return nil, err
		}
		js, jsErr := conn.JetStream()
		subscriber, err := wmnats.NewSubscriberWithNatsConn(conn, wmnats.SubscriberSubscriptionConfig{
			QueueGroupPrefix: queue, SubscribersCount: 8,
			// Without ManualAck, nats.go acks a message whose handling was interrupted or timed out.
			JetStream: wmnats.JetStreamConfig{DurablePrefix: queue, SubscribeOptions: []nats.SubOpt{nats.AckExplicit(), nats.ManualAck()}},
		}, nil)
		if err := errors.Join(jsErr, err); err != nil {
			conn.Close()
			return nil, err
		}
		return durableSubscriber{subscriber, js, queue}, nil
	}, err
}

// durableSubscriber creates each consumer before it subscribes. nats.go deletes a consumer that it created
// itself when that subscription ends, even if other replicas use it.
type durableSubscriber struct {
	*wmnats.Subscriber
	js    nats.JetStreamContext
	queue string
}

func (s durableSubscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	consumer, err := s.ensureConsumer(topic)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	messages, err := s.Subscriber.Subscribe(ctx, topic)
	if err != nil {
		cancel()
		return nil, err
	}
	go func() {
		defer cancel() // ends the subscription, so that Millbus subscribes again
		s.waitUntilDeleted(ctx, consumer)
	}()
	return messages, nil
}

func (s durableSubscriber) ensureConsumer(topic string) (*nats.ConsumerInfo, error) {
	if err := s.SubscribeInitialize(topic); err != nil {
		return nil, err
	}
	consumer, err := s.js.ConsumerInfo(topic, s.queue)
	if !errors.Is(err, nats.ErrConsumerNotFound) {
		return consumer, err
	}
	// Replicas that start together send the same configuration, which is idempotent.
	return s.js.AddConsumer(topic, &nats.ConsumerConfig{
		Durable: s.queue, DeliverGroup: s.queue, DeliverSubject: nats.InboxPrefix + "millbus." + topic + "." + s.queue,
		FilterSubject: topic, AckPolicy: nats.AckExplicitPolicy,
	})
}

// waitUntilDeleted polls, because NATS does not notify a queue subscription that its consumer was deleted.
func (s durableSubscriber) waitUntilDeleted(ctx context.Context, consumer *nats.ConsumerInfo) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(consumerCheckInterval):
		}
		current, err := s.js.ConsumerInfo(consumer.Stream, consumer.Name)
		deleted := errors.Is(err, nats.ErrConsumerNotFound) || errors.Is(err, nats.ErrStreamNotFound)
		replaced := err == nil && current.Config.DeliverSubject != consumer.Config.DeliverSubject
		if deleted || replaced {
			return
		}
	}
}
