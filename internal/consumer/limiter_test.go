package consumer

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/internal/testing/testenv"
)

// acquireAll takes connections until a request has to wait.
func acquireAll(t *testing.T, share *connectionShare) (releases []func()) {
	for {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		release, err := share.acquire(ctx)
		cancel()
		if err != nil {
			return releases
		}
		releases = append(releases, release)
	}
}

func TestEachIdleListenerHasAConnectionReserved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var shares []*connectionShare
		for range 3 {
			shares = append(shares, joinPool(t, 10, 16))
			defer shares[len(shares)-1].leave()
		}
		first := acquireAll(t, shares[0])
		assert.Len(t, first, 7)
		assert.Len(t, acquireAll(t, shares[1]), 1)
		assert.Len(t, acquireAll(t, shares[2]), 1)
		first[0]()
		first[0]()
		assert.Len(t, acquireAll(t, shares[1]), 1, "a second release frees nothing")
	})
}

func TestExclusiveAttemptPausesOtherHandlersForABoundedTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &limiter{execution: newExecutionLock(), logger: slog.New(slog.DiscardHandler)}
		measure := func(acquire func(context.Context) (*permit, error)) (*permit, time.Duration) {
			start := time.Now()
			return testenv.Must(acquire(t.Context())), time.Since(start)
		}
		exclusive, wait := measure(l.acquireExclusive)
		assert.Zero(t, wait)
		slow, wait := measure(l.acquire)
		assert.Equal(t, exclusiveTimeout, wait)

		time.AfterFunc(time.Minute, exclusive.release)
		second, wait := measure(l.acquireExclusive)
		assert.Equal(t, time.Minute+exclusiveTimeout, wait, "it waits for the other exclusive attempt, and not for long for the slow handler")
		second.release()
		slow.release()
	})
}
