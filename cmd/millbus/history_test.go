package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/transform"
)

func TestHistoryAcrossDatabasesAndParkedCommands(t *testing.T) {
	t.Parallel()
	w, senderDB := testharness.OnStore(t, testenv.SQLite), testenv.NewDatabase(t, testenv.SQLite)
	_, l, _ := testharness.StartFailingService(w, bus.Listener{}, testharness.SetHistory)
	sender := w.NewBus(testharness.SetHistory, func(s *testharness.Settings) { s.Service, s.DatabaseURL = "sender", senderDB.URL })
	w.Start(sender)
	testharness.Commit(t.Context(), t, sender, testharness.Event{Key: "waits", Data: "\x1b[2J"}, bus.WithID("m\x1b"), bus.WithCorrelationID("order 7"))
	testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_history"))
	c := cli{t, []string{"--db", w.DB.URL}}

	assert.Equal(t, "order 7", decode[objects](c, 0, "parked", "list", "--body", "WAITS")[0]["correlation_id"])
	assert.Contains(t, decode[map[string]any](c, 0, "parked", "show")["body"], "waits")
	c.run(badUsage, "parked", "dead-letter")
	c.run(0, "parked", "dead-letter", "--correlation-id", "order 7")
	w.WaitForDeadLetters(l.DeadLetters(), 1)
	testenv.WaitUntilEqual(t, 2, w.DB.Rows("millbus_history"))

	out, _ := c.run(0, "history", "--correlation-id", "order 7", "--other-db", senderDB.URL, "--other-db", w.DB.URL)
	assert.Regexp(t, `(?s)^1 message over.*Test.Event m\\x1b\n.*sender: published to .*test: failed on \S+, attempt 1, due after 60m \(.*warehouse.*test: dead-lettered on \S+: an operator`, out)
	assert.Len(t, decode[objects](c, 0, "history", "--correlation-id", "order 7")[0]["events"], 2)
	c.run(failed, "history", "--correlation-id", "order 8")
	c.run(badUsage, "history")

	document := decode[struct{ Operations map[string]any }](c, 0, "asyncapi", "--other-db", senderDB.URL)
	assert.Contains(t, document.Operations, "test.receive.queue."+w.Queue)
	assert.Contains(t, document.Operations, "sender.send.exchange."+w.Exchange)
}

func TestAnotherProcessThatReadsDeadLettersIsReported(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		_, l, _ := testharness.StartFailingService(w, bus.Listener{})
		w.Send("a", "b", "c")
		testenv.WaitUntilEqual(t, 3, testharness.Depth(l.DeadLetters()))
		c := on(t, w)
		report := testenv.Must(l.DeadLetters().Each(t.Context(), deadletter.Selection{Limit: 1}, func(deadletter.Letter) error {
			out, _ := c.run(0, "status")
			assert.Regexp(t, "(?s)being read.*another reader has the queue", out)
			_, errOut := c.run(failed, "dlq", "list")
			assert.Contains(t, errOut, "another reader")
			return nil
		}))
		assert.Equal(t, 1, report.Done)
	}, testenv.QueueTypes...)
}

func TestParkedListCoversEveryListener(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	encrypt := func(s *testharness.Settings) {
		s.Transforms = transform.Chain{transform.Encryption{Keys: transform.StaticKeys{ByID: map[string][]byte{"": make([]byte, 32)}}}}
	}
	testharness.StartFailingService(w, bus.Listener{}, encrypt)
	testharness.StartFailingService(w, bus.Listener{Queue: w.Queue + ".second"}, encrypt)
	sender := w.NewBus(encrypt)
	w.Start(sender)
	testharness.Commit(t.Context(), t, sender, bus.Many([]testharness.Event{{Key: "waits"}, {Key: "waits"}}))
	c := cli{t, []string{"--db", w.DB.URL}}
	testenv.WaitUntilEqual(t, 4, func() int { return len(decode[objects](c, 0, "parked", "list")) })

	limited := decode[objects](c, 0, "parked", "list", "--limit", "3")
	require.Len(t, limited, 3)
	assert.NotEqual(t, limited[0]["destination"], limited[2]["destination"])
	c.run(badUsage, "parked", "retry", "--all")
	out, _ := c.run(0, "parked", "show")
	assert.Contains(t, out, "(encrypted, ")
	_, note := c.run(0, "parked", "list", "--body", "waits")
	assert.Contains(t, note, "--body skips encrypted bodies")
}
