package main

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
)

// checkOrder shows what keys and scheduled messages cost.
func checkOrder() {
	table := newPairs()
	defer table.Flush()
	keyed := standard
	keyed.keyOf = func(e event) string { return strconv.Itoa(e.Account) }
	for _, w := range []work{works[0], works[1], works[2], works[3], works[5]} {
		measure := func(t *benchmarkRun, s stack) float64 { return w.measure(t, s, w.size) }
		table.add("10,000 keys against none: "+w.name, "%.0f/s", on(keyed, measure), on(standard, measure))
	}

	drainByTwo := func(t *benchmarkRun, s stack) float64 {
		return drainRate(t, replicas{s, openMillbus(t)}, works[1].size)
	}
	table.add("10,000 keys against none: two relays on a backlog", "%.0f/s", on(keyed, drainByTwo), on(standard, drainByTwo))

	hot := standard
	hot.keyOf = func(e event) string {
		if isHot(e) {
			return "hot"
		}
		return keyed.keyOf(e)
	}
	table.add("other keys beside a hot one", "%.0f/s", on(hot, othersRate), on(keyed, othersRate))

	endToEnd := func(t *benchmarkRun, s stack) float64 { return endToEndRate(t, s, works[5].size) }
	table.add("end to end with 1,000,000 scheduled", "%.0f/s", on(standard, func(t *benchmarkRun, s stack) float64 {
		scheduleMany(t, s)
		return endToEnd(t, s)
	}), on(standard, endToEnd))

	if name := "due time to handler, with 1,000,000 scheduled"; selected(*only, name) {
		late := measureRun(standard, openMillbus, lateness)
		fmt.Fprintf(table, "%s\t%.1f ms\t\t\t%.1f ms at p99, %.1f ms at worst; one run\n", name, late.quantile(0.5), late.quantile(0.99), late.quantile(1))
	}
}

// replicas starts and stops two stacks together, and writes through the first.
type replicas struct {
	stack
	second stack
}

func (r replicas) start(relay bool, mode handling, observe func(event)) {
	r.stack.start(relay, mode, observe)
	r.second.start(relay, mode, observe)
}

func (r replicas) stop() {
	r.stack.stop()
	r.second.stop()
}

// isHot picks half of the events.
func isHot(e event) bool { return e.Number%2 == 0 }

// othersRate drains a backlog into handlers, and times the events that are not hot.
func othersRate(t *benchmarkRun, s stack) float64 {
	const size = 30_000
	writeAll(t, s, size, 500)
	var others atomic.Int64
	var result float64
	startTime := t.settle()
	s.start(true, oneTransactionEach, func(e event) {
		if !isHot(e) && others.Add(1) == size/2 {
			result = rate(size/2, startTime)
		}
	})
	waitUntil(func() bool { return t.number("SELECT SUM(events) FROM accounts") >= size })
	if t.keyOf(event{}) == "hot" {
		note = fmt.Sprintf("the hot key's own: %.0f/s", rate(size/2, startTime))
	}
	s.stop()
	t.verify(size)
	return result
}

func scheduleMany(t *benchmarkRun, s stack) {
	t.makeModel(s)
	t.db.MustExec("INSERT INTO millbus_scheduled (" + outboxColumns + ", destination, due_at) SELECT created_at, size, service, headers, body, " +
		"gen_random_uuid()::text::bytea, destination, due_at + 86400e6 + n FROM model, generate_series(1, 1000000) AS n")
	t.db.MustExec("VACUUM ANALYZE millbus_scheduled")
}

// lateness returns the milliseconds from each message's due time to its handler.
func lateness(t *benchmarkRun, s stack) series {
	const size, interval = 300, 31 * time.Millisecond
	scheduleMany(t, s)
	first, late := t.settle().Add(2*time.Second), make(series, size)
	due := func(number int) time.Time { return first.Add(time.Duration(number) * interval) }
	var all sync.WaitGroup
	all.Add(size)
	s.start(true, oneTransactionEach, func(e event) {
		late[e.Number] = time.Since(due(e.Number)).Seconds() * 1000
		all.Done()
	})
	for i := range size {
		check(s.(*millbus[*sqlx.Tx]).writeWith(context.Background(), t.events(i, i+1), bus.WithDueTime(due(i))))
	}
	all.Wait()
	return late
}
