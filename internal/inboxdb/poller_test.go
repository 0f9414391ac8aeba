package inboxdb_test

import (
	"log/slog"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/store/dburl"
)

// runWithPoller runs test on virtual timers. SQLite has no socket to wait for, and its own clock stays real.
func runWithPoller(t *testing.T, test func(*testing.T, *testenv.Database, *inboxdb.Poller)) {
	synctest.Test(t, func(t *testing.T) {
		database := testenv.NewDatabase(t, testenv.SQLite)
		db := sqldb.Unwrap(dburl.Store(database.DB)).DB
		require.NoError(t, db.Prepare(t.Context()))
		poller := &inboxdb.Poller{
			DB: db, Service: "service", Writers: []*inboxdb.Writer{inboxdb.NewWriter(db, "service", "listener")},
			Monitor: outage.NewMonitor(slog.New(slog.DiscardHandler), ""), Lease: time.Second, Retention: time.Hour,
		}
		var tasks sync.WaitGroup
		tasks.Go(func() { poller.Run(t.Context()) })
		t.Cleanup(tasks.Wait)
		synctest.Wait()
		test(t, database, poller)
	})
}

func parkFromAnotherProcess(t *testing.T, db *sqldb.DB) {
	require.True(t, testenv.Must(inboxdb.NewWriter(db, "service", "listener").Park(t.Context(), new(newEntry("a", "Type", "")), 0)))
}

func TestPollerFindsAnotherProcesssMessageWithinASecond(t *testing.T) {
	runWithPoller(t, func(t *testing.T, _ *testenv.Database, poller *inboxdb.Poller) {
		due := startDispatch(t, poller.Writers[0])
		synctest.Wait()
		start := time.Now()
		parkFromAnotherProcess(t, poller.DB)
		<-due
		assert.Equal(t, time.Second, time.Since(start))
	})
}

func TestListenerIsStalledOnceADueMessageWaitsThirtySeconds(t *testing.T) {
	runWithPoller(t, func(t *testing.T, database *testenv.Database, poller *inboxdb.Poller) {
		parkFromAnotherProcess(t, poller.DB)
		time.Sleep(30 * time.Second)
		assert.Empty(t, poller.ListStalledListeners())
		time.Sleep(2 * time.Second)
		assert.Equal(t, []string{"listener"}, poller.ListStalledListeners())
		database.MustExec("DELETE FROM millbus_inbox")
		time.Sleep(2 * time.Second)
		assert.Empty(t, poller.ListStalledListeners())
	})
}

func TestExpiredRecordsOfAnyServiceArePrunedEachMinute(t *testing.T) {
	runWithPoller(t, func(t *testing.T, database *testenv.Database, poller *inboxdb.Poller) {
		recordProcessed(t, poller.DB, inboxdb.NewWriter(poller.DB, "retired", "listener"), newEntry("expired", "Type", ""))
		database.MustExec("UPDATE millbus_inbox SET expires_at = 1")
		recordProcessed(t, poller.DB, poller.Writers[0], newEntry("recent", "Type", ""))
		time.Sleep(59 * time.Second)
		assert.Equal(t, 2, database.Rows("millbus_inbox")())
		time.Sleep(2 * time.Second)
		assert.Equal(t, 1, database.Rows("millbus_inbox")())
	})
}
