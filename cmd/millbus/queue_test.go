package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/transport"
)

func TestRetiredQueueIsShownAndRemoved(t *testing.T) {
	testharness.EachOwnQueues(t, func(t *testing.T, w *testharness.Fixture) {
		retired := w.Broker.Name("retired")
		old, _ := w.Consumer(bus.Listener{Queue: retired}, testharness.Record)
		testenv.WaitUntilEqual(t, 2, w.DB.Rows("millbus_queues WHERE listened_at > 0"))
		require.NoError(t, old.Stop())
		w.DB.MustExec("UPDATE millbus_queues SET listened_at = 1")
		s, l, fixed := testharness.StartFailingService(w, bus.Listener{})
		testenv.WaitUntilEqual(t, 2, w.DB.Rows("millbus_queues WHERE listened_at > 1"))
		w.Publish(s, "a", "b")
		w.WaitForDeadLetters(l.DeadLetters(), 2)

		c := cli{t, []string{"--db", w.DB.URL}}
		out, _ := c.run(needsAttention, "status")
		assert.Contains(t, out, retired+`" has no listener, and has 2 messages`)
		assert.Contains(t, out, w.Queue+" has 2 dead letters")
		queues := decode[[]transport.QueueInfo](cli{t, []string{"--broker", w.DB.URL}}, 0, "queue", "list")
		assert.Equal(t, transport.QueueInfo{Name: retired, MessageCount: 2, Exchanges: []string{w.Exchange}, ListenedAt: time.UnixMicro(1).UTC()}, queues[2])

		for expectedText, args := range map[string][]string{"had a listener": {w.Queue + ".dead-letter", "--yes"}, "add --yes": {retired}, "does not exist": {"missing"}} {
			_, errOut := c.run(failed, append([]string{"queue", "remove", "--queue"}, args...)...)
			assert.Contains(t, errOut, expectedText)
		}
		c.run(0, "queue", "remove", "--queue", retired, "--yes")
		fixed.Store(true)
		c.run(0, "dlq", "replay", "--queue", w.Queue, "--all")
		w.Publish(s, "c")
		w.WaitForProcessedKeys("a", "b", "c")
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_messages"))
	}, testenv.Engines...)
}
