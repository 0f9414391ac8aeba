package bus_test

import (
	"context"
	"database/sql"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/postgres"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport/local"
	"github.com/millbus/millbus/transport/rabbitmq"
)

func assertMentions(t *testing.T, err error, causes ...string) {
	t.Helper()
	for _, cause := range causes {
		assert.ErrorContains(t, err, cause)
	}
}

func TestNewReportsEveryErrorAtOnce(t *testing.T) {
	_, err := bus.New(postgres.New(new(sqlx.DB)), rabbitmq.New("amqp://user:se/cret@host"), bus.Config{
		DrainTimeout: -1, Relay: outbox.RelayConfig{BatchSize: -1}, Retry: retry.Policy{retry.Is(nil).Discard(), retry.Any().Cooldown()},
	})
	assertMentions(t, err, "Service is empty", "DrainTimeout", "BatchSize", "rule 1 has no condition", "rule 2: Cooldown", "handle is nil", "percent-encoded")
	assert.NotContains(t, err.Error(), "cret")

	_, err = bus.New[*sql.Tx](nil, nil, bus.Config{Service: "test"})
	assertMentions(t, err, "the store is nil", "the transport is nil")

	_, err = bus.New(sqlite.New(testenv.NewDatabase(t, testenv.SQLite).DB, store.TablePrefix("a;b")), local.New(""), bus.Config{Service: "test"})
	assertMentions(t, err, "table prefix", "path of a file")
}

func TestNewDoesNoIO(t *testing.T) {
	path := filepath.Join(t.TempDir(), "queues.db")
	b := testenv.Must(bus.NewWithoutDB(local.New(path), bus.Config{Service: "test"}))
	require.NoError(t, b.Stop())
	assert.NoFileExists(t, path)
}

type (
	embedding       struct{ testharness.Event }
	embedsAPointer  struct{ *testharness.FollowUpEvent }
	nameless        struct{}
	anyKindOfThing  any
	namedTwiceOver  struct{}
	namedAtLength   struct{}
	neverConsidered struct{}
)

func ignore[T any](context.Context, T) error { return nil }

func TestStartReportsEveryErrorAtOnce(t *testing.T) {
	b := testenv.Must(bus.NewWithoutDB(testenv.NewBroker(t, testenv.Local), bus.Config{Service: "test"}))
	bus.Route[testharness.Event](b, "events")
	bus.Route[*testharness.Event](b, "events")
	bus.Route[embedding](b, "events")
	bus.Route[embedsAPointer](b, "events")
	bus.Route[nameless](b, "")
	bus.Route[anyKindOfThing](b, "events")
	bus.Name[testharness.FollowUpEvent](b, "Renamed")
	bus.Name[namedTwiceOver](b, "One")
	bus.Name[namedTwiceOver](b, "Two")
	bus.Name[namedAtLength](b, strings.Repeat("x", 256))

	l := b.Listen(bus.Listener{Queue: "q", Concurrency: -1, DeadLettersInTable: true})
	bus.HandleNoTx(l, ignore[testharness.Event])
	bus.HandleNoTx(l, ignore[*testharness.Event])
	bus.HandleNoTx(l, ignore[testharness.FollowUpEvent], retry.Any().Cooldown(6*time.Minute, 6*time.Minute))
	b.Listen(bus.Listener{Queue: "q"})
	b.Listen(bus.Listener{Queue: strings.Repeat("q", 250)})

	err := b.Start(t.Context())
	assertMentions(t, err,
		"already routed", "share the wire name", "embedsAPointer has no wire name", "nameless has no wire name",
		"exchange's name is empty", "cannot be a contract", "its MessageType method returns", `both "One" and "Two"`,
		"is 256 bytes", "Concurrency", "needs a bus with a database", "can add up to more than 10m",
		"already has a listener", "dead-letter queue's name", "has no handler")
	assert.Regexp(t, `two handlers for Test.Event, registered at bus/wiring_test.go:\d+ and at bus/wiring_test.go:\d+`, err.Error())
	assert.Panics(t, func() { bus.Route[neverConsidered](b, "late") })
}

type (
	unexportedFields struct{ cents int } //nolint:unused // the field is what makes the contract invalid
	embeddedTime     struct {
		time.Time
		Cents int
	}
)

func TestStartRefusesContractsThatDoNotSurviveEncoding(t *testing.T) {
	b := testenv.Must(bus.NewWithoutDB(testenv.NewBroker(t, testenv.Local), bus.Config{Service: "test"}))
	defer b.Stop()
	bus.Name[unexportedFields](b, "Unexported")
	bus.Name[embeddedTime](b, "Embedded")
	bus.Route[unexportedFields](b, "events")
	bus.HandleNoTx(b.Listen(bus.Listener{Queue: "q"}), ignore[embeddedTime])
	assertMentions(t, b.Start(t.Context()), "unexportedFields", "embeddedTime")
}
