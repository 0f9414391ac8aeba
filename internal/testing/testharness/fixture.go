package testharness

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/produce"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/transport"
)

// Fixture is one test's database and broker. Events go to Exchange, which feeds Queue; handlers write to
// the table ledger.
type Fixture struct {
	DB       *testenv.Database
	Broker   *testenv.Broker
	Logs     *testenv.Logs
	Exchange string
	Queue    string
	Ordered  bool // whether the queue's listeners are

	t       *testing.T
	client  transport.Client
	metrics *metric.ManualReader
	meters  *metric.MeterProvider
}

// NewFixture returns a fixture on the given database and broker.
func NewFixture(t *testing.T, db *testenv.Database, broker *testenv.Broker) *Fixture {
	w := &Fixture{
		DB: db, Broker: broker, Logs: testenv.NewLogs(t), Exchange: broker.Name("events"), Queue: broker.Name("queue"),
		t: t, client: broker.Client(t), metrics: metric.NewManualReader(),
	}
	w.meters = metric.NewMeterProvider(metric.WithReader(w.metrics))
	db.MustExec("CREATE TABLE ledger (k VARCHAR(100) NOT NULL)")
	return w
}

// OnStore returns a fixture on a store. SQLite gets the local transport, and so needs no server.
func OnStore(t *testing.T, store testenv.Store) *Fixture {
	kind := testenv.Classic
	if store == testenv.SQLite {
		kind = testenv.Local
	}
	return NewFixture(t, testenv.NewDatabase(t, store), testenv.NewBroker(t, kind))
}

// OnOwnQueues returns a fixture whose queues are in its store.
func OnOwnQueues(t *testing.T, store testenv.Store) *Fixture {
	db := testenv.NewDatabase(t, store)
	return NewFixture(t, db, testenv.BrokerAt(t, testenv.OwnDatabase, db.URL))
}

// EachStore is [EachStoreWithBroker], and also runs test with dbqueue on PostgreSQL, if that is one of the stores. With
// MILLBUS_TEST_QUEUES=all it does so on each engine.
func EachStore(t *testing.T, test func(*testing.T, *Fixture), stores ...testenv.Store) {
	EachStoreWithBroker(t, test, stores...)
	for _, store := range testenv.Engines {
		isSelected := store == testenv.Postgres || os.Getenv("MILLBUS_TEST_QUEUES") == "all"
		if isSelected && slices.Contains(orAllStores(stores), store) {
			t.Run(string(store)+"-dbqueue", func(t *testing.T) {
				t.Parallel()
				test(t, OnOwnQueues(t, store))
			})
		}
	}
}

// EachStoreWithBroker runs test on the given stores, or on all. Their messages pass through the outbox.
func EachStoreWithBroker(t *testing.T, test func(*testing.T, *Fixture), stores ...testenv.Store) {
	testenv.Each(t, orAllStores(stores), func(t *testing.T, store testenv.Store) { test(t, OnStore(t, store)) })
}

// EachOwnQueues runs test on the given stores, or on all, with dbqueue on the same database.
func EachOwnQueues(t *testing.T, test func(*testing.T, *Fixture), stores ...testenv.Store) {
	testenv.Each(t, orAllStores(stores), func(t *testing.T, store testenv.Store) { test(t, OnOwnQueues(t, store)) })
}

func orAllStores(stores []testenv.Store) []testenv.Store {
	if len(stores) == 0 {
		return testenv.Stores
	}
	return stores
}

// EachTransport runs test on the given transports, or on all.
func EachTransport(t *testing.T, test func(*testing.T, *Fixture), kinds ...testenv.Transport) {
	if len(kinds) == 0 {
		kinds = testenv.Transports
	}
	testenv.Each(t, kinds, func(t *testing.T, kind testenv.Transport) {
		test(t, NewFixture(t, testenv.NewDatabase(t, testenv.SQLite), testenv.NewBroker(t, kind)))
	})
}

// Config returns settings that report to the fixture.
func (w *Fixture) Config() bus.Config {
	return bus.Config{Service: "test", Logger: w.Logs.Logger(), MeterProvider: w.meters}
}

// Service returns a service that routes events, and is stopped after the test.
func (w *Fixture) Service(changes ...func(*Settings)) *Service {
	w.t.Helper()
	settings := Settings{Config: w.Config(), Store: w.DB.Store, DatabaseURL: w.DB.URL, PoolSize: 8, Transport: w.Broker.Transport}
	settings.HasOwnQueues = w.Broker.Kind == testenv.OwnDatabase
	for _, change := range changes {
		change(&settings)
	}
	s, err := NewService(settings)
	w.t.Cleanup(s.ClosePool)
	require.NoError(w.t, err)
	w.t.Cleanup(func() { require.NoError(w.t, s.Stop()) })
	bus.Route[Event](s, w.Exchange)
	return s
}

// NewBus is [Fixture.Service] for a test that needs the bus's generic functions.
func (w *Fixture) NewBus(changes ...func(*Settings)) *bus.Bus[Tx] {
	w.t.Helper()
	b, err := w.Service(changes...).newAdaptedBus()
	require.NoError(w.t, err)
	w.t.Cleanup(func() { require.NoError(w.t, b.Stop()) })
	bus.Route[Event](b, w.Exchange)
	return b
}

// SetMultiTenant is a change for [Fixture.Service].
func SetMultiTenant(s *Settings) { s.MultiTenant = true }

// SetHistory is a change for [Fixture.Service].
func SetHistory(s *Settings) { s.History, s.HistoryBodies = time.Hour, true }

// Commit publishes a message in a transaction of its own.
func Commit(ctx context.Context, t *testing.T, b *bus.Bus[Tx], msg any, options ...bus.PublishOption) {
	t.Helper()
	require.NoError(t, b.InTx(ctx, func(ctx context.Context, tx Tx) error { return b.Publish(ctx, tx, msg, options...) }))
}

// Listener fills in the fixture's queue and binding.
func (w *Fixture) Listener(l bus.Listener) bus.Listener {
	l.Queue = cmp.Or(l.Queue, w.Queue)
	l.Ordered = l.Ordered || w.Ordered
	if l.Bind == nil {
		l.Bind = []string{w.Exchange}
	}
	return l
}

// Listen adds a listener, by default on the fixture's queue.
func (w *Fixture) Listen(s *Service, l bus.Listener) *Listener { return s.listen(w.Listener(l)) }

// Start starts buses.
func (w *Fixture) Start(buses ...interface{ Start(context.Context) error }) {
	w.t.Helper()
	for _, b := range buses {
		require.NoError(w.t, b.Start(w.t.Context()))
	}
}

// Consumer starts a service whose one listener has the given handler.
func (w *Fixture) Consumer(l bus.Listener, handle func(context.Context, Tx, Event) error, changes ...func(*Settings)) (*Service, *Listener) {
	w.t.Helper()
	s := w.Service(changes...)
	listener := w.Listen(s, l)
	listener.Handle(handle)
	w.Start(s)
	return s, listener
}

// Record is a handler that writes its event's key to the ledger.
func Record(ctx context.Context, tx Tx, e Event) error {
	return tx.Exec(ctx, "INSERT INTO ledger (k) VALUES (?)", e.Key)
}

// RecordAll is [Record] as a batch handler.
func RecordAll(ctx context.Context, tx Tx, events []Event) error {
	keys := make([]any, len(events))
	for i, e := range events {
		keys[i] = e.Key
	}
	return tx.Exec(ctx, "INSERT INTO ledger (k) VALUES "+sqldb.Repeat("(?)", len(keys)), keys...)
}

// Keys returns n keys, in sorted order.
func Keys(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprintf("k%06d", i)
	}
	return keys
}

// Publish commits one event for each key through a service's outbox.
func (w *Fixture) Publish(s *Service, keys ...string) {
	w.t.Helper()
	events := make([]Event, len(keys))
	for i, key := range keys {
		events[i].Key = key
	}
	require.NoError(w.t, s.InTx(w.t.Context(), func(ctx context.Context, tx Tx) error { return s.Publish(ctx, tx, bus.Many(events)) }))
}

// Envelope returns an event as another producer would send it, with its key for its id.
func Envelope(key string) contracts.Envelope {
	e := Event{Key: key}
	headers := contracts.Headers{contracts.HeaderType: EventType}
	if e.MessageKey() != "" {
		headers[contracts.HeaderGroupID] = e.MessageKey()
	}
	return contracts.Envelope{ID: key, Headers: headers, Body: testenv.Must(json.Marshal(e))}
}

// Send puts an event for each key straight on the exchange.
func (w *Fixture) Send(keys ...string) {
	w.t.Helper()
	envelopes := make([]contracts.Envelope, len(keys))
	for i, key := range keys {
		envelopes[i] = Envelope(key)
	}
	w.SendRaw(envelopes...)
}

// SendRaw puts envelopes straight on the exchange.
func (w *Fixture) SendRaw(envelopes ...contracts.Envelope) {
	w.t.Helper()
	require.NoError(w.t, cmp.Or(produce.Each(w.t.Context(), w.client, envelopes, func(e contracts.Envelope) (transport.Outgoing, error) {
		return transport.Outgoing{Envelope: e, To: transport.Destination{Exchange: w.Exchange}}, nil
	})...))
}

// Declare makes the fixture's queue and binds it, with no listener on it.
func (w *Fixture) Declare() {
	w.t.Helper()
	queue := transport.Queue{Name: w.Queue, Bind: []transport.Binding{{Exchange: w.Exchange}}, DeadLetter: w.Queue + ".dead-letter", Ordered: w.Ordered}
	require.NoError(w.t, w.client.Prepare(w.t.Context(), transport.Topology{Queues: []transport.Queue{queue}}))
}

// InQueue returns a queue's messages by way of the dead-letter API, which reads any queue.
func (w *Fixture) InQueue(name string) *deadletter.Queue {
	return deadletter.NewBrokerQueue(w.client, name, w.Logs.Logger())
}

// Depth returns a function for [testenv.WaitUntilEqual] that counts the messages in a queue.
func Depth(queue *deadletter.Queue) func() int {
	return func() int {
		depth, err := queue.Depth(context.Background())
		if err != nil {
			return -1
		}
		return depth
	}
}

// WaitForDeadLetters waits until a queue has n messages, and returns them.
func (w *Fixture) WaitForDeadLetters(queue *deadletter.Queue, n int) (letters []deadletter.Letter) {
	w.t.Helper()
	testenv.WaitUntilEqual(w.t, n, Depth(queue), "dead letters")
	testenv.WaitUntilEqual(w.t, n, func() int {
		letters = testenv.Must(queue.List(w.t.Context(), deadletter.Selection{Limit: n + 1}))
		return len(letters)
	})
	testenv.WaitUntilEqual(w.t, n, Depth(queue), "dead letters after listing")
	return letters
}

// ListProcessedKeys returns the keys that have taken effect, sorted.
func (w *Fixture) ListProcessedKeys() (keys []string) {
	if w.DB.Select(&keys, "SELECT k FROM ledger") != nil {
		return []string{"(the ledger cannot be read)"}
	}
	slices.Sort(keys)
	return keys
}

// WaitForProcessedKeys waits until the keys have taken effect, and checks that each did once, and nothing else.
func (w *Fixture) WaitForProcessedKeys(keys ...string) {
	w.t.Helper()
	testenv.WaitUntilEqual(w.t, len(keys), func() int { return min(w.DB.Rows("ledger")(), len(keys)) }, "rows in the ledger")
	require.Equal(w.t, slices.Sorted(slices.Values(keys)), w.ListProcessedKeys())
}

// Counted returns a function for [testenv.WaitUntilEqual] that reads the counter of an outcome, such as "repeated".
func (w *Fixture) Counted(outcome string) func() int {
	return func() int { return w.Metric("messages." + outcome).Total }
}

// Metric sums up the series of a counter or a gauge.
type Metric struct{ Total, Series int }

// Metric collects the one whose name is "millbus." and name.
func (w *Fixture) Metric(name string) Metric {
	switch data := w.CollectMetric("millbus." + name).(type) {
	case metricdata.Sum[int64]:
		return sumUp(data.DataPoints)
	case metricdata.Gauge[float64]:
		return sumUp(data.DataPoints)
	}
	return Metric{}
}

// CollectMetric returns nil if no metric has the name.
func (w *Fixture) CollectMetric(name string) metricdata.Aggregation {
	var collected metricdata.ResourceMetrics
	require.NoError(w.t, w.metrics.Collect(context.Background(), &collected))
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			if m.Name == name {
				return m.Data
			}
		}
	}
	return nil
}

func sumUp[N int64 | float64](points []metricdata.DataPoint[N]) Metric {
	sum := Metric{Series: len(points)}
	for _, point := range points {
		sum.Total += int(point.Value)
	}
	return sum
}
