package consumer

import (
	"context"
	"slices"
	"sync"
)

// unlimitedPoolCapacity is what listeners take of a pool with no limit, since the server has one.
const unlimitedPoolCapacity = 32

// connectionPools has the limiter of each pool that a running bus uses, by [sqldb.DB.PoolKey]. Buses that share a pool
// share its limiter.
var connectionPools = struct {
	sync.Mutex
	byKey map[any]*connectionLimiter
}{byKey: map[any]*connectionLimiter{}}

// connectionLimiter shares a pool's connections between listeners, in the order of their requests. It reserves one for
// each listener that has none, up to half of the pool, so that slow handlers cannot stop another listener.
type connectionLimiter struct {
	mu         sync.Mutex
	capacity   int
	usedCount  int
	shareCount int
	busyShares int // those that use a connection
	waiters    []*connectionWaiter
}

type connectionWaiter struct {
	share   *connectionShare
	granted chan struct{}
}

// connectionShare is one listener's use of a pool. A nil share has no limit.
type connectionShare struct {
	limiter   *connectionLimiter
	poolKey   any
	usedCount int
}

// joinPool returns a share, which must leave. poolSize is 0 for no limit.
func joinPool(poolKey any, poolSize, concurrency int) *connectionShare {
	connectionPools.Lock()
	defer connectionPools.Unlock()
	l := connectionPools.byKey[poolKey]
	if l == nil {
		l = &connectionLimiter{}
		connectionPools.byKey[poolKey] = l
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.shareCount++
	if poolSize == 0 {
		l.capacity = max(l.capacity, unlimitedPoolCapacity, concurrency+1)
	} else {
		// One connection stays free for the relay, and for a handler that also queries outside its transaction.
		l.capacity = max(poolSize-1, 1)
	}
	return &connectionShare{limiter: l, poolKey: poolKey}
}

func (s *connectionShare) leave() {
	if s == nil {
		return
	}
	connectionPools.Lock()
	defer connectionPools.Unlock()
	s.limiter.update(func() {
		s.limiter.shareCount--
		if s.limiter.shareCount == 0 {
			delete(connectionPools.byKey, s.poolKey)
		}
	})
}

// acquire returns a function that may be called more than once, by one goroutine.
func (s *connectionShare) acquire(ctx context.Context) (release func(), err error) {
	if s == nil {
		return func() {}, ctx.Err()
	}
	l, waiter := s.limiter, &connectionWaiter{s, make(chan struct{})}
	l.update(func() { l.waiters = append(l.waiters, waiter) })
	select {
	case <-waiter.granted:
	case <-ctx.Done():
	}
	released := false
	release = func() {
		if !released {
			released = true
			l.update(func() { l.remove(waiter) })
		}
	}
	if ctx.Err() != nil {
		release()
		return nil, ctx.Err()
	}
	return release, nil
}

// update applies change, and then grants what it can.
func (l *connectionLimiter) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	if l.usedCount < l.capacity {
		l.waiters = slices.DeleteFunc(l.waiters, l.tryGrant)
	}
}

func (l *connectionLimiter) tryGrant(waiter *connectionWaiter) bool {
	share, reservedCount := waiter.share, 0
	if share.usedCount > 0 {
		reservedCount = min(l.shareCount-l.busyShares, l.capacity/2)
	}
	if l.usedCount+reservedCount >= l.capacity {
		return false
	}
	if share.usedCount == 0 {
		l.busyShares++
	}
	share.usedCount++
	l.usedCount++
	close(waiter.granted)
	return true
}

// remove withdraws a request, or returns its connection.
func (l *connectionLimiter) remove(waiter *connectionWaiter) {
	if !isClosed(waiter.granted) {
		l.waiters = slices.DeleteFunc(l.waiters, func(other *connectionWaiter) bool { return other == waiter })
		return
	}
	waiter.share.usedCount--
	l.usedCount--
	if waiter.share.usedCount == 0 {
		l.busyShares--
	}
}
