package main

import (
	"context"
	"encoding/json"
	"log"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/saga"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport/dbqueue"
)

type (
	account     struct{ Events, Total int64 }
	openAccount struct{ Account int }
	receipt     struct{ Number int }
)

func (openAccount) MessageType() string { return "Bench.OpenAccount" }
func (receipt) MessageType() string     { return "Bench.Receipt" }

// compareWorkflows compares a saga step with a plain handler, and a request with a one-way message.
func compareWorkflows() {
	table := newPairs()
	defer table.Flush()
	for _, database := range []string{"postgres", "mysql", "sqlite"} {
		s := standard
		s.database = database
		size := map[string]int{"postgres": 20_000, "mysql": 8_000, "sqlite": 8_000}[database]
		plain := on(s, func(t *benchmarkRun, s stack) float64 { return inboxRate(oneTransactionEach)(t, s, size) })
		table.add("saga step on "+database, "%.0f/s", func() float64 { return measureSagaSteps(s, size, 0) }, plain)
		if database == "postgres" {
			table.add("saga step among a million instances", "%.0f/s", func() float64 { return measureSagaSteps(s, size, 1_000_000) }, plain)
		}
	}
	for _, queues := range []string{"classic", "database"} {
		s := standard
		s.queues = queues
		table.add("request p50 on "+queues+" queues", "%.2f ms", func() float64 { return measureRequestLatency(s) }, on(s, measureCommitLatency))
	}
}

func (t *benchmarkRun) newBus() (*bus.Bus[*sqlx.Tx], *bus.TxConsumer[*sqlx.Tx]) {
	store, broker := dburl.Store(t.warmed(must(dburl.Open(t.databaseURL)))), t.broker
	if t.queues == "database" {
		broker = dbqueue.New(store)
	}
	b := must(bus.New(store, broker, bus.Config{Service: "bench"}))
	t.onClose(func() { check(b.Stop()) })
	bus.Route[event](b, t.name)
	bus.Route[openAccount](b, t.name)
	return b, b.Listen(bus.Listener{Queue: t.name, Bind: []string{t.name}})
}

// newAccountSaga counts each step in handledCount.
func (t *benchmarkRun) newAccountSaga(handledCount *atomic.Int64) *bus.Bus[*sqlx.Tx] {
	b, l := t.newBus()
	steps := saga.New[account](l, "account")
	steps.StartOn(func(m openAccount) string { return strconv.Itoa(m.Account) }, func(context.Context, *sqlx.Tx, *saga.Instance[account], openAccount) error {
		handledCount.Add(1)
		return nil
	})
	steps.On(func(e event) string { return strconv.Itoa(e.Account) }, func(_ context.Context, _ *sqlx.Tx, a *saga.Instance[account], e event) error {
		a.State.Events, a.State.Total = a.State.Events+1, a.State.Total+e.amount()
		handledCount.Add(1)
		return nil
	})
	return b
}

// openAccounts starts an instance for each account, and then adds others on PostgreSQL, up to instanceCount.
func (t *benchmarkRun) openAccounts(instanceCount int) {
	ctx := context.Background()
	var startedCount atomic.Int64
	b, starts := t.newAccountSaga(&startedCount), make([]openAccount, accounts)
	for i := range starts {
		starts[i].Account = i
	}
	check(b.Start(ctx))
	check(b.InTx(ctx, func(ctx context.Context, tx *sqlx.Tx) error { return b.Publish(ctx, tx, bus.Many(starts)) }))
	waitUntil(func() bool { return startedCount.Load() >= accounts })
	check(b.Stop())
	t.db.MustExec("DELETE FROM millbus_inbox")
	if t.database == "postgres" {
		t.db.MustExec("INSERT INTO millbus_sagas (row_key, saga_id, service, saga, tenant, created_at, updated_at, expires_at, status, version, progress, state) "+
			"SELECT n::text::bytea || '\\x00'::bytea || decode(md5(n::text), 'hex'), n::text::bytea, service, saga, tenant, created_at, updated_at, 0, status, version, progress, state "+
			"FROM (SELECT * FROM millbus_sagas LIMIT 1) AS template, generate_series($1::int, $2::int - 1) AS n", accounts, instanceCount)
		t.db.MustExec("VACUUM ANALYZE millbus_sagas, millbus_inbox")
	}
}

// measureSagaSteps has each event change its account's instance, where the plain handler changes its account's row.
func measureSagaSteps(s setting, size, instanceCount int) float64 {
	t := newBenchmarkRun(s)
	defer t.close()
	t.openAccounts(instanceCount)
	t.fillQueue(size)
	var handledCount atomic.Int64
	b := t.newAccountSaga(&handledCount)
	startTime := t.settle()
	check(b.Start(context.Background()))
	waitUntil(func() bool { return int(handledCount.Load()) >= size })
	waitUntil(func() bool { return t.number("SELECT COUNT(*) FROM millbus_inbox") >= size })
	result := rate(size, startTime)

	var states [][]byte
	check(t.db.Select(&states, "SELECT state FROM millbus_sagas WHERE updated_at > created_at"))
	eventCount := 0
	for _, state := range states {
		var a account
		check(json.Unmarshal(state, &a))
		eventCount += int(a.Events)
	}
	if eventCount != size {
		log.Panicf("the instances count %d events, not %d", eventCount, size)
	}
	return result
}

// measureRequestLatency has the load and the handler of measureCommitLatency, and returns milliseconds.
func measureRequestLatency(s setting) float64 {
	t := newBenchmarkRun(s)
	defer t.close()
	b, l := t.newBus()
	bus.HandleRequest(l, func(ctx context.Context, tx *sqlx.Tx, e event) (receipt, error) {
		return receipt{e.Number}, execSQL(ctx, tx, updateAccount, e.amount(), e.Account)
	})
	check(b.Start(context.Background()))
	t.settle()
	ticker := time.NewTicker(2 * lightLoadInterval)
	defer ticker.Stop()
	var latencies series
	for _, e := range t.events(0, timedMessageCount) {
		<-ticker.C
		startTime := time.Now()
		must(b.Request[receipt](context.Background(), e))
		latencies = append(latencies, time.Since(startTime).Seconds()*1000)
	}
	t.verify(timedMessageCount)
	return latencies[warmUpCount:].quantile(0.5)
}
