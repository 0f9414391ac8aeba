package executor

import (
	"context"
	"errors"
	"time"
)

// abandonDelay is how long a handler may go on after its context has ended. It is longer than a rollback may take.
const abandonDelay = 3 * time.Second

var (
	errGoexit    = errors.New("the handler called runtime.Goexit")
	errAbandoned = errors.New("the handler ignores its context and is still running")
)

// GoroutinePool reuses the goroutines that run user code, because a new one copies its stack several times before
// that fits a database call. The zero value reuses none.
type GoroutinePool struct {
	tasks  chan func()
	closed <-chan struct{}
}

// NewGoroutinePool returns a pool whose idle goroutines end with ctx.
func NewGoroutinePool(ctx context.Context) GoroutinePool {
	return GoroutinePool{make(chan func()), ctx.Done()}
}

func (p GoroutinePool) start(task func()) {
	select {
	case p.tasks <- task:
	default:
		go p.runTasks(task)
	}
}

func (p GoroutinePool) runTasks(task func()) {
	for task(); p.tasks != nil; task() {
		select {
		case task = <-p.tasks:
		case <-p.closed:
			return
		}
	}
}

// callOrAbandon runs user code on another goroutine, so that code which ignores ctx cannot block the caller.
func (p GoroutinePool) callOrAbandon(ctx context.Context, call func() error) (abandoned <-chan struct{}, err error) {
	done := make(chan struct{})
	callErr := errGoexit
	p.start(func() {
		defer close(done)
		callErr = CallWithRecover(call)
	})
	select {
	case <-done:
		return nil, callErr
	case <-ctx.Done():
	}
	select {
	case <-done:
		return nil, callErr
	case <-time.After(abandonDelay):
		return done, errAbandoned
	}
}
