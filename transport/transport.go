// Package transport is the interface between Millbus and a broker: Watermill's Publisher and Subscriber, and
// what they lack to lose nothing. Programs pick one of its sub-packages and pass it to bus.New:
//
//	rabbitmq.New("amqp://guest:guest@localhost:5672/")
//	local.New("queues.db")
package transport

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/contracts"
)

// Transport describes a broker. One value can be shared by several buses.
type Transport interface {
	// Open checks the settings and returns a client, which connects when it is first used. The broker
	// may show name to its operators.
	Open(name string, log *slog.Logger) (Client, error)
}

// Client talks to a broker. Its Publish sends to the exchange named by the topic.
type Client interface {
	message.Publisher

	// Send returns one result for each message, in order. Nil means that the broker has it, on disk and
	// in a queue. Any error but [ErrNotTaken] and [ErrRefused] leaves that unknown, and is not attributed to a message.
	Send(ctx context.Context, messages []Outgoing) []error

	// Prepare declares or verifies a topology now; Send and Subscriber also do so when they need to.
	// An [ErrRefused] is a configuration error, and any other error an outage.
	Prepare(ctx context.Context, topology Topology) error

	// Subscriber returns a subscriber to q. A topic other than q's name is an exchange to bind it to, and
	// a q without a name takes the topic's.
	Subscriber(q Queue) Subscriber

	// Ping returns an error if the broker would not take a message now. That includes its refusal of a
	// destination from a Prepare that failed.
	Ping(ctx context.Context) error

	// Scheme names the kind of broker in addresses, as in rabbitmq://queue/orders.
	Scheme() string
}

// Subscriber delivers a queue's messages, several at once. A message's context ends when it is settled,
// or when the broker has requeued it. Close flushes the acks given so far.
type Subscriber interface {
	message.Subscriber

	// StopIntake asks for no more messages. Those delivered can still be settled. It may first deliver, for up to a
	// second, messages that the broker has already sent and would count against a delivery limit.
	StopIntake()

	// Err returns why the subscriber has lost its queue, or nil if it has not.
	Err() error
}

// Browser is a [Client] that can look into a queue. Its listeners keep dead letters in one.
type Browser interface {
	// Depth returns the number of messages that wait in a queue.
	Depth(ctx context.Context, queue string) (int, error)

	// Browse shows visit the messages that were in the queue at the call, a page at a time, and returns
	// how many of them it could not see because another reader took them first.
	Browse(ctx context.Context, queue string, visit Visitor) (unseen int, err error)
}

// ConsumerCounter is a [Browser] whose depth leaves out the messages that consumers hold.
type ConsumerCounter interface {
	// CountConsumers returns a queue's depth and its consumers, in all processes, apart from this client's calls of Browse.
	CountConsumers(ctx context.Context, queue string) (depth, consumerCount int, err error)
}

// QueueManager is a [Client] whose queues have no other tool to list or remove them.
type QueueManager interface {
	// ListQueues returns them by name.
	ListQueues(ctx context.Context) ([]QueueInfo, error)
	// RemoveQueue deletes a queue with its bindings and its messages, and returns how many messages. It refuses one that
	// has a listener.
	RemoveQueue(ctx context.Context, name string) (messageCount int, err error)
}

// QueueInfo describes a queue of a [QueueManager].
type QueueInfo struct {
	Name string `json:"name"`
	// MessageCount includes the messages that are delivered and not yet acked.
	MessageCount int      `json:"messages"`
	Exchanges    []string `json:"exchanges"`
	// HasListener is set if it was a listener's queue or dead-letter queue within the last 45 s.
	HasListener bool `json:"has_listener"`
	// ListenedAt is zero if it never was.
	ListenedAt time.Time `json:"listened_at,omitzero"`
}

// Visitor looks at a page of messages, and returns the indexes of those to remove. They are removed even
// if it also returns an error, which ends the browsing.
type Visitor func(page []contracts.Envelope) (remove []int, err error)

// Outgoing is a message and where it goes.
type Outgoing struct {
	contracts.Envelope
	To Destination
}

// Queue is what a listener needs of the broker.
type Queue struct {
	Name       string
	Bind       []Binding
	DeadLetter string // a second queue to declare, if any
	Prefetch   int    // the most deliveries that may be unsettled at once
	// Concurrency is how many messages the subscriber handles at once, or 0 if it is not known. A transport may leave
	// the rest of the prefetch to other subscribers while this one is slow.
	Concurrency int
	// Ordered asks that one subscriber at a time has any of a key's messages, in the queue's order. A
	// transport that cannot ensure that answers with [ErrRefused].
	Ordered bool
	// Temporary is for a [TemporaryQueueRemover]. The broker removes such a queue [TemporaryQueueLifetime] after its subscriber.
	Temporary bool
}

// TemporaryQueueLifetime is how long a temporary queue keeps its messages while its subscriber reconnects.
const TemporaryQueueLifetime = 2 * time.Minute

// TemporaryQueueRemover is a [Client] that has temporary queues, and so can receive replies.
type TemporaryQueueRemover interface {
	// RemoveTemporaryQueue deletes a queue whose subscriber is closed, with its messages.
	RemoveTemporaryQueue(ctx context.Context, name string) error
}

// Topology is all that a service needs of the broker.
type Topology struct {
	Destinations []Destination
	Queues       []Queue
}

// AllQueues returns the listeners' queues, and then those that senders declare.
func (t Topology) AllQueues() []Queue {
	queues := slices.Clone(t.Queues)
	for _, to := range t.Destinations {
		queues = append(queues, to.Queues()...)
	}
	return queues
}

var (
	// ErrNotTaken means that no queue took the message. That can change, so it is worth sending again.
	ErrNotTaken = errors.New("no queue took the message")
	// ErrRefused means that the broker will give the same answer until someone changes something.
	ErrRefused = errors.New("refused")
	// ErrUnavailable means that the broker could not be reached, or gave no answer.
	ErrUnavailable = errors.New("the broker is unavailable")
)

// IsOutage reports whether a result of Send leaves it unknown whether the broker has the message.
func IsOutage(err error) bool {
	return err != nil && !errors.Is(err, ErrNotTaken) && !errors.Is(err, ErrRefused)
}
