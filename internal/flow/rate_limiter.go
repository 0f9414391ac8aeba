package flow

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/wake"
)

const (
	// blockDuration is how much of a rate a process takes at once, and so the most that its end can waste.
	blockDuration = 50 * time.Millisecond
	// maxTokenAge keeps unused tokens from adding up to a burst.
	maxTokenAge = time.Second
)

// RateLimiter hands out the tokens of a listener's rate limit. A nil one has no limit.
type RateLimiter struct {
	buckets   Buckets
	clock     wake.Clock
	monitor   *outage.Monitor
	blockSize int
	blockCost int64

	waitLock *semaphore.Weighted // only its holder reads the bucket
	wakeUp   wake.Signal

	mu          sync.Mutex
	tokenCount  int // negative after a Charge
	expiresAt   time.Time
	deniedUntil time.Time
}

// NewRateLimiter returns nil for the zero rate.
func NewRateLimiter(rate Rate, buckets Buckets, clock wake.Clock, monitor *outage.Monitor) *RateLimiter {
	if rate.Count == 0 {
		return nil
	}
	blockSize := max(int(float64(rate.Count)*float64(blockDuration)/float64(rate.Per)), 1)
	return &RateLimiter{
		buckets: buckets, clock: clock, monitor: monitor, blockSize: blockSize, blockCost: rate.getCost(blockSize),
		waitLock: semaphore.NewWeighted(1), wakeUp: wake.New(),
	}
}

// Take waits for a token, and calls onTaken before any other caller can be denied one.
func (l *RateLimiter) Take(ctx context.Context, onTaken func()) error {
	if err := l.waitLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.waitLock.Release(1)
	for !l.TryTake() {
		if err := l.monitor.Retry(ctx, func() error { return l.takeBlock(ctx) }); err != nil {
			return err
		}
		if until, isDenied := l.GetDenial(); isDenied && !l.wakeUp.WaitOn(ctx, l.clock, until) {
			return ctx.Err()
		}
	}
	onTaken()
	return nil
}

func (l *RateLimiter) takeBlock(ctx context.Context) error {
	if _, isDenied := l.GetDenial(); isDenied {
		return nil
	}
	var delay int64
	err := l.buckets.update(ctx, 0, func(now int64, b *bucket) { delay = b.take(now, l.blockCost) })
	if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	now := l.clock.Now()
	l.deniedUntil = now.Add(time.Duration(delay) * time.Microsecond)
	if delay == 0 {
		l.tokenCount += l.blockSize
		l.expiresAt = now.Add(min(2*time.Duration(l.blockCost)*time.Microsecond, maxTokenAge))
	}
	return nil
}

// TryTake takes a token if this process has one.
func (l *RateLimiter) TryTake() bool {
	if l == nil {
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.clock.Now().After(l.expiresAt) {
		l.tokenCount = min(l.tokenCount, 0)
	}
	if l.tokenCount <= 0 {
		return false
	}
	l.tokenCount--
	return true
}

// Charge takes tokens that later messages pay for. A negative tokenCount returns unused ones.
func (l *RateLimiter) Charge(tokenCount int) {
	if l == nil || tokenCount == 0 {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tokenCount -= tokenCount
	l.wakeUp.Set()
}

// GetDenial reports whether the next token is known to be in the future, and its time.
func (l *RateLimiter) GetDenial() (until time.Time, isDenied bool) {
	if l == nil {
		return until, false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.deniedUntil, l.tokenCount <= 0 && l.clock.Now().Before(l.deniedUntil)
}
