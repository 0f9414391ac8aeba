package faults

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

func TestLeasedAndParkedMessagesShareTheByteBudget(t *testing.T) {
	testenv.Each(t, []testharness.Mode{testharness.NoTx, testharness.InTx}, func(t *testing.T, mode testharness.Mode) {
		const messageCount, bodyBytes, maxInMemory = 16, 10 << 20, 10
		w := testharness.OnStore(t, testenv.Postgres)
		w.Declare()
		padding := bytes.Repeat([]byte(" "), bodyBytes)
		for _, key := range testharness.Keys(messageCount) {
			e := testharness.Envelope(key)
			e.Body = append(e.Body, padding...)
			w.SendRaw(e)
		}
		var runningCount atomic.Int64
		resume := make(chan struct{})
		defer close(resume)
		block := func(ctx context.Context) error {
			if mode == testharness.InTx && handler.DeliveryOf(ctx).Attempt == 1 {
				return errors.New("boom")
			}
			runningCount.Add(1)
			<-resume
			return nil
		}
		s := w.Service(func(s *testharness.Settings) { s.PoolSize = 32 })
		l := w.Listen(s, bus.Listener{Timeout: time.Hour, Retry: retry.Policy{retry.Any().Cooldown(0)}})
		if mode == testharness.NoTx {
			bus.HandleNoTx(l, func(ctx context.Context, _ testharness.Event) error { return block(ctx) })
		} else {
			l.Handle(func(ctx context.Context, _ testharness.Tx, _ testharness.Event) error { return block(ctx) })
		}
		w.Start(s)
		testenv.WaitUntilEqual(t, true, func() bool {
			before := runningCount.Load() + int64(w.DB.Rows("millbus_inbox")())
			time.Sleep(3 * time.Second) // the condition is that time passes with nothing loaded
			return runningCount.Load() > 0 && before == runningCount.Load()+int64(w.DB.Rows("millbus_inbox")())
		})
		assert.LessOrEqual(t, runningCount.Load(), int64(maxInMemory))
	})
}
