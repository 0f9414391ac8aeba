package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/testhook"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

// MaxDelayInMemory keeps an unacked delivery well within RabbitMQ's consumer timeout of 30 minutes.
const MaxDelayInMemory = 10 * time.Minute

// memoryStore is the deliveryStore of a listener without a database. A message stays unacked until it is completed.
type memoryStore struct {
	ready           chan<- *delivery
	send            func(context.Context, ...transport.Outgoing) error
	queue           string
	deadLetterQueue transport.Destination
	canSuspend      bool
	testHooks       testhook.Kit

	mu    sync.Mutex
	state flow.State
	held  map[*delivery]wake.Signal // each signal makes its delivery ready
}

func newMemoryStore(config Config, ready chan<- *delivery) *memoryStore {
	return &memoryStore{
		ready: ready, send: config.Send, queue: config.Queue.Name, deadLetterQueue: config.DeadLetterQueue,
		canSuspend: consume.CanSuspend(config.Subscriber), testHooks: config.TestHooks, held: map[*delivery]wake.Signal{},
	}
}

func (*memoryStore) lease(context.Context, *delivery) (bool, error) { return true, nil }

func (*memoryStore) beginAttempt(ctx context.Context, _ []*delivery) (context.Context, executor.Transactor, func()) {
	return ctx, nil, func() {}
}

func (*memoryStore) markProcessed(context.Context, *delivery) (bool, error) { return true, nil }

func (s *memoryStore) park(_ context.Context, d *delivery, delay time.Duration) (bool, error) {
	if d.totalRetryDelay > MaxDelayInMemory {
		return false, fmt.Errorf("%w: without a database its delays may total %v", errNotStorable, MaxDelayInMemory)
	}
	s.enqueueAfter(d, delay, true)
	return true, nil
}

func (s *memoryStore) enqueueAfter(d *delivery, delay time.Duration, isCooldown bool) {
	next := new(*d) // a copy, since the caller still reads d
	if s.testHooks != nil && delay > 0 {
		s.testHooks.Hold(s.queue, delay, isCooldown, func() { s.enqueue(next) })
		return
	}
	go func() {
		if wake.Sleep(next.acknowledger.Session, delay) {
			s.enqueue(next)
		}
	}()
}

func (s *memoryStore) enqueue(d *delivery) {
	select {
	case s.ready <- d:
	case <-d.acknowledger.Session.Done():
	}
}

// parkForFlowControl requeues a delivery at once under a pause, so that other replicas get it, and otherwise once it is too old.
func (s *memoryStore) parkForFlowControl(ctx context.Context, d *delivery, delay time.Duration) (bool, error) {
	remaining := MaxDelayInMemory - time.Since(d.receivedAt)
	s.mu.Lock()
	mustRequeue := remaining <= 0 || s.state.Pause != nil && s.canSuspend
	switch {
	case mustRequeue:
	case delay > 0 || !s.state.IsClosed():
		s.enqueueAfter(d, min(delay, remaining), false)
	default:
		next := new(*d)
		released := wake.New()
		s.held[next] = released
		go s.waitForGate(next.acknowledger.Session, next, released, remaining)
	}
	s.mu.Unlock()
	if mustRequeue {
		return true, s.requeue(ctx, d)
	}
	return true, nil
}

func (s *memoryStore) waitForGate(session context.Context, d *delivery, released wake.Signal, timeout time.Duration) {
	released.Wait(session, timeout)
	s.mu.Lock()
	_, isHeld := s.held[d] // or else a trial has it
	delete(s.held, d)
	s.mu.Unlock()
	if isHeld {
		s.enqueue(d)
	}
}

// requeue publishes a copy of a requeue-limited delivery, since a nack would count toward its deletion.
func (s *memoryStore) requeue(ctx context.Context, d *delivery) error {
	if !d.isRequeueLimited() {
		d.settle((*consume.Acknowledger).Nack)
		return nil
	}
	err := s.send(ctx, transport.Outgoing{Envelope: d.Envelope, To: transport.Destination{Queue: s.queue}})
	if err == nil {
		d.ack()
	}
	return err
}

func (s *memoryStore) notifyGateChanged(state flow.State) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state = state
	if state.Pause != nil || state.Breaker == nil {
		for _, released := range s.held {
			released.Set()
		}
	}
}

// takeLeastFailed returns the held delivery with the fewest failures, the oldest of those, or nil.
func (s *memoryStore) takeLeastFailed() *delivery {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.held) == 0 {
		return nil
	}
	d := slices.MinFunc(slices.Collect(maps.Keys(s.held)), func(a, b *delivery) int {
		return cmp.Or(a.Attempts+a.retryState.TrialFailures-b.Attempts-b.retryState.TrialFailures, a.receivedAt.Compare(b.receivedAt))
	})
	s.held[d].Set()
	delete(s.held, d)
	return d
}

func (s *memoryStore) deadLetter(ctx context.Context, _ *delivery, letter deadletter.Letter) (bool, error) {
	return true, s.send(ctx, transport.Outgoing{Envelope: letter.ToEnvelope(), To: s.deadLetterQueue})
}

func (*memoryStore) isOutage(_ context.Context, failure error) bool {
	return errors.Is(failure, transport.ErrUnavailable)
}
