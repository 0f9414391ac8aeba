package main

import (
	"bufio"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/store/dburl"
)

func checkDatabaseQueues() {
	table := newPairs()
	defer table.Flush()
	change := func(apply func(*setting)) setting {
		s := onDatabase
		apply(&s)
		return s
	}
	consume := func(size int) func(*benchmarkRun, stack) float64 {
		return func(t *benchmarkRun, s stack) float64 { return consumeRate(t, s, size) }
	}
	endToEnd := func(size int) func(*benchmarkRun, stack) float64 {
		return func(t *benchmarkRun, s stack) float64 { return endToEndRate(t, s, size) }
	}
	table.add("a backlog of 1000000", "%.0f/s", on(onDatabase, consumeLargeBacklog), on(onDatabase, consume(18_000)))
	for _, database := range []string{"mysql", "sqlite"} {
		s := change(func(s *setting) { s.database = database })
		table.add(database+" against postgres: backlog", "%.0f/s", on(s, consume(5000)), on(onDatabase, consume(10_000)))
		table.add(database+" against postgres: end to end", "%.0f/s", on(s, endToEnd(3000)), on(onDatabase, endToEnd(6000)))
	}
	table.add("fanout to five queues against one: end to end", "%.0f/s", on(change(func(s *setting) { s.extraQueueCount = 4 }), endToEnd(3000)), on(onDatabase, endToEnd(6000)))
	keyed := change(func(s *setting) { s.keyOf = func(e event) string { return strconv.Itoa(e.Account % 1000) } })
	table.add("1000 keys against none: backlog", "%.0f/s", on(keyed, consume(10_000)), on(onDatabase, consume(10_000)))
	table.add("1000 keys against none: end to end", "%.0f/s", on(keyed, endToEnd(6000)), on(onDatabase, endToEnd(6000)))
	keyed.handlerWait = 20 * time.Millisecond
	table.add("three ordered replicas against one", "%.0f/s", on(keyed, func(t *benchmarkRun, s stack) float64 {
		return consumeRate(t, replicas{s, replicas{openMillbus(t), openMillbus(t)}}, 9000)
	}), on(keyed, consume(3000)))
	table.add("two processes against one: p50", "%.2f ms", on(onDatabase, measureLatencyToAnotherProcess), on(onDatabase, measureCommitLatency))
	checkIdle(table, "idle service with ten listeners", onDatabase, 10)
	checkOpenSnapshot(table, "dbqueue", onDatabase)
	if name := "size of a deduplication record"; selected(*only, name) {
		fmt.Fprintf(table, "%s\t%.0f bytes\t\t\t\n", name, measureRun(onDatabase, openMillbus, func(t *benchmarkRun, s stack) float64 {
			const size = 50_000
			consumeRate(t, s, size)
			return float64(t.number("SELECT pg_total_relation_size('millbus_inbox')")) / size
		}))
	}
}

// consumeLargeBacklog times the first 18,000 messages of a million, which SQL makes from one real row.
func consumeLargeBacklog(t *benchmarkRun, s stack) float64 {
	const timedCount = 18_000
	writeAll(t, s, 1, 1)
	t.db.MustExec("INSERT INTO millbus_messages (queue, size, message_id, headers, body) SELECT queue, size, gen_random_uuid()::text::bytea, headers, " +
		"replace(convert_from(body, 'UTF8'), '\"account\":0', '\"account\":' || n * 7919::bigint % 10000)::bytea FROM millbus_messages, generate_series(2, 1000000) AS n")
	var seenCount atomic.Int64
	startTime := t.settle()
	s.start(true, oneTransactionEach, func(event) { seenCount.Add(1) })
	waitUntil(func() bool { return seenCount.Load() >= timedCount })
	return rate(int(seenCount.Load()), startTime)
}

const consumerDatabaseVariable, consumerQueueVariable = "MILLBUS_BENCH_CONSUMER_DB", "MILLBUS_BENCH_CONSUMER_QUEUE"

func measureLatencyToAnotherProcess(t *benchmarkRun, s stack) float64 {
	cmd := exec.Command(must(os.Executable()))
	cmd.Env, cmd.Stderr = append(os.Environ(), consumerDatabaseVariable+"="+t.databaseURL, consumerQueueVariable+"="+t.name), os.Stderr
	input, output := must(cmd.StdinPipe()), bufio.NewScanner(must(cmd.StdoutPipe()))
	check(cmd.Start())
	output.Scan() // it has started
	timer := newCommitTimer(t)
	go func() {
		for output.Scan() {
			var number, nanoseconds int
			must(fmt.Sscan(output.Text(), &number, &nanoseconds))
			timer.recordCommit(number, time.Unix(0, int64(nanoseconds)))
		}
	}()
	median := timer.measureMedian(t, s, 0)
	check(input.Close())
	check(cmd.Wait())
	t.verify(timedMessageCount)
	return median
}

// runConsumerProcess reports whether this is the process that measureLatencyToAnotherProcess starts, and if so runs it.
func runConsumerProcess() bool {
	t := &benchmarkRun{setting: onDatabase, name: os.Getenv(consumerQueueVariable), databaseURL: os.Getenv(consumerDatabaseVariable)}
	if t.name == "" {
		return false
	}
	t.onCommit = func(number int) { fmt.Println(number, time.Now().UnixNano()) }
	s := openMillbusOn(t, t.warmed(must(dburl.Open(t.databaseURL))))
	s.start(true, oneTransactionEach, func(event) {})
	fmt.Println("started")
	must(io.Copy(io.Discard, os.Stdin))
	s.stop()
	return true
}

// checkOpenSnapshot passes 300,000 messages under one snapshot, and compares the rate and the latency with those after
// it has ended and the tables have been vacuumed.
func checkOpenSnapshot(table pairs, path string, s setting) {
	name := path + " under an open snapshot"
	if !selected(*only, name) {
		return
	}
	log.Print(name)
	measureRun(s, openMillbus, func(t *benchmarkRun, s stack) bool {
		m := &snapshotRun{benchmarkRun: t, stack: s, timer: newCommitTimer(t)}
		s.start(true, oneTransactionEach, func(event) { m.handledCount.Add(1) })
		before := m.measure()
		snapshot := openSnapshot(t.db)
		m.pass(300_000, 100)
		during := m.measure()
		check(snapshot.Rollback())
		t.db.MustExec("VACUUM")
		after := m.measure()
		s.stop()
		t.verify(m.writtenCount)
		for i, row := range [][2]string{{"end to end", "%.0f/s"}, {"p50", "%.2f ms"}} {
			baseline := series{(before[i].quantile(0.5) + after[i].quantile(0.5)) / 2}
			fmt.Fprintf(table, "%s: %s\t%s\t%s\t%.2fx\t%s before it, %s after\n", name, row[0], during[i].median(row[1]), baseline.median(row[1]),
				during[i].quantile(0.5)/baseline[0], before[i].median(row[1]), after[i].median(row[1]))
		}
		return true
	})
}

func openSnapshot(db *sqlx.DB) *sqlx.Tx {
	snapshot := db.MustBegin()
	snapshot.MustExec("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
	snapshot.MustExec("SELECT 1 FROM accounts LIMIT 1")
	return snapshot
}

type snapshotRun struct {
	*benchmarkRun
	stack        stack
	timer        *commitTimer
	writtenCount int
	handledCount atomic.Int64
}

// pass writes further events, and returns their rate once all have been handled.
func (m *snapshotRun) pass(count, perWrite int) float64 {
	startTime := m.settle()
	writeRange(m.benchmarkRun, m.stack, m.writtenCount, m.writtenCount+count, perWrite)
	m.writtenCount += count
	waitUntil(func() bool { return int(m.handledCount.Load()) >= m.writtenCount })
	return rate(count, startTime)
}

// measure returns rates and latencies.
func (m *snapshotRun) measure() (results [2]series) {
	for range min(*rounds, 3) {
		results[0] = append(results[0], m.pass(5000, 1))
	}
	results[1] = series{m.timer.measureMedian(m.benchmarkRun, m.stack, m.writtenCount)}
	m.writtenCount += timedMessageCount
	return results
}
