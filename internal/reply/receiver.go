package reply

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
	"uuid"

	"golang.org/x/sync/semaphore"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

const (
	prefetch      = 1024
	removeTimeout = 2 * time.Second
)

// ErrStopped ends the requests of a bus that stops.
var ErrStopped = errors.New("the bus has stopped")

// Receiver owns a bus's reply queue, which it declares at the first request.
type Receiver struct {
	client    transport.Client
	telemetry *telemetry.Telemetry
	queue     transport.Queue

	open     context.Context
	close    context.CancelFunc
	openLock *semaphore.Weighted
	// These are set under openLock.
	isDeclared bool // possibly
	subscriber transport.Subscriber
	receiving  sync.WaitGroup

	mu      sync.Mutex
	waiters map[waiterKey][]chan contracts.Envelope
}

type waiterKey struct{ tenant, requestID string }

// NewReceiver does no I/O.
func NewReceiver(client transport.Client, telemetry *telemetry.Telemetry) *Receiver {
	r := &Receiver{
		client: client, telemetry: telemetry, queue: transport.Queue{Name: queuePrefix + uuid.New().String(), Prefetch: prefetch, Temporary: true},
		openLock: semaphore.NewWeighted(1), waiters: map[waiterKey][]chan contracts.Envelope{},
	}
	r.open, r.close = context.WithCancel(context.Background())
	return r
}

// Request sends the copies of a request, and returns the first answer.
func (r *Receiver) Request(ctx context.Context, copies []transport.Outgoing, replyType string) (answer contracts.Envelope, err error) {
	ctx, cancel := wake.MergeCancel(ctx, r.open)
	defer cancel()
	defer func() {
		if err != nil && r.open.Err() != nil {
			err = ErrStopped
		}
	}()
	if err := r.subscribe(ctx); err != nil {
		return answer, err
	}
	request := copies[0].Envelope
	for _, m := range copies {
		if replyType == AcknowledgementType {
			m.Headers[contracts.HeaderAckRequested] = "true"
		} else {
			m.Headers[contracts.HeaderReplyRequested] = replyType
		}
		m.Headers[contracts.HeaderReplyURI] = text.FormatQueueURI(r.client.Scheme(), r.queue.Name)
		m.Headers[contracts.HeaderConversationID] = request.ID // which a reply echoes
	}
	answers, removeWaiter := r.addWaiter(waiterKey{request.Tenant(), request.ID})
	defer removeWaiter()

	// The reply can arrive before the broker's confirm, which waits for its disk.
	sent := make(chan error, 1)
	go func() { sent <- r.send(ctx, copies) }()
	for done := (<-chan struct{})(nil); ; {
		select {
		case answer := <-answers:
			return answer, nil
		case <-done:
			return answer, fmt.Errorf("no reply came: %w", ctx.Err())
		case err := <-sent:
			if err != nil {
				return answer, err
			}
			done = ctx.Done()
		}
	}
}

// send repeats a request of which it is unknown whether the broker has it, until ctx ends.
func (r *Receiver) send(ctx context.Context, copies []transport.Outgoing) error {
	delays := outage.NewBackOff()
	for {
		err := cmp.Or(r.telemetry.Instrument(r.client).Send(ctx, copies)...)
		if !transport.IsOutage(err) {
			return err
		}
		if !wake.Sleep(ctx, delays.NextBackOff()) {
			return fmt.Errorf("%w; the broker did not confirm the request: %w", ctx.Err(), err)
		}
	}
}

func (r *Receiver) addWaiter(key waiterKey) (_ <-chan contracts.Envelope, remove func()) {
	answers := make(chan contracts.Envelope, 1)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waiters[key] = append(r.waiters[key], answers)
	return answers, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.waiters[key] = slices.DeleteFunc(r.waiters[key], func(other chan contracts.Envelope) bool { return other == answers })
		if len(r.waiters[key]) == 0 {
			delete(r.waiters, key)
		}
	}
}

func (r *Receiver) subscribe(ctx context.Context) error {
	if _, ok := r.client.(transport.TemporaryQueueRemover); !ok {
		return fmt.Errorf("%w: the transport has no temporary queues for replies", errors.ErrUnsupported)
	}
	if err := r.openLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer r.openLock.Release(1)
	if r.subscriber != nil || r.open.Err() != nil {
		return r.open.Err()
	}
	r.isDeclared = true
	if err := r.client.Prepare(ctx, transport.Topology{Queues: []transport.Queue{r.queue}}); err != nil {
		return fmt.Errorf("declare the reply queue: %w", err)
	}
	subscriber := r.client.Subscriber(r.queue)
	messages, err := subscriber.Subscribe(r.open, r.queue.Name)
	if err != nil {
		return errors.Join(err, subscriber.Close())
	}
	r.subscriber = subscriber
	r.receiving.Go(func() {
		for m := range messages {
			r.deliver(contracts.FromMessage(m))
			m.Ack()
		}
	})
	return nil
}

// deliver gives an answer to one waiter, since each request under an id gets an answer of its own.
func (r *Receiver) deliver(answer contracts.Envelope) {
	r.mu.Lock()
	defer r.mu.Unlock()
	key := waiterKey{answer.Tenant(), answer.Headers[contracts.HeaderConversationID]}
	if len(r.waiters[key]) == 0 && key.tenant == "" && answer.Headers[contracts.HeaderWolverineVersion] != "" {
		key = r.findOnlyKey(key)
	}
	waiters := r.waiters[key]
	if len(waiters) == 0 {
		r.telemetry.CountEvent(r.open, telemetry.ReplyDropped, "", 1)
		return
	}
	waiters[0] <- answer
	r.waiters[key] = waiters[1:]
}

// findOnlyKey returns the key of the one tenant that waits for an id, since Wolverine's answer need not name it.
func (r *Receiver) findOnlyKey(withoutTenant waiterKey) waiterKey {
	keys := slices.DeleteFunc(slices.Collect(maps.Keys(r.waiters)), func(key waiterKey) bool { return key.requestID != withoutTenant.requestID })
	if len(keys) != 1 {
		return withoutTenant
	}
	return keys[0]
}

// Close fails the requests that wait, and removes the queue.
func (r *Receiver) Close() error {
	r.close()
	_ = r.openLock.Acquire(context.Background(), 1) // fails only if its context ends
	defer r.openLock.Release(1)
	var err error
	if r.subscriber != nil {
		err = r.subscriber.Close()
		r.receiving.Wait()
	}
	if r.isDeclared {
		ctx, cancel := context.WithTimeout(context.Background(), removeTimeout)
		defer cancel()
		_ = r.client.(transport.TemporaryQueueRemover).RemoveTemporaryQueue(ctx, r.queue.Name) // or else it expires
	}
	return err
}
