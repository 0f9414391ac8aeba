package rabbitmq

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

// libraryBufferDelay allows for the goroutines between the library's socket reader and a backlog.
const libraryBufferDelay = 20 * time.Millisecond

// source consumes a queue on a channel of a shared connection. It reads every delivery into its backlog at once, and
// hands them out within the listener's budget.
type source struct {
	consumer          *consumer
	releaseConnection func()
	backlog           *backlog
	budget            *consume.Budget
	unacked           *consume.UnackedTracker // those that were handed out

	received      wake.Signal
	budgetChanged wake.Signal
	lost          chan error
	// requeueLimitedAt is when the consumer started or last received a requeue-limited delivery, or nil after any other. The
	// broker sends requeued messages first.
	requeueLimitedAt atomic.Pointer[time.Time]
}

// Consume implements [consume.Broker].
func (c *client) Consume(ctx context.Context, queue transport.Queue, budget *consume.Budget) (consume.Source, error) {
	var dedicatedTo string
	if _, isolated := c.isolatedQueues.Load(queue.Name); isolated {
		dedicatedTo = queue.Name
	}
	conn, release, err := c.pool.acquire(ctx, dedicatedTo)
	if err != nil {
		return nil, err
	}
	s := &source{
		consumer: &consumer{conn: conn, queue: queue}, releaseConnection: release,
		backlog: &backlog{log: c.log.With("listener", queue.Name)}, budget: budget, unacked: budget.NewTracker(),
		received: wake.New(), budgetChanged: wake.New(), lost: make(chan error, 1),
	}
	if err := c.startSource(ctx, s); err != nil {
		// The broker closes the whole connection over a quorum queue that has no leader.
		if conn.IsClosed() && hasCode(conn.waitForCloseReason(), amqp.InternalError) {
			c.isolatedQueues.Store(queue.Name, true)
		}
		s.Close()
		return nil, err
	}
	c.isolatedQueues.Delete(queue.Name)
	return s, nil
}

func (c *client) startSource(ctx context.Context, s *source) error {
	conn, queue := s.consumer.conn, s.consumer.queue
	exclusive, err := wake.CallWithContext(ctx, func() (bool, error) { return c.topology.ensureListener(conn, queue) })
	if err != nil {
		return err
	}
	if exclusive {
		return s.startExclusively(ctx, c.log)
	}
	if queue.Ordered {
		s.consumer.queue.Prefetch = orderedPrefetch
	}
	return classifyTopologyError("queue", queue.Name, s.start(ctx, false))
}

func (s *source) start(ctx context.Context, exclusive bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	ctx, cancel := wake.WithGracePeriod(ctx, consume.IntakeStopTimeout) // the broker may send requeue-limited deliveries
	defer cancel()
	deliveries, err := wake.CallWithContext(ctx, func() (<-chan amqp.Delivery, error) { return s.consumer.start(exclusive) })
	if err != nil {
		return err
	}
	if !exclusive { // only a classic queue has an exclusive consumer
		s.requeueLimitedAt.Store(new(time.Now()))
	}
	go func() { s.lost <- s.fillBacklog(deliveries) }()
	return nil
}

// fillBacklog runs until the subscription ends, and returns the cause.
func (s *source) fillBacklog(deliveries <-chan amqp.Delivery) error {
	for {
		select {
		case d, open := <-deliveries:
			if !open {
				return s.consumer.getCloseReason()
			}
			s.pushDelivery(restoreHeaders(d))
		case <-s.budgetChanged:
		}
		replacement, err := s.consumer.adjustPrefetch(s.budget.UnreservedBytes())
		if err != nil {
			return err
		}
		if replacement != nil {
			deliveries = replacement
		}
	}
}

func (s *source) pushDelivery(d amqp.Delivery) {
	s.consumer.trackDelivery(d)
	s.backlog.push(d, s.unacked.FreeBytes())
	if isRequeueLimited(d) {
		s.requeueLimitedAt.Store(new(time.Now()))
	} else {
		s.requeueLimitedAt.Store(nil)
	}
	s.received.Set()
}

func (s *source) Receive(ctx context.Context, deliver func(consume.Delivery)) error {
	for ctx.Err() == nil {
		if len(s.lost) == 0 && s.backlog.getLength() > 0 && s.unacked.Capacity(s.consumer.queue.Prefetch) > 0 {
			if err := s.deliverNext(deliver); err != nil {
				return err
			}
			continue
		}
		select {
		case err := <-s.lost:
			return err
		case <-s.received:
		case <-s.unacked.Released:
			s.budgetChanged.Set()
		case <-ctx.Done():
		}
	}
	s.consumer.stopping.Store(true)
	err := s.deliverRequeueLimited(deliver)
	s.backlog.close()
	if !s.consumer.queue.Ordered { // or the next consumer would start while this one still has earlier messages
		go s.consumer.cancel() // the write may block
	}
	return err
}

func (s *source) deliverNext(deliver func(consume.Delivery)) error {
	d, err := s.backlog.pop()
	if err != nil {
		return err
	}
	delivery := consume.Delivery{Message: toReceivedEnvelope(d).Message(), Tag: d.DeliveryTag, Redelivered: d.Redelivered, RequeueLimited: isRequeueLimited(d)}
	s.unacked.Add(delivery)
	deliver(delivery)
	return nil
}

// deliverRequeueLimited hands out the requeue-limited deliveries that the broker has sent, regardless of the budget, since closing
// the channel would count them again.
func (s *source) deliverRequeueLimited(deliver func(consume.Delivery)) error {
	ctx, cancel := context.WithTimeout(context.Background(), consume.IntakeStopTimeout)
	defer cancel()
	var flushed chan struct{}
	var requeueLimitedAtFlush *time.Time
	for complete := false; ctx.Err() == nil; {
		requeueLimitedAt := s.requeueLimitedAt.Load()
		if s.backlog.hasRequeueLimited() {
			if err := s.deliverNext(deliver); err != nil {
				return err
			}
			continue
		}
		if complete || requeueLimitedAt == nil || time.Since(*requeueLimitedAt) > consume.IntakeStopTimeout {
			return nil
		}
		if flushed == nil {
			flushed, requeueLimitedAtFlush = s.startFlush(), requeueLimitedAt
		}
		select {
		case err := <-s.lost:
			return err
		case <-s.received:
		case <-flushed:
			flushed, complete = nil, s.requeueLimitedAt.Load() == requeueLimitedAtFlush
		case <-ctx.Done():
		}
	}
	return nil
}

// startFlush returns a channel that is closed once the deliveries that are in flight are in the backlog.
func (s *source) startFlush() chan struct{} {
	flushed := make(chan struct{})
	go func() {
		s.consumer.waitForInFlight()
		time.AfterFunc(libraryBufferDelay, func() { close(flushed) })
	}()
	return flushed
}

func (s *source) Settle(acked, nacked []uint64, all bool) (deferred []uint64, err error) {
	s.unacked.Remove(slices.Concat(acked, nacked))
	return s.consumer.settle(acked, nacked, all)
}

func (s *source) Close() {
	s.consumer.stopping.Store(true)
	s.backlog.close()
	s.unacked.Close()
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		s.consumer.close()
	}()
	select {
	case <-closed:
	case <-time.After(closeTimeout):
	}
	s.releaseConnection()
}
