package consume

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/millbus/millbus/internal/wake"
)

const (
	// ackDelay is how long an ack may wait for others to share its frame.
	ackDelay = 5 * time.Millisecond
	// maxAckDelay is how long an ack may wait for those of slower messages before it.
	maxAckDelay = 100 * time.Millisecond
)

// ackBatcher passes acks and nacks to a source in batches.
type ackBatcher struct {
	source   Source
	prefetch int
	// begun is set by a batch's first settlement, and due once it should wait no longer.
	begun, due wake.Signal

	mu   sync.Mutex
	next settlements
	// reached is set once addedCount has reached awaitedCount.
	addedCount, awaitedCount int
	reached                  wake.Signal
}

type settlements struct {
	acked, nacked []uint64
	awaited       []chan<- struct{} // closed once they have been sent
}

func newAckBatcher(source Source, prefetch int) *ackBatcher {
	return &ackBatcher{source: source, prefetch: prefetch, begun: wake.New(), due: wake.New()}
}

// add never blocks. If flushed is set, the settlement goes at once, and flushed is closed afterwards.
func (s *ackBatcher) add(tag uint64, acked bool, flushed chan<- struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if acked {
		s.next.acked = append(s.next.acked, tag)
	} else {
		s.next.nacked = append(s.next.nacked, tag)
	}
	if flushed != nil {
		s.next.awaited = append(s.next.awaited, flushed)
	}
	s.addedCount++
	if s.addedCount == s.awaitedCount {
		s.reached.Set()
	}
	s.begun.Set()
	if flushed != nil || len(s.next.acked)+len(s.next.nacked) >= s.prefetch/4 {
		s.due.Set()
	}
}

// notifyAfter returns a channel that is ready once settlementCount settlements have been added in all.
func (s *ackBatcher) notifyAfter(settlementCount int) <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.awaitedCount, s.reached = settlementCount, wake.New()
	if s.addedCount >= settlementCount {
		s.reached.Set()
	}
	return s.reached
}

func (s *ackBatcher) takeBatch() (batch settlements) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.begun, s.due = wake.New(), wake.New() // unset, for the next batch
	batch, s.next = s.next, settlements{}
	return batch
}

// run returns the first failure once ctx has ended and the last batch has been sent. It calls failed as it fails.
func (s *ackBatcher) run(ctx context.Context, failed func()) (err error) {
	var deferred []uint64 // acks that the source has deferred
	lastFlushAt := time.Now()
	for open := true; open; {
		if len(deferred) == 0 {
			select {
			case <-s.begun:
			case <-ctx.Done():
			}
		}
		open = s.due.Wait(ctx, ackDelay)
		batch := s.takeBatch()
		acked := slices.Concat(deferred, batch.acked)
		deferred = nil
		if err == nil && len(acked)+len(batch.nacked) > 0 {
			all := !open || len(batch.awaited) > 0 || 2*len(acked) >= s.prefetch || time.Since(lastFlushAt) > maxAckDelay
			if deferred, err = s.source.Settle(acked, batch.nacked, all); err != nil {
				failed()
			}
		}
		for _, flushed := range batch.awaited {
			close(flushed)
		}
		if len(deferred) == 0 {
			lastFlushAt = time.Now()
		}
	}
	return err
}
