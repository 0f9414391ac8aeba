package consumer

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/wake"
)

const (
	// maxKeyQueueLength is the most deliveries of one key that stay in memory while workers are free.
	maxKeyQueueLength = 128
	// stallTimeout is how long a key's handler may run before the deliveries behind it move into the inbox.
	stallTimeout = time.Second
)

// keyStore is the inbox as a [keyScheduler] needs it.
type keyStore interface {
	// findStoredKeys returns those of the keys that have a stored message. It fails only during shutdown.
	findStoredKeys(keyHashes []int64) (map[int64]int64, error)
	checkSize(d *delivery) error
	// store appends deliveries of one key and acks them. It fails only during shutdown.
	store(deliveries []*delivery) error
	// setFence returns nil if it cannot set one.
	setFence(entry inboxdb.Entry) keyFence
}

// keyFence is an [inboxdb.Fence].
type keyFence interface {
	Remove(context.Context) error
	Restore(context.Context) error
}

// keyScheduler gives an ordered listener's workers one delivery of each key at a time. If the inbox has a message
// of that key, the deliveries are stored behind it instead, and so hold no prefetch slot.
type keyScheduler struct {
	store     keyStore
	lifecycle *lifecycle
	ready     chan<- *delivery
	// A key with more waiting deliveries than maxWaiting, or than maxWaitingIfStalled, would keep other keys out of
	// the prefetch.
	maxWaiting, maxWaitingIfStalled int

	changed    wake.Signal
	storeSlots *semaphore.Weighted
	drained    chan struct{} // closed once no worker will release a key
	watchers   sync.WaitGroup

	mu     sync.Mutex
	queues map[int64]*keyQueue
	idle   []*keyQueue // those that have deliveries, and none in progress
}

// keyQueue holds the deliveries of one key that no worker has yet, in the broker's order.
type keyQueue struct {
	keyHash int64
	// storedHashes are those under which the inbox may have messages of the key.
	storedHashes []int64
	waiting      []*delivery
	head         *keyHead // nil unless a worker has one
}

// keyHead is the delivery of a key that was given to the workers.
type keyHead struct {
	queue   *keyQueue
	entry   inboxdb.Entry
	started atomic.Bool
	// released is set while a goroutine watches for a stall. It receives whether the delivery was acked.
	released chan bool
}

func (h *keyHead) markStarted() {
	if h != nil {
		h.started.Store(true)
	}
}

func newKeyScheduler(store keyStore, lifecycle *lifecycle, ready chan<- *delivery, prefetch, concurrency int) *keyScheduler {
	maxWaiting := min(max(prefetch/8, 1), maxKeyQueueLength)
	return &keyScheduler{
		store: store, lifecycle: lifecycle, ready: ready,
		maxWaiting: maxWaiting, maxWaitingIfStalled: min(prefetch/(2*concurrency), maxWaiting),
		changed: wake.New(), storeSlots: semaphore.NewWeighted(maxConcurrentParks), drained: make(chan struct{}), queues: map[int64]*keyQueue{},
	}
}

func (s *keyScheduler) add(d *delivery) {
	s.mu.Lock()
	defer s.mu.Unlock()
	queue := s.queues[d.KeyHash]
	if queue == nil {
		queue = &keyQueue{keyHash: d.KeyHash, storedHashes: d.ListKeyHashes()}
		s.queues[d.KeyHash] = queue
		s.idle = append(s.idle, queue)
		s.changed.Set()
	}
	queue.waiting = append(queue.waiting, d)
	s.watchIfLong(queue)
}

// release lets the next delivery of d's key run, unless a stop leaves d unacked. s may be nil if d has no key.
func (s *keyScheduler) release(d *delivery) {
	head := d.head
	if head == nil || d.acknowledger != nil && !d.isRevoked() {
		return
	}
	d.head = nil
	s.mu.Lock()
	head.queue.head = nil
	released := head.released
	s.mu.Unlock()
	if released == nil {
		s.markIdle(head.queue)
	} else {
		released <- d.acknowledger == nil
	}
}

func (s *keyScheduler) markIdle(queue *keyQueue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(queue.waiting) == 0 {
		delete(s.queues, queue.keyHash)
		return
	}
	s.idle = append(s.idle, queue)
	s.changed.Set()
}

// run asks the inbox about all idle keys in one query. An answer holds only for deliveries that came before it. It goes
// on while the consumer drains, to store requeue-limited deliveries.
func (s *keyScheduler) run() {
	for {
		select {
		case <-s.changed:
		case <-s.lifecycle.recording.Done():
			return
		}
		queues, keyHashes, counts := s.takeIdle()
		storedKeys, err := s.store.findStoredKeys(keyHashes)
		if err != nil {
			return
		}
		for i, queue := range queues {
			hasStoredPredecessor := slices.ContainsFunc(queue.storedHashes, func(keyHash int64) bool {
				_, isStored := storedKeys[keyHash]
				return isStored
			})
			s.dispatch(queue, counts[i], hasStoredPredecessor)
		}
	}
}

func (s *keyScheduler) takeIdle() (queues []*keyQueue, keyHashes []int64, counts []int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	queues, s.idle = s.idle, nil
	for _, queue := range queues {
		keyHashes = append(keyHashes, queue.storedHashes...)
		counts = append(counts, len(queue.waiting))
	}
	return queues, keyHashes, counts
}

// dispatch gives the workers the first of a key's count deliveries, or has them all stored.
func (s *keyScheduler) dispatch(queue *keyQueue, count int, hasStoredPredecessor bool) {
	next, toStore := s.takeNext(queue, count, hasStoredPredecessor)
	if next == nil {
		store := func() {
			if s.store.store(toStore) == nil {
				s.markIdle(queue)
			}
		}
		if toStore[0].isRequeueLimited() { // it cannot wait for a worker, since a stop may come first
			s.storeInBackground(store)
			return
		}
		next = &delivery{task: store}
	}
	select {
	case s.ready <- next:
	case <-s.lifecycle.intake.Done():
	}
}

func (s *keyScheduler) storeInBackground(store func()) {
	if s.storeSlots.Acquire(s.lifecycle.recording, 1) == nil {
		go func() {
			defer s.storeSlots.Release(1)
			store()
		}()
	}
}

// takeNext returns either a delivery to run, or deliveries to store.
func (s *keyScheduler) takeNext(queue *keyQueue, count int, hasStoredPredecessor bool) (next *delivery, toStore []*delivery) {
	s.mu.Lock()
	defer s.mu.Unlock()
	first := queue.waiting[0]
	if !first.isRevoked() && (hasStoredPredecessor || first.isRequeueLimited() || count > s.maxWaiting) {
		if storableCount := s.countStorable(queue.waiting[:count]); storableCount > 0 {
			toStore, queue.waiting = queue.waiting[:storableCount:storableCount], queue.waiting[storableCount:]
			return nil, toStore
		}
		if hasStoredPredecessor {
			first.handler, first.dispatchErr = nil, newUnstorableError(s.store.checkSize(first))
		}
	}
	queue.waiting[0] = nil
	queue.waiting = queue.waiting[1:]
	queue.head = &keyHead{queue: queue, entry: first.Entry}
	first.head = queue.head
	s.watchIfLong(queue)
	return first, nil
}

// countStorable returns how many of the first deliveries fit in the database.
func (s *keyScheduler) countStorable(deliveries []*delivery) int {
	if index := slices.IndexFunc(deliveries, func(d *delivery) bool { return s.store.checkSize(d) != nil }); index >= 0 {
		return index
	}
	return len(deliveries)
}

// watchIfLong requires s.mu.
func (s *keyScheduler) watchIfLong(queue *keyQueue) {
	head := queue.head
	if head != nil && head.released == nil && len(queue.waiting) > s.maxWaitingIfStalled && s.lifecycle.intake.Err() == nil {
		head.released = make(chan bool, 1)
		s.watchers.Go(func() { s.watchHead(head) })
	}
}

// watchHead stores the deliveries behind a head whose handler stalls, until the head is released.
func (s *keyScheduler) watchHead(head *keyHead) {
	ctx := s.lifecycle.recording
	var fence keyFence
	for delay := stallTimeout; ; {
		select {
		case acked := <-head.released:
			endFence(ctx, fence, acked)
			s.markIdle(head.queue)
			return
		case <-s.drained:
			endFence(ctx, fence, len(head.released) > 0 && <-head.released)
			return
		case <-ctx.Done():
			return
		case <-time.After(delay):
		}
		if fence == nil && head.started.Load() {
			fence = s.store.setFence(head.entry)
		}
		if fence == nil {
			continue
		}
		delay = stallTimeout / 20
		if toStore := s.takeBehind(head); len(toStore) > 0 && s.store.store(toStore) != nil {
			endFence(ctx, fence, false) // the key stays busy, so that no later delivery overtakes these
			return
		}
	}
}

// endFence ignores errors, after which the fence's lease ends and the poller restores it.
func endFence(ctx context.Context, fence keyFence, acked bool) {
	switch {
	case fence == nil:
	case acked:
		_ = fence.Remove(ctx)
	default:
		_ = fence.Restore(ctx)
	}
}

// takeBehind leaves copies of the head in the queue, because their inserts would wait for the head's transaction.
func (s *keyScheduler) takeBehind(head *keyHead) (toStore []*delivery) {
	s.mu.Lock()
	defer s.mu.Unlock()
	waiting := head.queue.waiting
	storableCount := s.countStorable(waiting)
	var copies []*delivery
	for _, d := range waiting[:storableCount] {
		if d.ID == head.entry.ID {
			copies = append(copies, d)
		} else {
			toStore = append(toStore, d)
		}
	}
	head.queue.waiting = slices.Concat(copies, waiting[storableCount:])
	return toStore
}

// restoreFences ends the fences of heads that the workers have left unfinished. Call it once they have returned.
func (s *keyScheduler) restoreFences() {
	s.mu.Lock() // orders this after any watchIfLong that saw the intake open
	close(s.drained)
	s.mu.Unlock()
	s.watchers.Wait()
}
