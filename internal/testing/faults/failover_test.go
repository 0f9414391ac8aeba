package faults

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
)

// failoverFixture is a PostgreSQL primary with a replica, which services reach through one address.
type failoverFixture struct {
	*testharness.Fixture
	primary, replica     *servers.Server
	replication, address *testenv.Proxy
}

func newFailoverFixture(t *testing.T, store testenv.Store) *failoverFixture {
	f := &failoverFixture{primary: testenv.StartDedicatedServer(t, servers.Postgres)}
	db := testenv.DatabaseOn(t, store, f.primary.URL)
	f.address = testenv.NewProxy(t, db.URL)
	f.Fixture = testharness.NewFixture(t, db, testenv.NewBroker(t, testenv.Classic))
	f.Declare()
	f.Start(f.Service(noRelay)) // creates the tables
	f.replication = testenv.NewProxy(t, f.primary.URL)
	f.replica = testenv.StartDedicatedServer(t, func(...string) (*servers.Server, error) { return servers.PostgresReplica(f.replication.URL) })
	return f
}

// promote switches the address, and the test's own pool, to the replica.
func (f *failoverFixture) promote(t *testing.T) {
	require.NoError(t, f.replica.Promote())
	f.address.Redirect(f.replica.URL)
	pool := testenv.Must(dburl.Open(f.address.URL))
	t.Cleanup(func() { _ = pool.Close() })
	f.DB = &testenv.Database{DB: pool, Store: f.DB.Store, URL: f.address.URL}
}

// delayedTransport holds back the results of the first Send.
type delayedTransport struct {
	transport.Transport
	sent, resume chan struct{}
}

type delayedClient struct {
	transport.Client
	delay func()
}

func (d delayedTransport) Open(name string, log *slog.Logger) (transport.Client, error) {
	client, err := d.Transport.Open(name, log)
	return delayedClient{client, sync.OnceFunc(func() {
		close(d.sent)
		<-d.resume
	})}, err
}

func (c delayedClient) Send(ctx context.Context, messages []transport.Outgoing) []error {
	defer c.delay()
	return c.Client.Send(ctx, messages)
}

func TestConfirmsFromBeforeAFailoverDeleteNoNewRow(t *testing.T) {
	t.Parallel()
	f := newFailoverFixture(t, testenv.Postgres)
	delayed := delayedTransport{f.Broker.Transport, make(chan struct{}), make(chan struct{})}
	f.replication.Down()
	relay := f.Service(through(f.address), func(s *testharness.Settings) { s.Transport = delayed })
	f.Start(relay)
	before, after := prefixed("before", 100), prefixed("after", 100)
	f.Publish(relay, before...)
	testenv.Receive(t, delayed.sent)

	f.primary.Stop()
	f.promote(t)
	writer := f.Service(noRelay)
	f.Start(writer)
	f.Publish(writer, after...)
	require.Positive(t, f.DB.Rows("millbus_outbox WHERE seq <= 100")(), "the new primary reuses seqs")
	testenv.WaitUntilEqual(t, nil, func() error { return relay.DB.Ping(t.Context()) })
	close(delayed.resume)

	f.Consumer(bus.Listener{}, testharness.Record, noRelay)
	f.WaitForProcessedKeys(slices.Concat(before, after)...)
}

// A restore does to any store what a lagging replica does to PostgreSQL.
func TestConfirmsDeleteOnlyTheRowsThatWereSent(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		delayed := delayedTransport{w.Broker.Transport, make(chan struct{}), make(chan struct{})}
		s := w.Service(noRelay, func(s *testharness.Settings) { s.Transport = delayed })
		w.Start(s)
		w.Publish(s, "replaced", "reclaimed", "unchanged")
		done := make(chan int)
		go func() { done <- testenv.Must(s.RelayOnce(t.Context())) }()
		testenv.Receive(t, delayed.sent)
		w.DB.MustExec("UPDATE millbus_outbox SET claim = 0, created_at = created_at - 1 WHERE seq = 1")
		w.DB.MustExec("UPDATE millbus_outbox SET claim = 7 WHERE seq = 2")
		close(delayed.resume)
		assert.Equal(t, 3, testenv.Receive(t, done))
		assert.Equal(t, 1, w.DB.Rows("millbus_outbox")())
		assert.Equal(t, 1, w.DB.Rows("millbus_outbox WHERE seq = 1")())
	}, testenv.Engines...)
}

// checkSwitchover expects a service to be down while its primary is read-only, and to recover once the address leads
// to a new one. The old connections stay open.
func checkSwitchover(t *testing.T, w *testharness.Fixture, address *testenv.Proxy, setReadOnly, promote func()) {
	s, l := w.Consumer(bus.Listener{Retry: noRetries}, testharness.Record, through(address))
	var open []testharness.Tx
	for range 6 { // fills the pool with idle connections
		open = append(open, testenv.Must(s.Begin(t.Context())))
	}
	for _, tx := range open {
		require.NoError(t, tx.Rollback())
	}
	getStatus := func() bus.Condition { return s.Health(t.Context()).Status }

	setReadOnly()
	testenv.WaitUntilEqual(t, bus.Down, getStatus)
	keys := testharness.Keys(30)
	w.Send(keys...)
	promote()
	w.WaitForProcessedKeys(keys...)
	testenv.WaitUntilEqual(t, bus.Healthy, getStatus)
	for range 6 {
		tx := testenv.Must(s.Begin(t.Context()))
		defer tx.Rollback()
		assert.NoError(t, tx.Exec(t.Context(), "DELETE FROM ledger WHERE FALSE"), "no connection to the old primary is left")
	}
	assert.Zero(t, testharness.Depth(l.DeadLetters())())
}

func TestSwitchoverFromAPostgresPrimaryThatStaysUp(t *testing.T) {
	testenv.Each(t, []testenv.Store{testenv.Postgres, testenv.PostgresSQL, testenv.PostgresPgx}, func(t *testing.T, store testenv.Store) {
		f := newFailoverFixture(t, store)
		checkSwitchover(t, f.Fixture, f.address, func() { require.NoError(t, f.primary.SetReadOnly()) }, func() { f.promote(t) })
	})
}

// A session that stays read-only stands for a connection to the old primary.
func TestSwitchoverFromAMySQLPrimaryThatStaysUp(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, _ := w.Consumer(bus.Listener{Retry: noRetries}, testharness.Record)
		var open []testharness.Tx
		for range 8 {
			open = append(open, testenv.Must(s.Begin(t.Context())))
		}
		for _, tx := range open {
			require.NoError(t, tx.Exec(t.Context(), "SET SESSION TRANSACTION READ ONLY"))
			require.NoError(t, tx.Rollback())
		}
		keys := testharness.Keys(30)
		w.Send(keys...)
		w.WaitForProcessedKeys(keys...)
		testenv.WaitUntilEqual(t, bus.Healthy, func() bus.Condition { return s.Health(t.Context()).Status })
		w.Publish(s, "after")
	}, testenv.MySQL, testenv.MySQLPlain)
}
