package consumer

import (
	"context"
	"log/slog"
	"math"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	exclusiveWeight = math.MaxInt32
	// exclusiveTimeout bounds both how long an exclusive attempt waits for other handlers, and how long it then keeps them waiting.
	exclusiveTimeout = 3 * time.Second
)

// executionLock lets a message that is suspected of crashing the process run while no other handler of its bus does.
// Exclusive attempts always exclude each other, so one crash is never attributed to two of them.
type executionLock struct {
	handlers  *semaphore.Weighted // an attempt takes 1, and an exclusive one all
	exclusive *semaphore.Weighted
}

func newExecutionLock() *executionLock {
	return &executionLock{semaphore.NewWeighted(exclusiveWeight), semaphore.NewWeighted(1)}
}

// limiter decides when one listener's attempts may begin.
type limiter struct {
	execution   *executionLock
	connections *connectionShare
	logger      *slog.Logger
}

// permit allows one attempt. It starts with the right to a connection.
type permit struct {
	releaseConnection, releaseExecution func()
}

func (p *permit) release() {
	p.releaseConnection()
	p.releaseExecution()
}

func (l *limiter) acquire(ctx context.Context) (*permit, error) {
	if err := l.execution.handlers.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	return l.addConnection(ctx, func() { l.execution.handlers.Release(1) })
}

func (l *limiter) acquireExclusive(ctx context.Context) (*permit, error) {
	lock := l.execution
	if err := lock.exclusive.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	l.logger.Warn("pausing other handlers to run a message that was in progress during repeated crashes", "max_pause", 2*exclusiveTimeout)
	waitCtx, cancel := context.WithTimeout(ctx, exclusiveTimeout)
	defer cancel()
	if lock.handlers.Acquire(waitCtx, exclusiveWeight) != nil {
		return l.addConnection(ctx, func() { lock.exclusive.Release(1) })
	}
	resumeOthers := sync.OnceFunc(func() { lock.handlers.Release(exclusiveWeight) })
	timer := time.AfterFunc(exclusiveTimeout, resumeOthers)
	return l.addConnection(ctx, func() {
		timer.Stop()
		resumeOthers()
		lock.exclusive.Release(1)
	})
}

func (l *limiter) addConnection(ctx context.Context, releaseExecution func()) (*permit, error) {
	releaseConnection, err := l.connections.acquire(ctx)
	if err != nil {
		releaseExecution()
		return nil, err
	}
	return &permit{releaseConnection, releaseExecution}, nil
}
