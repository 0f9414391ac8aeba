package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"sync"
	"time"
)

var (
	riverCooldown     = flag.Duration("river-cooldown", 2*time.Millisecond, "River's fetch cooldown")
	riverPollInterval = flag.Duration("river-poll", 10*time.Millisecond, "River's fetch poll interval")
	riverWorkers      = flag.Int("river-workers", 256, "River's number of workers")
)

var onDatabase = setting{database: "postgres", queues: "database", bodyBytes: 250, perPublish: 1, writerCount: 8}

// compareDatabaseQueues runs each work on every implementation in turn, and changes who goes first in each round.
func compareDatabaseQueues() {
	onRabbitMQ := onDatabase
	onRabbitMQ.queues = "classic"
	implementations := []struct {
		name    string
		setting setting
		open    func(*benchmarkRun) stack
	}{
		{"millbus", onDatabase, openMillbusPgx}, {"sqlx", onDatabase, openMillbus}, {"river", onDatabase, openRiver},
		{"bare", onDatabase, openRawQueue}, {"rabbitmq", onRabbitMQ, openMillbusPgx},
	}
	table := newTable("work\tMillbus\ton sqlx\tRiver\tbare\tMillbus/River\ton sqlx/River\tMillbus/bare\tMillbus/RabbitMQ path\tbare/River")
	defer table.Flush()
	for _, w := range []struct {
		name, format string
		size         int
		measure      func(*benchmarkRun, stack, int) float64
	}{
		{"consuming a backlog", "%.0f/s", works[2].size, consumeRate},
		{"end to end", "%.0f/s", works[5].size, endToEndRate},
		{"BEGIN to COMMIT, p50", "%.2f ms", 0, func(t *benchmarkRun, s stack, _ int) float64 { return measureCommitLatency(t, s) }},
	} {
		if !selected(*only, w.name) {
			continue
		}
		results := map[string]series{}
		for round := range *rounds {
			for i := range implementations {
				c := implementations[(i+round)%len(implementations)]
				if !selected(*who, c.name) || c.name == "rabbitmq" && w.name != "end to end" {
					continue
				}
				log.Print(w.name, ": ", c.name)
				results[c.name] = append(results[c.name], measureRun(c.setting, c.open, func(t *benchmarkRun, s stack) float64 { return w.measure(t, s, w.size) }))
			}
		}
		millbus, onSQLX, river, bare := results["millbus"], results["sqlx"], results["river"], results["bare"]
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", w.name, millbus.median(w.format), onSQLX.median(w.format), river.median(w.format), bare.median(w.format),
			millbus.over(river), onSQLX.over(river), millbus.over(bare), millbus.over(results["rabbitmq"]), bare.over(river))
	}
}

func consumeRate(t *benchmarkRun, s stack, size int) float64 {
	writeAll(t, s, size, 500)
	return handleAll(t, s, size, true, oneTransactionEach, func() {})
}

// commitTimer measures the time from each writer's BEGIN to its handler's COMMIT, under a light, steady load.
type commitTimer struct {
	mu        sync.Mutex
	beginAt   map[int]time.Time
	latencies series
}

func newCommitTimer(t *benchmarkRun) *commitTimer {
	c := &commitTimer{beginAt: map[int]time.Time{}}
	t.onCommit = func(number int) { c.recordCommit(number, time.Now()) }
	return c
}

func (c *commitTimer) recordCommit(number int, commitAt time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if beginAt, isTimed := c.beginAt[number]; isTimed {
		c.latencies = append(c.latencies, commitAt.Sub(beginAt).Seconds()*1000)
		delete(c.beginAt, number)
	}
}

const timedMessageCount, warmUpCount = 800, 100

// measureMedian writes timedMessageCount events from number first on, and returns milliseconds.
func (c *commitTimer) measureMedian(t *benchmarkRun, s stack, first int) float64 {
	ticker := time.NewTicker(2 * lightLoadInterval)
	defer ticker.Stop()
	for number := first; number < first+timedMessageCount; number++ {
		<-ticker.C
		events := t.events(number, number+1)
		c.mu.Lock()
		c.beginAt[number] = time.Now()
		c.mu.Unlock()
		check(s.write(context.Background(), events))
	}
	waitUntil(func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return len(c.beginAt) == 0
	})
	defer func() { c.latencies = nil }()
	return c.latencies[warmUpCount:].quantile(0.5)
}

func measureCommitLatency(t *benchmarkRun, s stack) float64 {
	timer := newCommitTimer(t)
	s.start(true, oneTransactionEach, func(event) {})
	t.settle()
	median := timer.measureMedian(t, s, 0)
	s.stop()
	t.verify(timedMessageCount)
	return median
}
