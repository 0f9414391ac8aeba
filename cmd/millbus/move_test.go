package main

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

func TestStatusNamesOrphanedRowsAndMoveTransfersThem(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		c := on(t, w)
		old, _ := w.Consumer(bus.Listener{Retry: retry.Policy{retry.Any().Cooldown(time.Hour)}},
			func(context.Context, testharness.Tx, testharness.Event) error { return errors.New("failed") }, func(s *testharness.Settings) { s.Service = "old" })
		w.Send("parked")
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_inbox"))
		c.run(0, "status")
		_, errOut := c.run(failed, "move", "service", "old", "test")
		assert.Contains(t, errOut, "has a running replica")
		assert.NoError(t, old.Stop())
		w.DB.MustExec("UPDATE millbus_heartbeats SET expires_at = 1") // as 24 s after a crash

		s, _ := w.Consumer(bus.Listener{}, testharness.Record)
		const problem = "has no running replica, and has 1 parked message"
		for _, args := range [][]string{{"status"}, {"status", "--json"}, {"status", "--service", "test"}} {
			out, _ := c.run(needsAttention, args...)
			assert.Contains(t, out, problem)
		}
		open := dashboard.Config{Auth: func(next http.Handler) http.Handler { return next }}
		testenv.WaitUntilEqual(t, true, func() bool {
			page := httptest.NewRecorder()
			dashboard.New(open, s.Admin()).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/", nil))
			return assert.Equal(t, http.StatusOK, page.Code) && strings.Contains(page.Body.String(), problem)
		})

		c.run(badUsage, "move", "service", "old")
		c.run(badUsage, "move", "service", "old", "")
		c.run(failed, "move", "service", "old", "old")
		c.run(failed, "move", "service", "unknown", "test")
		c.run(badUsage, "move", "listener", w.Queue, "new")
		assert.EqualValues(t, 1, decode[objects](c, 0, "move", "service", "old", "test", "--dry-run")[0]["parked"])

		c.run(0, "move", "service", "old", "typo")
		out, _ := c.run(needsAttention, "status")
		assert.Contains(t, out, `"typo" `+problem)
		newQueue := w.Broker.Name("new")
		c.run(0, "move", "listener", w.Queue, newQueue, "--service", "typo", "--to-service", "test")
		_, l := w.Consumer(bus.Listener{Queue: newQueue}, testharness.Record)
		c.run(0, "status")
		testenv.Must(l.Inbox.SkipCooldowns(t.Context()))
		w.WaitForProcessedKeys("parked")
	}, testenv.Engines...)
}
