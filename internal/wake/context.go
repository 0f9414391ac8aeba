package wake

import (
	"context"
	"sync"
	"time"
)

// MergeCancel returns a context with ctx's values that ends when ctx or other does.
func MergeCancel(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(other, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// AfterDone calls f in its own goroutine once delay has passed since ctx ended, unless stop is called first.
func AfterDone(ctx context.Context, delay time.Duration, f func()) (stop func()) {
	stopped := make(chan struct{})
	unregister := context.AfterFunc(ctx, func() {
		select {
		case <-time.After(delay):
			f()
		case <-stopped:
		}
	})
	return func() {
		unregister()
		close(stopped)
	}
}

// WithGracePeriod returns a context that ends gracePeriod after ctx does.
func WithGracePeriod(ctx context.Context, gracePeriod time.Duration) (context.Context, context.CancelFunc) {
	extended, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := AfterDone(ctx, gracePeriod, cancel)
	return extended, sync.OnceFunc(func() {
		stop()
		cancel()
	})
}

// CallWithContext waits for a call that takes no context, and abandons it if ctx ends first.
func CallWithContext[T any](ctx context.Context, call func() (T, error)) (T, error) {
	var result, zero T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = call()
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return zero, ctx.Err()
	}
}
