package upgrade

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport/local"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// release describes the fixtures in testdata/<revision>.
type release struct {
	revision string
	// storedRows maps a table and a condition to its row count before the upgrade.
	storedRows map[string]int
	// earlierEffects are the messages that the release itself handled.
	earlierEffects []string
	// expectedOrder lists, for each ordering key, the messages that the current code must handle.
	expectedOrder map[string][]string
}

var releases = []release{{
	revision: "dd80bec",
	storedRows: map[string]int{
		"millbus_outbox WHERE hold IS NULL":                         2, // pending
		"millbus_outbox WHERE hold = 'not-taken'":                   1, // held
		"millbus_outbox WHERE hold = 'waiting'":                     2,
		"millbus_scheduled":                                         2,
		"millbus_inbox WHERE expires_at IS NOT NULL":                1, // handled
		"millbus_inbox WHERE due_at IS NOT NULL":                    1, // parked
		"millbus_inbox WHERE due_at IS NULL AND expires_at IS NULL": 2, // waiting
		"millbus_dead_letters":                                      1,
	},
	earlierEffects: []string{"handled"},
	expectedOrder: map[string][]string{
		"a": {"after-duplicate"}, // the queue has a duplicate of "handled" before it
		"b": {"parked", "inbox-waiting-1", "inbox-waiting-2", "queued-1", "queued-2", "pending-1", "pending-2"},
		"c": {"held", "outbox-waiting-1", "outbox-waiting-2"},
		"d": {"dead-letter-in-table"},
		"e": {"dead-letter-in-queue"},
		"f": {"scheduled"},
	},
}}

type (
	event    struct{ Name, Key string }
	shipment event
	command  event
)

func (event) MessageType() string    { return "Upgrade.Event" }
func (shipment) MessageType() string { return "Upgrade.Shipment" }
func (command) MessageType() string  { return "Upgrade.Command" }

func TestStoredMessagesTakeEffectOnceAndInOrder(t *testing.T) {
	for _, r := range releases {
		t.Run(r.revision, func(t *testing.T) {
			testenv.Each(t, testenv.Engines, func(t *testing.T, store testenv.Store) { testUpgrade(t, r, store, false) })
		})
		t.Run(r.revision+" to MultiTenant", func(t *testing.T) {
			testenv.Each(t, testenv.Engines, func(t *testing.T, store testenv.Store) { testUpgrade(t, r, store, true) })
		})
	}
}

func testUpgrade(t *testing.T, r release, store testenv.Store, isMultiTenant bool) {
	prefix := filepath.Join("testdata", r.revision, string(store))
	db, queueFile := restoreDatabase(t, store, prefix), copyFixture(t, prefix+"-queues.sqlite3")
	for from, expected := range r.storedRows {
		require.Equal(t, expected, db.Rows(from)(), from)
	}

	b, err := bus.New(dburl.Store(db.DB), local.New(queueFile), bus.Config{Service: "upgrade", MultiTenant: isMultiTenant, Logger: testenv.NewLogs(t).Logger()})
	require.NoError(t, err)
	bus.Route[event](b, "events")
	calls := &recorder{namesByKey: map[string][]string{}}
	orders := b.Listen(bus.Listener{Queue: "orders", Bind: []string{"events", "shipments"}, Ordered: true, DeadLettersInTable: true})
	commands := b.Listen(bus.Listener{Queue: "commands"})
	bus.Handle(orders, calls.handleEvent)
	bus.Handle(orders, func(ctx context.Context, tx *sqlx.Tx, s shipment) error { return calls.handleEvent(ctx, tx, event(s)) })
	bus.Handle(commands, func(ctx context.Context, tx *sqlx.Tx, c command) error { return calls.handleEvent(ctx, tx, event(c)) })
	require.NoError(t, b.Start(t.Context()))
	t.Cleanup(func() { assert.NoError(t, b.Stop()) })

	for _, queue := range []*deadletter.Queue{orders.DeadLetters(), commands.DeadLetters()} {
		letters := testenv.Must(queue.List(t.Context(), deadletter.Selection{Limit: 10}))
		require.Len(t, letters, 1)
		assert.Equal(t, "permanent failure", letters[0].Error)
		testenv.Must(queue.Replay(t.Context(), deadletter.Selection{All: true}))
	}
	expectedEffects := slices.Clone(r.earlierEffects)
	for _, names := range r.expectedOrder {
		expectedEffects = append(expectedEffects, names...)
	}
	testenv.WaitUntilEqual(t, true, func() bool { return db.Rows("effects")() >= len(expectedEffects) }, "effects")
	require.NoError(t, b.InTx(t.Context(), func(ctx context.Context, tx *sqlx.Tx) error {
		cancelled, err := b.Cancel(ctx, tx, "timer")
		assert.True(t, cancelled, "the timer that is not due")
		// A duplicate, whose record does not say that it had a tenant.
		return errors.Join(err, b.Publish(ctx, tx, event{Name: "handled"}, bus.WithID("handled"), bus.WithHeader("tenant-id", "acme")))
	}))

	// Once nothing is stored, no further effect is possible.
	for _, from := range []string{"millbus_outbox", "millbus_scheduled", "millbus_inbox WHERE expires_at IS NULL", "millbus_dead_letters"} {
		testenv.WaitUntilEqual(t, 0, db.Rows(from), from)
	}
	testenv.WaitUntilEqual(t, 0, openSQLite(t, queueFile).Rows("millbus_local_messages"), "queued messages")
	require.NoError(t, b.Stop())
	var effects []string
	require.NoError(t, db.Select(&effects, "SELECT name FROM effects"))
	assert.ElementsMatch(t, expectedEffects, effects)
	assert.Equal(t, r.expectedOrder, calls.namesByKey)
}

// recorder keeps the order of handler calls.
type recorder struct {
	mu         sync.Mutex
	namesByKey map[string][]string
}

func (r *recorder) handleEvent(ctx context.Context, tx *sqlx.Tx, e event) error {
	_, err := tx.ExecContext(ctx, tx.Rebind("INSERT INTO effects (name) VALUES (?)"), e.Name)
	r.mu.Lock()
	defer r.mu.Unlock()
	// An attempt whose transaction rolls back is repeated. The effects table shows a true duplicate.
	r.namesByKey[e.Key] = slices.Compact(append(r.namesByKey[e.Key], e.Name))
	return err
}

func restoreDatabase(t *testing.T, store testenv.Store, prefix string) *testenv.Database {
	if store == testenv.SQLite {
		return openSQLite(t, copyFixture(t, prefix+".sqlite3"))
	}
	db := testenv.NewDatabase(t, store)
	dump := string(testenv.Must(os.ReadFile(prefix + ".sql")))
	for statement := range strings.SplitSeq(strings.TrimSpace(dump), ";\n") {
		db.MustExec(statement)
	}
	return db
}

func openSQLite(t *testing.T, path string) *testenv.Database {
	db := testenv.Must(dburl.Open("sqlite:" + path))
	t.Cleanup(func() { _ = db.Close() })
	return &testenv.Database{DB: db, Store: testenv.SQLite}
}

func copyFixture(t *testing.T, source string) (path string) {
	path = filepath.Join(t.TempDir(), filepath.Base(source))
	require.NoError(t, os.WriteFile(path, testenv.Must(os.ReadFile(source)), 0o600))
	return path
}
