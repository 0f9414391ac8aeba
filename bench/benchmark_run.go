package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"
	"uuid"

	"github.com/jmoiron/sqlx"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/produce"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/dbqueue"
	"github.com/millbus/millbus/transport/local"
	"github.com/millbus/millbus/transport/rabbitmq"
)

const (
	accounts = 10_000
	poolSize = 40

	updateSource  = "UPDATE sources SET writes = writes + 1 WHERE id = $1"
	updateAccount = "UPDATE accounts SET events = events + 1, total = total + $1 WHERE id = $2"
	// Unlike a join, an upsert locks its rows in the order given, so that two batches cannot deadlock.
	updateAccounts = `INSERT INTO accounts AS a SELECT id, COUNT(*), SUM(amount)
		FROM unnest($1::int[], $2::bigint[]) AS e (id, amount) GROUP BY id ORDER BY id
		ON CONFLICT (id) DO UPDATE SET events = a.events + excluded.events, total = a.total + excluded.total`
)

type event struct {
	Number  int    `json:"number"`
	Account int    `json:"account"`
	Padding string `json:"padding"`
	key     string
}

func (event) MessageType() string { return "Bench.Event" }

func (e event) MessageKey() string { return e.key }

// amount differs for each event, so that a loss and a duplicate cannot cancel out.
func (e event) amount() int64 { return int64(uint32(e.Number) * 2654435761) }

// byAccount sorts a batch, so that batches lock rows in one order.
func byAccount(events []event) (ids []int32, amounts []int64) {
	slices.SortFunc(events, func(a, b event) int { return a.Account - b.Account })
	for _, e := range events {
		ids, amounts = append(ids, int32(e.Account)), append(amounts, e.amount())
	}
	return ids, amounts
}

// setting is what a benchmarkRun runs on.
type setting struct {
	database          string // postgres, mysql or sqlite
	queues            string // classic, quorum, local or database
	bodyBytes         int
	perPublish        int
	writerCount       int
	extraQueueCount   int                // further listeners, which get every message
	idleListenerCount int                // further listeners, which get no message
	ownTx             bool               // writers commit without InTx
	keyOf             func(event) string // nil for no keys, and no order
	isDistant         bool               // the database is a millisecond away
	groupCommit       bool
	concurrency       int
	handlerWait       time.Duration
	config            bus.Config
}

var standard = setting{database: "postgres", queues: "classic", bodyBytes: 250, perPublish: 1, writerCount: 16}

// benchmarkRun is a new database and a new queue, bound to an exchange of the same name.
type benchmarkRun struct {
	setting
	name, databaseURL string
	db                *sqlx.DB
	broker            transport.Transport
	client            transport.Client
	channel           *amqp.Channel
	padding           string
	cleanups          []func()
	// onCommit, if it is set, is called after each handler's commit.
	onCommit func(number int)
}

func measureRun[T any](s setting, open func(*benchmarkRun) stack, measure func(*benchmarkRun, stack) T) T {
	t := newBenchmarkRun(s)
	defer t.close()
	built := open(t)
	defer built.stop()
	return measure(t, built)
}

func newBenchmarkRun(s setting) *benchmarkRun {
	t := &benchmarkRun{setting: s, name: "bench_" + strings.ToLower(rand.Text()[:10])}
	var random strings.Builder // text that repeats would be compressed
	for random.Len() < s.bodyBytes {
		random.WriteString(rand.Text())
	}
	t.padding = random.String()[:s.bodyBytes-len(`{"number":10000,"account":1000,"padding":""}`)]
	dir := must(os.MkdirTemp("", t.name))
	t.onClose(func() { check(os.RemoveAll(dir)) })
	t.databaseURL = t.newDatabase(dir, t.name)
	if s.isDistant {
		t.databaseURL = t.startDelayProxy(t.databaseURL)
	}
	t.db = t.sized(must(dburl.Open(t.databaseURL)))
	t.db.MustExec("CREATE TABLE sources (id INTEGER PRIMARY KEY, writes INTEGER NOT NULL DEFAULT 0)")
	t.db.MustExec("CREATE TABLE accounts (id INTEGER PRIMARY KEY, events INTEGER NOT NULL DEFAULT 0, total BIGINT NOT NULL DEFAULT 0)")
	ids := make([]string, accounts)
	for i := range ids {
		ids[i] = fmt.Sprint("(", i, ")")
	}
	t.db.MustExec("INSERT INTO sources (id) VALUES " + strings.Join(ids, ","))
	t.db.MustExec("INSERT INTO accounts (id) SELECT id FROM sources")
	if s.database == "postgres" {
		t.db.MustExec("VACUUM ANALYZE sources, accounts")
	}
	t.newQueue(dir)
	return t
}

func (t *benchmarkRun) newDatabase(dir, name string) string {
	if t.database == "sqlite" {
		return "sqlite:" + filepath.Join(dir, name+".db")
	}
	server := postgresServer
	if t.database == "mysql" {
		server = mysqlServer
	}
	admin := must(dburl.Open(server().URL))
	admin.MustExec("CREATE DATABASE " + name)
	t.onClose(func() {
		admin.MustExec("DROP DATABASE " + name)
		check(admin.Close())
	})
	own := must(url.Parse(server().URL))
	own.Path = "/" + name
	return own.String()
}

func (t *benchmarkRun) newQueue(dir string) {
	switch t.queues {
	case "local":
		t.broker = local.New(filepath.Join(dir, "queues.db"))
	case "database":
		t.broker = dbqueue.New(dburl.Store(t.db))
	case "quorum":
		t.broker = rabbitmq.New(brokerServer().URL, rabbitmq.QuorumQueues())
	default:
		t.broker = rabbitmq.New(brokerServer().URL)
	}
	if t.queues == "classic" || t.queues == "quorum" {
		conn := must(amqp.Dial(brokerServer().URL))
		t.channel = must(conn.Channel())
		t.onClose(func() {
			must(t.channel.QueueDelete(t.name, false, false, false))
			must(t.channel.QueueDelete(t.name+".dead-letter", false, false, false))
			check(conn.Close())
		})
	}
	t.client = must(t.broker.Open("bench", slog.Default()))
	t.onClose(func() { check(t.client.Close()) })
	check(t.client.Prepare(context.Background(), transport.Topology{Queues: []transport.Queue{{Name: t.name, Bind: []transport.Binding{{Exchange: t.name}}}}}))
}

// sized gives every implementation a pool of one size, that keeps its connections.
func (t *benchmarkRun) sized(db *sqlx.DB) *sqlx.DB {
	db.SetMaxOpenConns(max(poolSize, t.concurrency+1))
	db.SetMaxIdleConns(max(poolSize, t.concurrency+1))
	t.onClose(func() { check(db.Close()) })
	return db
}

// warm opens the connections that a work will use, so that no implementation is timed connecting.
func warm[C any](acquire func(context.Context) (C, error), release func(C)) {
	for range 2*standard.writerCount + 2 {
		defer release(must(acquire(context.Background())))
	}
}

func (t *benchmarkRun) plainPool() *sqlx.DB { return t.warmed(sqlx.MustOpen("pgx", t.databaseURL)) }

func (t *benchmarkRun) warmed(db *sqlx.DB) *sqlx.DB {
	t.sized(db)
	warm(db.Connx, func(conn *sqlx.Conn) { check(conn.Close()) })
	return db
}

func (t *benchmarkRun) observeCommit(e event) {
	if t.onCommit != nil {
		t.onCommit(e.Number)
	}
}

func (t *benchmarkRun) onClose(cleanup func()) { t.cleanups = append(t.cleanups, cleanup) }

func (t *benchmarkRun) close() {
	for _, cleanup := range slices.Backward(t.cleanups) {
		cleanup()
	}
}

// settle gets earlier work's costs out of the way, and returns the time.
func (t *benchmarkRun) settle() time.Time {
	if t.database == "postgres" {
		t.db.MustExec("CHECKPOINT")
	}
	runtime.GC()
	cpuAtStart = cpuTimes()
	return time.Now()
}

func (t *benchmarkRun) events(first, end int) []event {
	events := make([]event, end-first)
	for i := range events {
		events[i] = event{Number: first + i, Padding: t.padding}
		events[i].Account = int((uint64(events[i].amount()) * 0x9E3779B97F4A7C15 >> 32) % accounts)
		if t.keyOf != nil {
			events[i].key = t.keyOf(events[i])
		}
	}
	return events
}

// fillQueue gives every implementation the same messages, with all the headers that Millbus writes.
func (t *benchmarkRun) fillQueue(size int) {
	for events := range slices.Chunk(t.events(0, size), 1000) {
		t.send(events, func(e event) transport.Outgoing {
			return transport.Outgoing{To: transport.Destination{Exchange: t.name}, Envelope: e.envelope()}
		})
	}
}

func (t *benchmarkRun) send(events []event, address func(event) transport.Outgoing) {
	check(cmp.Or(produce.Each(context.Background(), t.client, events, func(e event) (transport.Outgoing, error) { return address(e), nil })...))
}

func (e event) envelope() contracts.Envelope {
	id := uuid.NewV7().String()
	envelope := contracts.Envelope{ID: id, Body: must(json.Marshal(e)), Headers: contracts.Headers{
		contracts.HeaderType: e.MessageType(), contracts.HeaderContentType: "application/json", contracts.HeaderSource: "bench",
		contracts.HeaderCorrelationID: id, contracts.HeaderConversationID: id, contracts.HeaderSentAt: contracts.FormatTime(time.Now()),
	}}
	if e.key != "" {
		envelope.Headers[contracts.HeaderGroupID] = e.key
	}
	return envelope
}

func (t *benchmarkRun) depth() int {
	if t.channel == nil {
		return must(t.client.(transport.Browser).Depth(context.Background(), t.name))
	}
	return must(t.channel.QueueDeclarePassive(t.name, true, false, false, false, nil)).Messages
}

func (t *benchmarkRun) number(query string) (n int) {
	check(t.db.Get(&n, query))
	return n
}

// verify checks that each of the events took effect once.
func (t *benchmarkRun) verify(size int) {
	var expected int64
	for number := range size {
		expected += event{Number: number}.amount()
	}
	size, expected = size*(1+t.extraQueueCount), expected*int64(1+t.extraQueueCount)
	if count, total := t.number("SELECT SUM(events) FROM accounts"), t.number("SELECT SUM(total) FROM accounts"); count != size || int64(total) != expected {
		log.Panicf("%d effects with a total of %d, not %d with %d", count, total, size, expected)
	}
}
