package statcache

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASlowReadingIsRareAndDelaysNoCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reads := 0
		v := New(func(context.Context) (int, error) {
			time.Sleep(200 * time.Millisecond)
			if reads++; reads == 3 {
				return 0, errors.New("unavailable")
			}
			return reads, nil
		})
		get := func(timeout time.Duration) (int, error) {
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			defer cancel()
			return v.Get(ctx)
		}
		_, err := get(time.Millisecond)
		require.ErrorIs(t, err, ErrPending)
		for _, step := range []struct {
			after, timeout time.Duration
			expected       int
		}{{0, time.Hour, 1}, {9 * time.Second, time.Hour, 1}, {2 * time.Second, time.Millisecond, 1}, {0, time.Hour, 2}, {time.Minute, time.Hour, 0}, {0, time.Hour, 4}} {
			time.Sleep(step.after)
			got, _ := get(step.timeout)
			assert.Equal(t, step.expected, got)
		}
	})
}
