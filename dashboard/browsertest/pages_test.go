package browsertest

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/transport"
)

func TestDeadLettersAreFoundOpenedAndReplayed(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.Postgres)
	service, l, fixed := testharness.StartFailingService(w, bus.Listener{})
	s := newSession(t, dashboard.Config{}, service.Admin())
	s.waitForText("#dead output", "^0$")

	s.evaluate(`document.querySelector("#status td a[href*=letters]").focus(), ""`)
	letter := testharness.Envelope(testharness.Markup)
	letter.Headers[testharness.Markup], letter.Body = testharness.Markup, []byte(`{"key": "a", "data": "`+strings.ReplaceAll(testharness.Markup, `"`, `\"`)+`"}`)
	w.SendRaw(letter)
	s.waitForText("#dead output", "^1$")
	assert.Equal(t, "1", s.evaluate("document.activeElement.textContent"), "the refresh keeps the focus")
	s.evaluate(`document.cookie = "session=; Path=/"`)
	s.waitForText("#live", "Your login has expired: reload the page")
	s.open("")

	s.follow(`header a[href="?page=letters"]`)
	s.follow("#groups a")
	s.follow("#letters a")
	assert.Contains(t, s.getText("#body"), "{\n  \"key\": \"a\",\n  \"data\": \"</pre><script>")
	fixed.Store(true)
	s.follow(".heading button:not(.danger)")
	assert.Equal(t, "1 dead letter replayed.", s.getText(".banner"))
	s.follow(`header a[href="?page=held"]`)
	s.evaluate(`history.back(), ""`)
	s.waitForText("main", "No dead letters")
	assert.Empty(t, s.getText(".banner"))
	s.open("?page=letters&did=discard&done=4000")
	assert.Empty(t, s.getText(".banner"))
	w.WaitForProcessedKeys("a")

	fixed.Store(false)
	w.SendRaw(contracts.Envelope{ID: "untyped"})
	w.WaitForDeadLetters(l.DeadLetters(), 1)
	s.open("?page=letters")
	s.follow("#letters a")
	testenv.Must(l.DeadLetters().Discard(t.Context(), deadletter.Selection{All: true}))
	s.follow(".heading button:not(.danger)")
	assert.Contains(t, s.getText(".banner.bad"), "No dead letter was replayed")

	w.Send(testharness.Keys(1001)...)
	testenv.WaitUntilEqual(t, 1001, testharness.Depth(l.DeadLetters()))
	s.open("?page=letters")
	s.waitForText("#groups .count", "1,001")
	testenv.WaitUntilEqual(t, 1001, testharness.Depth(l.DeadLetters()))
	s.search("body", testharness.Keys(1001)[777])
	s.follow("#groups button.danger")
	assert.Equal(t, "Discard 1 dead letter?", s.getText("h1"))
	s.follow("button.danger")
	assert.Equal(t, "1 dead letter discarded.", s.getText(".banner"))
}

func TestOverviewSaysWhatItCannotSee(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.Postgres)
	empty := w.Service(func(s *testharness.Settings) { s.Service = "a-first" })
	w.Listen(empty, bus.Listener{Queue: w.Broker.Name("empty"), Bind: []string{w.Broker.Name("other")}}).Handle(testharness.Record)
	w.Start(empty)
	discover := func(broker transport.Client) dashboard.Config {
		return dashboard.Config{FindServices: func(ctx context.Context) ([]*admin.Service, error) {
			return admin.Discover(ctx, admin.Servers{DB: (*store.DB)(empty.DB), Broker: broker, Log: w.Logs.Logger()})
		}}
	}
	newSession(t, discover(nil)).waitForText("#status", "Unknown.*--broker")
	s := newSession(t, discover(w.Broker.Client(t)))
	s.waitForText("#status", "Flowing.*1 replica, 1 consumer")

	service, l, _ := testharness.StartCompensatingService(w)
	w.Send("hook fails", "b", "c")
	s.waitForText("#status", "test.*has 3 dead letters")
	s.open("?page=letters")
	assert.Regexp(t, `(?s)a-first ·.* 0\s+test ·.* 3`, s.getText(".chips"))
	testenv.WaitUntilEqual(t, 3, testharness.Depth(l.DeadLetters()))
	s.search("id", "hook fails")
	s.follow("#letters a")
	assert.Contains(t, s.getText("#hook-error"), "the warehouse is busy")
	assert.Equal(t, "2", s.evaluate(`String(document.querySelectorAll("h1 wbr").length)`), "a type's name breaks at its dots")

	testenv.WaitUntilEqual(t, 3, testharness.Depth(l.DeadLetters()))
	testenv.Must(l.DeadLetters().Each(t.Context(), deadletter.Selection{Limit: 1}, func(deadletter.Letter) error {
		s.open("?page=letters&service=test")
		assert.Contains(t, s.getText("main"), "Another reader has the queue")
		assert.NotContains(t, s.getText("main"), "No dead letters")
		s.open("")
		s.waitForText("#status", "another reader has the queue")
		return nil
	}))

	// Two letters need a confirmation that this replay lacks.
	testenv.WaitUntilEqual(t, 3, testharness.Depth(l.DeadLetters()))
	require.NoError(t, service.Stop())
	s.open("?page=letters&service=test")
	s.follow(".heading button")
	s.follow(".heading button")
	assert.Contains(t, s.getText(".banner.bad"), "1 dead letter replayed, and then")
	assert.NotEmpty(t, s.getText("#letters"), "a partial replay keeps the list")
	s.open("")
	s.waitForText("#status", "Needs attention.*has 1 message and no consumer")
}

func TestStoredMessagesHistoryAndTopology(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	service, l, _ := testharness.StartFailingService(w, bus.Listener{}, testharness.SetHistory)
	s := newSession(t, dashboard.Config{RedactBody: func(_ string, body []byte) []byte { return bytes.ReplaceAll(body, []byte("secret"), []byte("***")) }}, service.Admin())
	require.NoError(t, service.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
		return errors.Join(
			service.Publish(ctx, tx, testharness.Event{Key: "waits", Data: "secret"}, bus.WithID(testharness.Markup), bus.WithCorrelationID(testharness.Markup)),
			service.Publish(ctx, tx, testharness.FollowUpEvent{Key: "no queue"}),
			service.Publish(ctx, tx, testharness.Event{Key: "last"}, bus.WithID("last"), bus.WithDelay(48*time.Hour)),
			service.Publish(ctx, tx, bus.Many(make([]testharness.Event, 100)), bus.WithDelay(time.Hour)))
	}))
	testenv.WaitUntilEqual(t, 1, w.Counted("retried"))
	testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_outbox WHERE hold IS NOT NULL"))

	s.follow(`header a[href="?page=held"]`)
	s.follow("#messages a")
	assert.Contains(t, s.getText("#body"), "no queue")

	s.follow(`header a[href="?page=scheduled"]`)
	s.follow("#next")
	assert.Regexp(t, `(?s)^\s*last.*in 47h\d{4}-\d\d-\d\d `, s.getText("#messages tbody"))
	assert.Equal(t, "Cancel", s.getText("button.danger"))
	s.acceptDialogs()
	s.follow("button.danger")
	assert.Equal(t, "1 scheduled message cancelled.", s.getText(".banner"))

	s.follow(`header a[href="?page=parked"]`)
	s.search("body", "secret")
	assert.Contains(t, s.getText(".empty"), "Nothing matches")
	s.search("body", "waits")
	s.follow("#messages a")
	assert.Contains(t, s.getText("#body"), "***")
	s.acceptDialogs()
	s.follow("button.danger")
	w.WaitForDeadLetters(l.DeadLetters(), 1)
	testenv.WaitUntilEqual(t, 105, w.DB.Rows("millbus_history"))
	s.follow(`header a[href="?page=letters"]`)
	s.follow("#letters a")
	s.follow("a#conversation")
	assert.Regexp(t, `(?s)Test.Event.*\*\*\*.*published.*failed.*the warehouse is busy </pre>.*dead-lettered`, s.getText("#conversation"))
	s.follow("#conversation a")
	assert.NotEmpty(t, s.getText("#letters"))

	s.follow(`header a[href="?page=topology"]`)
	s.waitForText("#topology", `fanout exchange.*Event [1-9][\d.]*/s.*0 queued.*1 dead letter`)
	assert.Equal(t, "5", s.evaluate(`String(document.querySelectorAll(".edge").length)`))
}
