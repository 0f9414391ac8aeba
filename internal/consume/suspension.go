package consume

import (
	"context"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
)

// suspension ends a subscriber's intake until it is resumed.
type suspension struct {
	mu      sync.Mutex
	resumed chan struct{} // nil unless suspended
	intakes map[context.Context]context.CancelFunc
}

// SetSuspended leaves a queue's further messages with the broker, or takes them again. What was delivered can still be
// settled. It never blocks, and does nothing unless [CanSuspend].
func SetSuspended(subscriber message.Subscriber, isSuspended bool) {
	if CanSuspend(subscriber) {
		subscriber.(*Subscriber).suspension.set(isSuspended)
	}
}

// CanSuspend reports whether a subscriber's broker is known to keep messages while nobody consumes them.
func CanSuspend(subscriber message.Subscriber) bool {
	own, ok := subscriber.(*Subscriber)
	return ok && !own.MustStaySubscribed
}

func (s *suspension) set(isSuspended bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case isSuspended && s.resumed == nil:
		s.resumed = make(chan struct{})
		for _, cancel := range s.intakes {
			cancel()
		}
	case !isSuspended && s.resumed != nil:
		close(s.resumed)
		s.resumed = nil
	}
}

// beginIntake waits until the subscriber is not suspended, and returns a context that ends when it is again.
func (s *suspension) beginIntake(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.resumed != nil && ctx.Err() == nil {
		resumed := s.resumed
		s.mu.Unlock()
		select {
		case <-resumed:
		case <-ctx.Done():
		}
		s.mu.Lock()
	}
	s.intakes[ctx] = cancel
	return ctx, func() {
		cancel()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.intakes, ctx)
	}
}
