package main

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestPauseAndResume(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, _ := w.Consumer(bus.Listener{}, testharness.Record)
		c := cli{t, []string{"--db", w.DB.URL, "--queue", w.Queue}}
		_, errOut := c.run(badUsage, "listener", "pause")
		assert.Contains(t, errOut, "--reason")
		c.run(badUsage, "listener", "pause", "--reason", "why", "--for", "0s")
		_, errOut = cli{t, c.common[:2]}.run(failed, "listener", "pause", "--reason", "why", "--queue", "missing")
		assert.Contains(t, errOut, `has the queue "missing"`)

		c.run(0, "listener", "pause", "--reason", "gateway \x1b[2J maintenance", "--for", "10m")
		testenv.WaitUntilEqual(t, bus.Degraded, func() bus.Condition { return s.Health(t.Context()).Status })
		w.Send("a")
		out, _ := c.run(needsAttention, "status")
		assert.Regexp(t, `is paused until .*: gateway \\x1b\[2J maintenance`, out)
		pause := decode[[]admin.Status](c, needsAttention, "status")[0].Listeners[0].Pause
		assert.Equal(t, 10*time.Minute, pause.EndsAt.Sub(pause.PausedAt))
		assert.Empty(t, w.ListProcessedKeys())

		out, _ = c.run(0, "listener", "resume")
		assert.Contains(t, out, "is resumed")
		w.WaitForProcessedKeys("a")
		out, _ = c.run(0, "listener", "resume")
		assert.Contains(t, out, "was not paused")
	}, testenv.Engines...)
}

func TestReplayOfACompensatedLetterNeedsConfirmation(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	_, l, fixed := testharness.StartCompensatingService(w)
	w.Send("compensated", "hook fails")
	w.WaitForDeadLetters(l.DeadLetters(), 2)
	fixed.Store(true)
	c := on(t, w)
	out, _ := c.run(0, "dlq", "list")
	assert.Equal(t, 1, strings.Count(out, "(hook committed)"))
	_, errOut := c.run(failed, "dlq", "replay", "--all", "--yes")
	assert.Contains(t, errOut, "--confirm-compensated")
	w.WaitForProcessedKeys("hook fails")
	c.run(0, "dlq", "replay", "--all", "--confirm-compensated")
	w.WaitForProcessedKeys("compensated", "hook fails")
}
