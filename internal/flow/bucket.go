package flow

import (
	"context"
	"maps"
	"math"
	"sync"
	"time"

	"github.com/millbus/millbus/internal/wake"
)

// catchUpMicros is how late a token may be taken without delaying the next, so that scheduling delays cost no rate.
const catchUpMicros = 100_000

// Rate is a number of messages in a period. The zero value is no limit.
type Rate struct {
	Count int
	Per   time.Duration
}

// getCost returns the microseconds that tokenCount messages take at this rate.
func (r Rate) getCost(tokenCount int) int64 {
	return int64(math.Ceil(float64(r.Per.Microseconds()) * float64(tokenCount) / float64(r.Count)))
}

// bucket is the state of one rate limit, in microseconds since 1970.
type bucket struct {
	nextAt      int64 // when the next token can be taken
	queuedUntil int64 // the end of the last time slot that a denied message was given
}

// take returns 0 if it took a token, and otherwise the time until it can.
func (b *bucket) take(now, cost int64) (delay int64) {
	if b.nextAt > now+cost+catchUpMicros {
		b.nextAt = now + cost // the limit was lower when the last token was taken
	}
	if b.nextAt > now {
		return b.nextAt - now
	}
	if now-b.nextAt > catchUpMicros {
		b.nextAt = now
	}
	b.nextAt += cost
	return 0
}

// takeOrQueue is take for messages that wait in the inbox. Each denied one gets a time slot of its own, so that a
// backlog is not attempted as a whole for each token. A slot is no promise: after a pause many are due at once.
func (b *bucket) takeOrQueue(now, cost int64, hasSlot bool) (delay int64) {
	if hasSlot || b.queuedUntil <= now {
		delay = b.take(now, cost)
		if delay == 0 || hasSlot && delay <= cost/2 {
			return delay
		}
	}
	slot := max(b.queuedUntil, b.nextAt)
	b.queuedUntil = slot + cost
	return slot - now
}

// Buckets stores one listener's rate limits, by key hash.
type Buckets interface {
	// update may call change several times, and stores the result of the last call.
	update(ctx context.Context, keyHash int64, change func(now int64, b *bucket)) error
	// Prune deletes the buckets that delay no message.
	Prune(ctx context.Context) error
}

// MemoryBuckets are the limits of one process.
type MemoryBuckets struct {
	clock   wake.Clock
	mu      sync.Mutex
	buckets map[int64]bucket
}

// NewMemoryBuckets returns empty buckets.
func NewMemoryBuckets(clock wake.Clock) *MemoryBuckets {
	return &MemoryBuckets{clock: clock, buckets: map[int64]bucket{}}
}

func (m *MemoryBuckets) update(_ context.Context, keyHash int64, change func(int64, *bucket)) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	b := m.buckets[keyHash]
	change(m.clock.Now().UnixMicro(), &b)
	m.buckets[keyHash] = b
	return nil
}

// Prune implements [Buckets].
func (m *MemoryBuckets) Prune(context.Context) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := m.clock.Now().UnixMicro()
	maps.DeleteFunc(m.buckets, func(_ int64, b bucket) bool { return max(b.nextAt, b.queuedUntil) < now })
	return nil
}
