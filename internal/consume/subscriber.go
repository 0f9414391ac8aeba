// Package consume is the part of a Watermill Subscriber that every transport shares: it reconnects,
// hands out messages, batches their acks, and flushes those at the end.
package consume

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

// IntakeStopTimeout bounds how long a subscriber hands out deliveries after StopIntake.
const IntakeStopTimeout = time.Second

// Delivery is a message, and the tag by which its source knows it.
type Delivery struct {
	Message        *message.Message
	Tag            uint64
	Redelivered    bool
	RequeueLimited bool // see [Acknowledger.RequeueLimited]
}

// Source is one uninterrupted subscription to a queue.
type Source interface {
	// Receive calls deliver for each message, until ctx ends or the source is lost. After ctx ends it first
	// delivers the requeue-limited messages that the broker has already sent, for up to [IntakeStopTimeout].
	Receive(ctx context.Context, deliver func(Delivery)) error
	// Settle is called by one goroutine at a time. Unless all is set, it may defer acks that will be
	// cheaper later, and returns those.
	Settle(acked, nacked []uint64, all bool) (deferred []uint64, err error)
	// Close requeues what is unsettled. It may be called during Settle, and must not block for long.
	Close()
}

// Broker is what a transport supplies.
type Broker interface {
	Prepare(ctx context.Context, topology transport.Topology) error
	// Consume ensures that the queue exists, and starts a consumer that stays within budget. If ctx ends
	// after the broker may have sent messages, it still returns the source, within [IntakeStopTimeout].
	Consume(ctx context.Context, queue transport.Queue, budget *Budget) (Source, error)
}

// Subscriber implements [transport.Subscriber].
type Subscriber struct {
	// MustStaySubscribed is set if the broker may drop what is published while the queue has no consumer.
	MustStaySubscribed bool

	broker Broker
	queue  transport.Queue
	log    *slog.Logger
	watch  *outage.Monitor
	// refusal is the last attempt's error if that was an ErrRefused. An outage keeps its first cause, which can hide it.
	refusal atomic.Pointer[error]
	// byAcknowledger is set if a message's own Ack and Nack are ignored, and so do not end its context.
	byAcknowledger bool
	budget         Budget
	suspension     suspension

	open, taking      context.Context
	close, stopIntake context.CancelFunc
	mu                sync.Mutex // orders Subscribe with StopIntake and Close
	subscriptions     sync.WaitGroup
	intakes           sync.WaitGroup // subscriptions that may still hand out a message
}

// NewSubscriber returns a subscriber to queue that logs outages to log.
func NewSubscriber(broker Broker, queue transport.Queue, log *slog.Logger) *Subscriber {
	queue.Prefetch = max(queue.Prefetch, 1)
	log = log.With("listener", queue.Name)
	s := &Subscriber{broker: broker, queue: queue, log: log, watch: outage.NewMonitor(log, "broker")}
	s.suspension.intakes = map[context.Context]context.CancelFunc{}
	s.open, s.close = context.WithCancel(context.Background())
	s.taking, s.stopIntake = context.WithCancel(context.Background())
	return s
}

// SettleByAcknowledger promises, before Subscribe, that each of a subscriber's messages is settled through its
// [Acknowledger]. A router acks when its handler returns, so that must end with finish. A [Subscriber] is told to
// ignore that ack, which avoids two waiting goroutines for each message; for any other, finish waits.
func SettleByAcknowledger(subscriber message.Subscriber) (finish message.NoPublishHandlerFunc) {
	if own, ok := subscriber.(*Subscriber); ok {
		own.byAcknowledger = true
		return func(*message.Message) error { return nil }
	}
	return func(m *message.Message) error {
		if !waitForAck(m.Context(), m) {
			return context.Canceled // a nack that the router does not log
		}
		return nil
	}
}

func (s *Subscriber) resolveQueue(topic string) transport.Queue {
	queue := s.queue
	if topic != queue.Name {
		queue.Name = cmp.Or(queue.Name, topic)
		queue.Bind = append([]transport.Binding{{Exchange: topic}}, queue.Bind...)
	}
	return queue
}

// SubscribeInitialize declares what Subscribe would.
func (s *Subscriber) SubscribeInitialize(topic string) error {
	return s.broker.Prepare(s.open, transport.Topology{Queues: []transport.Queue{s.resolveQueue(topic)}})
}

// Subscribe returns at once, and connects in the background.
func (s *Subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open.Err() != nil {
		return nil, errors.New("the subscriber is closed")
	}
	out := make(chan *message.Message)
	intakeDone := func() {}
	if s.taking.Err() == nil {
		s.intakes.Add(1)
		intakeDone = sync.OnceFunc(s.intakes.Done)
	}
	s.subscriptions.Go(func() {
		defer close(out)
		ctx, cancel := wake.MergeCancel(ctx, s.open)
		defer cancel()
		s.run(ctx, s.resolveQueue(topic), out, intakeDone)
	})
	return out, nil
}

func (s *Subscriber) run(ctx context.Context, queue transport.Queue, out chan<- *message.Message, intakeDone func()) {
	taking, cancel := wake.MergeCancel(ctx, s.taking)
	defer cancel()
	var sessions sync.WaitGroup
	defer sessions.Wait()
	for taking.Err() == nil {
		intake, endIntake := s.suspension.beginIntake(taking)
		if source := s.openSource(intake, queue); source != nil {
			// A suspended session goes on settling beside the next, so that a slow handler does not delay a resume.
			intakeEnded := wake.New()
			sessions.Go(func() {
				defer intakeEnded.Set()
				s.watch.Observe(intake, s.serve(ctx, intake, source, out, intakeEnded.Set))
			})
			<-intakeEnded
			wake.Sleep(intake, outage.NewBackOff().NextBackOff())
		}
		endIntake()
	}
	intakeDone()
	<-ctx.Done()
}

// openSource returns nil if ctx ends first.
func (s *Subscriber) openSource(ctx context.Context, queue transport.Queue) (source Source) {
	if ctx.Err() != nil {
		return nil
	}
	err := s.watch.Retry(ctx, func() (err error) {
		source, err = s.broker.Consume(ctx, queue, &s.budget)
		s.recordRefusal(err)
		return err
	})
	if err != nil {
		return nil
	}
	return source
}

func (s *Subscriber) recordRefusal(err error) {
	if !errors.Is(err, transport.ErrRefused) {
		s.refusal.Store(nil)
		return
	}
	previous := s.refusal.Swap(&err)
	outageCause := s.watch.Err()
	if previous == nil && outageCause != nil && !errors.Is(outageCause, transport.ErrRefused) {
		s.log.Error("the broker refuses the listener", "error", text.FormatError(err))
	}
}

// StopIntake implements [transport.Subscriber]. It returns once the requeue-limited deliveries that the broker has already
// sent are handed out, or after [IntakeStopTimeout].
func (s *Subscriber) StopIntake() {
	s.mu.Lock()
	s.stopIntake()
	s.mu.Unlock()
	stopped := make(chan struct{})
	go func() {
		s.intakes.Wait()
		close(stopped)
	}()
	select {
	case <-stopped:
	case <-time.After(IntakeStopTimeout):
	}
}

// Err implements [transport.Subscriber].
func (s *Subscriber) Err() error {
	if refusal := s.refusal.Load(); refusal != nil {
		return *refusal
	}
	return s.watch.Err()
}

// Close ends every subscription, and returns once their acks are flushed.
func (s *Subscriber) Close() error {
	s.mu.Lock()
	s.close()
	s.mu.Unlock()
	s.subscriptions.Wait()
	return nil
}
