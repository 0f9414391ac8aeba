package consume

import (
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/internal/wake"
)

// budgetBytes is the total size of message bodies above which a listener takes no more deliveries.
const budgetBytes = 64 << 20

// Budget holds the bytes that a listener has reserved outside its unacked deliveries. It outlives sources.
type Budget struct {
	reservedBytes atomic.Int64
	trackers      sync.Map // of *UnackedTracker, which a release wakes
}

// ReserveBytes counts bytes that the listener holds outside its unacked deliveries against the subscriber's byte
// budget, until release is called. It never blocks, and does nothing for a subscriber from another package.
func ReserveBytes(subscriber message.Subscriber, bytes int) (release func()) {
	own, ok := subscriber.(*Subscriber)
	if !ok {
		return func() {}
	}
	budget := &own.budget
	budget.reservedBytes.Add(int64(bytes))
	return sync.OnceFunc(func() {
		budget.reservedBytes.Add(-int64(bytes))
		for tracker := range budget.trackers.Range {
			tracker.(*UnackedTracker).Released.Set()
		}
	})
}

// UnreservedBytes returns the part of the budget that is left for deliveries. It can be negative.
func (b *Budget) UnreservedBytes() int { return budgetBytes - int(b.reservedBytes.Load()) }

// UnackedTracker counts one source's unacked deliveries against a [Budget].
type UnackedTracker struct {
	// Released is set whenever the capacity may have grown.
	Released wake.Signal

	budget *Budget
	mu     sync.Mutex
	sizes  map[uint64]int
	bytes  int
}

// NewTracker returns an empty tracker, which the caller must close.
func (b *Budget) NewTracker() *UnackedTracker {
	tracker := &UnackedTracker{Released: wake.New(), budget: b, sizes: map[uint64]int{}}
	b.trackers.Store(tracker, true)
	return tracker
}

// Close detaches the tracker from its budget.
func (t *UnackedTracker) Close() { t.budget.trackers.Delete(t) }

// Add counts a delivery.
func (t *UnackedTracker) Add(d Delivery) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sizes[d.Tag] = len(d.Message.Payload)
	t.bytes += len(d.Message.Payload)
}

// Remove stops counting deliveries.
func (t *UnackedTracker) Remove(tags []uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, tag := range tags {
		t.bytes -= t.sizes[tag]
		delete(t.sizes, tag)
	}
	t.Released.Set()
}

// FreeBytes returns what is left of the budget. It can be negative.
func (t *UnackedTracker) FreeBytes() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.budget.UnreservedBytes() - t.bytes
}

// Capacity returns how many more deliveries may be taken.
func (t *UnackedTracker) Capacity(prefetch int) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.bytes > t.budget.UnreservedBytes() {
		return 0
	}
	return prefetch - len(t.sizes)
}
