package bustest

import (
	"context"
	"slices"
	"sync"
	"time"
)

// clock stands still until the test advances it.
type clock struct {
	start time.Time

	mu      sync.Mutex
	advance time.Duration
	timers  []*timer
}

type timer struct {
	dueAt time.Duration // as an advance
	fire  func()
	// queue is set if the timer holds one of its unacked messages, and isCooldown if a test can skip it too.
	queue      string
	isCooldown bool
}

func newClock() *clock { return &clock{start: time.Now().Truncate(time.Microsecond)} }

func (c *clock) Now() time.Time { return c.start.Add(c.GetAdvance()) }

func (c *clock) GetAdvance() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.advance
}

func (c *clock) CallAt(at time.Time, f func()) (stop func() bool) {
	added := c.addTimer(&timer{dueAt: at.Sub(c.start), fire: f})
	return func() bool { return len(c.takeTimers(func(t *timer) bool { return t == added })) > 0 }
}

func (c *clock) Hold(queue string, delay time.Duration, isCooldown bool, resume func()) {
	c.addTimer(&timer{dueAt: c.GetAdvance() + delay, fire: resume, queue: queue, isCooldown: isCooldown})
}

func (c *clock) addTimer(t *timer) *timer {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.timers = append(c.timers, t)
	return t
}

func (c *clock) takeTimers(matches func(*timer) bool) (taken []*timer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.timers = slices.DeleteFunc(c.timers, func(t *timer) bool {
		isMatch := matches(t)
		if isMatch {
			taken = append(taken, t)
		}
		return isMatch
	})
	return taken
}

func (c *clock) fireDueTimers() {
	for _, t := range c.takeTimers(func(t *timer) bool { return t.dueAt <= c.advance }) {
		t.fire()
	}
}

func (c *clock) step(duration time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.advance += duration
}

// countHolds returns the number of held messages by queue.
func (c *clock) countHolds() map[string]int {
	holdCounts := map[string]int{}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range c.timers {
		holdCounts[t.queue]++
	}
	return holdCounts
}

// listDelays returns the time until each timer.
func (c *clock) listDelays() (delays []time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range c.timers {
		delays = append(delays, t.dueAt-c.advance)
	}
	return delays
}

// Now returns the system's time plus all that [Kit.Advance] has added, as for bus.WithDueTime and bus.WithDeliverBy.
func (k *Kit) Now() time.Time { return time.Now().Add(k.clock.GetAdvance()) }

// Advance lets a duration pass for cooldowns, snoozes, scheduled messages, schedules, sagas, deadlines, pauses, rate limits and
// circuit breakers. It settles at each moment at which one of them ends, so what a handler starts meanwhile can end too.
func (k *Kit) Advance(duration time.Duration) {
	k.t.Helper()
	k.Settle()
	for duration > 0 {
		step := duration
		for _, delay := range k.listDelays() {
			if delay > 0 {
				step = min(step, delay)
			}
		}
		k.clock.step(step)
		duration -= step
		for _, b := range k.attached() {
			k.check(b.RenewHeartbeat(context.Background()))
		}
		k.Settle()
	}
}

// listDelays returns the time until each event of a settled kit.
func (k *Kit) listDelays() []time.Duration {
	delays := k.clock.listDelays()
	for _, m := range k.listParked() {
		delays = append(delays, m.DueIn)
	}
	for _, m := range k.schedule() {
		delays = append(delays, m.DueIn)
	}
	for _, b := range k.attached() {
		if b.Outbox != nil {
			schedules, err := b.ListSchedules(context.Background())
			k.check(err)
			for _, schedule := range schedules {
				delays = append(delays, schedule.NextAt.Sub(k.clock.Now()))
			}
		}
		for _, activity := range b.ListActivities() {
			delays = append(delays, activity.BlockedUntil.Sub(k.clock.Now()))
		}
	}
	return delays
}
