package main

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestSagaCommands(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		testharness.StartOperatedService(w)
		c := cli{t, []string{"--db", w.DB.URL}}
		listIDs := func(flags ...string) (ids []string) {
			for _, instance := range decode[[]struct{ ID string }](c, 0, append([]string{"saga", "list"}, flags...)...) {
				ids = append(ids, instance.ID)
			}
			return ids
		}
		assert.Equal(t, []string{"waiting", "running"}, listIDs())
		assert.Equal(t, []string{"waiting"}, listIDs("--limit", "1"))
		assert.Equal(t, []string{"closed"}, listIDs("--completed", "--saga", "cart"))
		assert.Equal(t, []string{"running"}, listIDs("--tenant", testharness.Markup))
		assert.Empty(t, listIDs("--idle-for", "1h"))
		w.DB.MustExec("UPDATE millbus_sagas SET updated_at = 1 WHERE status = 1")
		assert.Equal(t, []string{"running"}, listIDs("--idle-for", "1h"))

		out, _ := c.run(0, "saga", "show", "running")
		assert.Regexp(t, `(?s)Timeout +expiry, Test.CartExpired at 20.*"open"`, out)
		out, _ = c.run(0, "saga", "show", "waiting")
		assert.Regexp(t, `(?s)Status +not started.*Parked +\S+ Test.AddItem: it waits`, out)
		c.run(failed, "saga", "show", "runn")
		c.run(badUsage, "saga", "list", "--tenant", "")
		assert.Len(t, decode[[]any](c, 0, "scheduled", "list", "--tenant", testharness.Markup), 1)
		assert.Empty(t, decode[[]any](c, 0, "scheduled", "list", "--tenant", "other"))
	}, testenv.Engines...)
}

func TestScheduleCommands(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		testharness.StartOperatedService(w)
		c := cli{t, []string{"--db", w.DB.URL}}
		expectRow := func(pattern string) {
			out, _ := c.run(0, "schedule", "list")
			assert.Regexp(t, `report +@yearly +UTC +`+pattern, out)
		}
		expectRow(`- +\d+-01-01T00:00:00Z +active`)
		c.run(0, "schedule", "pause", "--name", "report")
		c.run(0, "schedule", "run", "--name", "report")
		w.WaitForProcessedKeys("report")
		expectRow(`20\S+ +- +paused`)
		c.run(0, "schedule", "resume", "--name", "report")
		expectRow(`20\S+ +20\S+ +active`)
		c.run(failed, "schedule", "run", "--name", "missing")
		c.run(badUsage, "schedule", "run")
	}, testenv.Engines...)
}
