package soak

import (
	"net/url"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/soak/check"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/store/dburl"
)

// failover describes one promotion of a PostgreSQL replica.
type failover struct {
	hasLag         bool
	leavesReadOnly bool // or else the old primary is stopped
}

func (s *system) listFailoverFaults() []fault {
	return []fault{
		{"fail over, primary stopped", func() { s.failOver(failover{}) }},
		{"fail over, primary read-only", func() { s.failOver(failover{leavesReadOnly: true}) }},
		{"fail over with lag, primary stopped", func() { s.failOver(failover{hasLag: true}) }},
		{"fail over with lag, primary read-only", func() { s.failOver(failover{hasLag: true, leavesReadOnly: true}) }},
	}
}

// failOver starts a streaming replica, promotes it, and points the nodes' address at it.
func (s *system) failOver(f failover) {
	oldPrimary, oldDB := s.database, s.DB
	replication := testenv.NewProxy(s.t, oldPrimary.URL)
	replica := testenv.StartDedicatedServer(s.t, func(...string) (*servers.Server, error) { return servers.PostgresReplica(replication.URL) })
	replicaDB := s.openDatabaseOn(replica)
	testenv.WaitUntilEqual(s.t, 1, oldDB.Rows("pg_stat_replication WHERE state = 'streaming'"))

	if f.hasLag {
		replication.Down()
		s.waitForProgress()
		s.sleepRandomly(2 * time.Second)
	}
	switch {
	case f.leavesReadOnly:
		require.NoError(s.t, oldPrimary.SetReadOnly())
		if !f.hasLag {
			s.waitForReplay(replicaDB)
		}
	case f.hasLag:
		oldPrimary.Kill()
	default:
		oldPrimary.Stop() // which waits until the replica has all of the log
	}
	require.NoError(s.t, replica.Promote())
	replicaState := testenv.Must(check.TakeSnapshot(replicaDB.DB.DB))
	s.databaseProxy.Redirect(replica.URL)
	s.database, s.DB = replica, replicaDB
	s.waitForProgress() // while connections to a read-only primary are still open

	// The restart ends any transaction that could still commit.
	oldPrimary.Stop()
	require.NoError(s.t, oldPrimary.Start())
	oldDB = s.openDatabaseOn(oldPrimary)
	undoneCount := s.unreplicated.Add(testenv.Must(check.TakeSnapshot(oldDB.DB.DB)), replicaState)
	oldPrimary.Remove()
	s.t.Logf("failover %+v undid %d commits", f, undoneCount)
	if f.hasLag {
		require.Positive(s.t, undoneCount, "the replica did not lag")
	}
}

func (s *system) openDatabaseOn(server *servers.Server) *testenv.Database {
	address := testenv.Must(url.Parse(s.DB.URL))
	address.Host = testenv.Must(url.Parse(server.URL)).Host
	pool := testenv.Must(dburl.Open(address.String()))
	s.t.Cleanup(func() { _ = pool.Close() })
	return &testenv.Database{DB: pool, Store: s.DB.Store, URL: address.String()}
}

// waitForReplay waits until the replica has every commit of a primary that was made read-only.
func (s *system) waitForReplay(replica *testenv.Database) {
	testenv.WaitUntilEqual(s.t, 1, s.DB.Rows("pg_settings WHERE name = 'default_transaction_read_only' AND setting = 'on'"))
	// The server accepts a new connection only after it has signalled the setting to every session.
	var readOnlySince time.Time
	require.NoError(s.t, s.openDatabaseOn(s.database).Get(&readOnlySince, "SELECT now()"))
	testenv.WaitUntilEqual(s.t, 0, func() int {
		return s.DB.Number("SELECT COUNT(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND xact_start < ?", readOnlySince)
	})
	var position string
	require.NoError(s.t, s.DB.Get(&position, "SELECT pg_current_wal_flush_lsn()::text"))
	testenv.WaitUntilEqual(s.t, 1, func() int { return replica.Number("SELECT (pg_last_wal_replay_lsn() >= ?::pg_lsn)::int", position) })
}
