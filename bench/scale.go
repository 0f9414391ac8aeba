package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"runtime/debug"
	"sync/atomic"
	"text/tabwriter"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/internal/wake"
)

// pairs is a table of cases, each of which runs in turn with the one that it is compared with.
type pairs struct{ *tabwriter.Writer }

func newPairs() pairs { return pairs{newTable("case\tresult\tcompared with\tratio\tnote")} }

func (table pairs) add(name, format string, measure, baseline func() float64) {
	if !selected(*only, name) {
		return
	}
	var results, baselines series
	note = ""
	for range *rounds {
		baselines = append(baselines, baseline())
		results = append(results, measure())
	}
	log.Print(name, ": ", results.over(baselines))
	fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", name, results.median(format), baselines.median(format), results.over(baselines), note)
}

func on(s setting, measure func(*benchmarkRun, stack) float64) func() float64 {
	return func() float64 { return measureRun(s, openMillbus, measure) }
}

func checkScale() {
	table := newPairs()
	defer table.Flush()
	smallDrain := on(standard, backlogRate(100_000, func(*benchmarkRun) {}))
	table.add("backlog of 1,000,000", "%.0f/s", on(standard, backlogRate(1_000_000, func(*benchmarkRun) {})), smallDrain)
	table.add("backlog behind 100,000 held rows", "%.0f/s", on(standard, backlogRate(1_000_000, holdRows)), smallDrain)
	table.add("backlog with stale statistics", "%.0f/s", on(standard, backlogRate(1_000_000, makeStatisticsStale)), smallDrain)

	consume := func(t *benchmarkRun, s stack) float64 { return inboxRate(oneTransactionEach)(t, s, 30_000) }
	table.add("5,000,000 deduplication records and 100,000 parked", "%.0f/s", on(standard, func(t *benchmarkRun, s stack) float64 {
		growInbox(t)
		return consume(t, s)
	}), on(standard, consume))

	own := standard
	own.ownTx = true
	for name, q := range map[string]float64{"p50": 0.5, "p99": 0.99} {
		delay := func(t *benchmarkRun, s stack) float64 { return latencies(t, s).quantile(q) }
		table.add("own transaction against Watermill, "+name, "%.2f ms", on(own, delay), func() float64 { return measureRun(standard, openWatermill, delay) })
	}

	slow := func(concurrency int) func() float64 {
		s := standard
		s.concurrency, s.handlerWait = concurrency, 5*time.Millisecond
		return on(s, func(t *benchmarkRun, s stack) float64 { return inboxRate(oneTransactionEach)(t, s, 300*concurrency) })
	}
	for _, concurrency := range []int{16, 64} {
		table.add(fmt.Sprintf("5 ms handlers, %d at once against 4", concurrency), "%.0f/s", slow(concurrency), slow(4))
	}

	checkIdle(table, "idle service", standard, 1)
	checkOpenSnapshot(table, "outbox", standard)
}

// note is the last remark of a measurement, for its row.
var note string

const outboxColumns = "created_at, size, service, headers, body, message_id"

// backlogRate multiplies one real row in SQL, since publishing a million would take longer than the drain.
func backlogRate(size int, prepare func(*benchmarkRun)) func(*benchmarkRun, stack) float64 {
	return func(t *benchmarkRun, s stack) float64 {
		t.makeModel(s)
		prepare(t)
		t.copyModel(size, "due_at, destination", "due_at + n, destination")
		debug.FreeOSMemory()
		watching, stop := context.WithCancel(context.Background())
		peak := make(chan int)
		go func() { peak <- peakMemory(watching, os.Getpid()) }()
		result := drain(t, s, size)
		stop()
		note = fmt.Sprintf("at most %d MB resident", <-peak>>20)
		return result
	}
}

func (t *benchmarkRun) makeModel(s stack) {
	writeAll(t, s, 1, 1)
	t.db.MustExec("CREATE TABLE model AS SELECT * FROM millbus_outbox")
	t.db.MustExec("DELETE FROM millbus_outbox")
}

func (t *benchmarkRun) copyModel(count int, columns, values string) {
	t.db.MustExec(fmt.Sprintf("INSERT INTO millbus_outbox (%s, %s) SELECT created_at, size, service, headers, body, "+
		"gen_random_uuid()::text::bytea, %s FROM model, generate_series(1, %d) AS n", outboxColumns, columns, values, count))
}

func holdRows(t *benchmarkRun) {
	t.copyModel(100_000, "destination, hold, reason", "'queue/missing', 'not-taken', 'no queue took the message'")
}

// makeStatisticsStale leaves the planner believing in a table that is all but empty.
func makeStatisticsStale(t *benchmarkRun) {
	t.db.MustExec("ALTER TABLE millbus_outbox SET (autovacuum_enabled = false)")
	t.copyModel(3, "due_at, destination", "due_at, destination")
	t.db.MustExec("VACUUM ANALYZE millbus_outbox")
	t.db.MustExec("DELETE FROM millbus_outbox")
}

// peakMemory watches a process until it exits, or until ctx ends.
func peakMemory(ctx context.Context, pid int) (peak int) {
	for size, resident := 0, 1; resident > 0 && wake.Sleep(ctx, 50*time.Millisecond); {
		must(fmt.Sscan(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid)))), &size, &resident))
		peak = max(peak, resident*os.Getpagesize())
	}
	return peak
}

// growInbox adds deduplication records with ids like Millbus's own, from the past week, and messages parked for a day.
func growInbox(t *benchmarkRun) {
	const day = 86_400_000_000
	now := time.Now().UnixMicro()
	t.db.MustExec(`INSERT INTO millbus_inbox (service, listener, message_key, claim, expires_at)
		SELECT 'bench', $1, (overlay(lpad(to_hex($2::bigint + n * 100), 12, '0') PLACING '-' FROM 9 FOR 0) || '-7000-8000-' || left(md5(n::text), 12))::bytea,
			n, $3::bigint + n * 100000::bigint
		FROM generate_series(1, 5000000) AS n`, t.name, (now-6*day)/1000, now+day)
	t.db.MustExec(`INSERT INTO millbus_inbox (service, listener, message_key, message_id, headers, body, claim, attempts, reason, due_at)
		SELECT 'bench', $1, md5(n::text)::bytea, md5(n::text)::bytea, '', $2, 0, 1, 'failed', $3::bigint + n
		FROM generate_series(1, 100000) AS n`, t.name, []byte(t.padding), now+day)
	t.db.MustExec("VACUUM ANALYZE millbus_inbox") // as it would long since have been
}

// countedConn counts writes, so that pings count as well as queries.
type countedConn struct {
	net.Conn
	writes *atomic.Int64
}

func (c countedConn) Write(p []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(p)
}

func checkIdle(table pairs, name string, s setting, listenerCount int) {
	if selected(*only, name) {
		s.idleListenerCount = listenerCount - 1
		fmt.Fprintf(table, "%s\t%.1f round trips/s\t\t\t\n", name, measureIdleRoundTrips(s))
	}
}

func measureIdleRoundTrips(s setting) float64 {
	var writes atomic.Int64
	return measureRun(s, func(t *benchmarkRun) stack {
		config := must(pgx.ParseConfig(t.databaseURL))
		config.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			return countedConn{conn, &writes}, err
		}
		db := stdlib.OpenDB(*config)
		t.onClose(func() { check(db.Close()) })
		return openMillbusOn(t, sqlx.NewDb(db, "pgx"))
	}, func(_ *benchmarkRun, s stack) float64 {
		s.start(true, oneTransactionEach, func(event) {})
		time.Sleep(3 * time.Second)
		before, startTime := writes.Load(), time.Now()
		time.Sleep(30 * time.Second)
		return rate(int(writes.Load()-before), startTime)
	})
}
