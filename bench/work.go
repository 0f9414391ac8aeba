package main

import (
	"context"
	"log"
	"sync"
	"sync/atomic"
	"time"
)

// stack is one way to build the same system. What its methods start runs until stop.
type stack interface {
	// write commits one business update together with its events.
	write(ctx context.Context, events []event) error
	// start begins relaying, handling, or both.
	start(relay bool, mode handling, observe func(event))
	stop()
}

// handling is how events are applied to their accounts.
type handling int

const (
	notHandled handling = iota
	oneTransactionEach
	batchOfStatements
	batchAsOneStatement
)

// lightLoadInterval is in step with no poll.
const lightLoadInterval = 3700 * time.Microsecond

type work struct {
	name                string
	size, watermillSize int // so that each runs for a few seconds
	measure             func(t *benchmarkRun, s stack, size int) float64
}

var works = []work{
	{"business write with one publish", 15_000, 15_000, writeRate},
	{"draining a backlog", 100_000, 6_000, drainRate},
	{"inbox, one transaction a message", 20_000, 15_000, inboxRate(oneTransactionEach)},
	{"inbox, batch, one statement a message", 40_000, 15_000, inboxRate(batchOfStatements)},
	{"inbox, batch, one statement a batch", 60_000, 15_000, inboxRate(batchAsOneStatement)},
	{"end to end", 12_000, 5_000, endToEndRate},
}

func rate(size int, since time.Time) float64 {
	result := float64(size) / time.Since(since).Seconds()
	if *showCPU {
		log.Printf("  %6.0f/s%s", result, cpuPerMessage(size))
	}
	return result
}

// writeAll commits events 0 to size from several goroutines.
func writeAll(t *benchmarkRun, s stack, size, perWrite int) { writeRange(t, s, 0, size, perWrite) }

func writeRange(t *benchmarkRun, s stack, start, end, perWrite int) {
	var next atomic.Int64
	next.Store(int64(start))
	var group sync.WaitGroup
	for range t.writerCount {
		group.Go(func() {
			for {
				first := int(next.Add(int64(perWrite))) - perWrite
				if first >= end {
					return
				}
				check(s.write(context.Background(), t.events(first, min(first+perWrite, end))))
			}
		})
	}
	group.Wait()
}

func writeRate(t *benchmarkRun, s stack, size int) float64 {
	startTime := t.settle()
	writeAll(t, s, size, t.perPublish)
	result := rate(size, startTime)
	if written := t.number("SELECT SUM(writes) FROM sources"); written != (size+t.perPublish-1)/t.perPublish {
		log.Panicf("%d writes took effect for %d events", written, size)
	}
	return result
}

func drainRate(t *benchmarkRun, s stack, size int) float64 {
	writeAll(t, s, size, max(min(500, 1<<20/t.bodyBytes), 1))
	return drain(t, s, size)
}

func drain(t *benchmarkRun, s stack, size int) float64 {
	startTime := t.settle()
	s.start(true, notHandled, nil)
	waitUntil(func() bool { return t.depth() >= size })
	result := rate(size, startTime)
	if s.stop(); t.depth() != size {
		log.Panicf("the queue has %d messages, not %d", t.depth(), size)
	}
	return result
}

func inboxRate(mode handling) func(*benchmarkRun, stack, int) float64 {
	return func(t *benchmarkRun, s stack, size int) float64 {
		t.fillQueue(size)
		return handleAll(t, s, size, false, mode, func() {})
	}
}

func endToEndRate(t *benchmarkRun, s stack, size int) float64 {
	return handleAll(t, s, size, true, oneTransactionEach, func() { writeAll(t, s, size, t.perPublish) })
}

// handleAll times a stack from its start until every event has committed, and checks that each did once.
func handleAll(t *benchmarkRun, s stack, size int, relay bool, mode handling, feed func()) float64 {
	copyCount := 1 + t.extraQueueCount
	var seen atomic.Int64
	allSeen := make(chan struct{})
	startTime := t.settle()
	s.start(relay, mode, func(event) {
		if seen.Add(1) == int64(copyCount*size) {
			close(allSeen)
		}
	})
	feed()
	<-allSeen
	waitUntil(func() bool { return t.number("SELECT SUM(events) FROM accounts") >= copyCount*size })
	result := rate(size, startTime)
	s.stop()
	t.verify(size)
	return result
}

// latencies sends a light, steady load, and returns the milliseconds from each write's commit to its handler.
func latencies(t *benchmarkRun, s stack) series {
	const size, warmUp, interval = 1100, 100, lightLoadInterval
	committed, handled := make([]time.Time, size), make([]time.Time, size)
	var all sync.WaitGroup
	all.Add(size)
	s.start(true, oneTransactionEach, func(e event) {
		handled[e.Number] = time.Now()
		all.Done()
	})
	t.settle()
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for i := range size {
		<-ticker.C
		check(s.write(context.Background(), t.events(i, i+1)))
		committed[i] = time.Now()
	}
	all.Wait()
	waitUntil(func() bool { return t.number("SELECT SUM(events) FROM accounts") >= size })
	s.stop()
	t.verify(size)
	var delays series
	for i := warmUp; i < size; i++ {
		delays = append(delays, handled[i].Sub(committed[i]).Seconds()*1000)
	}
	return delays
}

func waitUntil(done func() bool) {
	for deadline := time.Now().Add(10 * time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			log.Panic("the work did not finish")
		}
	}
}
