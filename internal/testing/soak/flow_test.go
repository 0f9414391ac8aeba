package soak

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

// TestSoakFlowControl runs those of the scenarios that the flags select, on three replicas. Without -soak, each is short.
func TestSoakFlowControl(t *testing.T) {
	for name, scenario := range map[string]func(*testing.T, *testharness.Fixture, testharness.ProcessConfig){
		"outage": runOutage, "breaker": runOutageWithBreaker, "rate": runRateLimit,
	} {
		if *planFlag != "" && *planFlag != name {
			continue
		}
		t.Run(name, func(t *testing.T) {
			w := newFlowFixture(t)
			w.Declare()
			config := w.NewProcessConfig()
			config.Mode = testharness.InTx
			scenario(t, w, config)
		})
	}
}

func newFlowFixture(t *testing.T) *testharness.Fixture {
	if !*long {
		t.Parallel()
		return testharness.OnStore(t, testenv.Postgres)
	}
	// scripts/test --soak starts no shared servers.
	db := testenv.DatabaseOn(t, testenv.Postgres, testenv.StartDedicatedServer(t, servers.Postgres).URL)
	return testharness.NewFixture(t, db, testenv.BrokerAt(t, testenv.Classic, testenv.StartDedicatedServer(t, servers.RabbitMQ).URL))
}

func ifLong[T any](longValue, shortValue T) T {
	if *long {
		return longValue
	}
	return shortValue
}

func startReplicas(w *testharness.Fixture, config testharness.ProcessConfig) []*testharness.Process {
	return []*testharness.Process{w.Run(config), w.Run(config), w.Run(config)}
}

// surviveOutage returns the number of calls that failed.
func surviveOutage(t *testing.T, w *testharness.Fixture, config testharness.ProcessConfig, messageCount int, duration time.Duration) int {
	startReplicas(w, config)
	endOutage := w.StartOutage(config)
	w.Send(testharness.Keys(messageCount)...)
	time.Sleep(duration) // the outage itself
	endOutage()
	// The default schedule may have begun a cooldown of a minute.
	testenv.WaitUntilEqualWithin(t, 5*time.Minute, messageCount, w.DB.Rows("effects"))
	assert.Equal(t, messageCount, w.DB.Number("SELECT COUNT(DISTINCT k) FROM effects"))
	assert.Zero(t, w.Logs.Count("message dead-lettered"))
	failingCallCount := w.Logs.Count(testharness.OutageCallText)
	t.Logf("%d messages, an outage of %v: %d failing calls", messageCount, duration, failingCallCount)
	return failingCallCount
}

func runOutage(t *testing.T, w *testharness.Fixture, config testharness.ProcessConfig) {
	surviveOutage(t, w, config, ifLong(2000, 20), ifLong(time.Minute, 8*time.Second))
}

func runOutageWithBreaker(t *testing.T, w *testharness.Fixture, config testharness.ProcessConfig) {
	config.CircuitBreaker = retry.CircuitBreaker{ConsecutiveFailures: 10, OpenFor: ifLong(30*time.Second, time.Second)}
	assert.Less(t, surviveOutage(t, w, config, ifLong(20_000, 1000), ifLong(2*time.Minute, 4*time.Second)), 200)
}

// runRateLimit checks the lower bound only in the long run, which has the machine to itself.
func runRateLimit(t *testing.T, w *testharness.Fixture, config testharness.ProcessConfig) {
	const window = 5 * time.Second
	config.RateLimit = bus.RateLimit{Count: 100, Per: time.Second}
	w.DB.MustExec("ALTER TABLE effects ADD handled_at timestamptz DEFAULT clock_timestamp()")
	replicas, messageCount := startReplicas(w, config), ifLong(4000, 700)
	w.Send(testharness.Keys(messageCount)...)
	testenv.WaitUntilEqual(t, true, func() bool { return w.DB.Rows("effects")() > messageCount/3 })
	replicas[0].Kill()
	testenv.WaitUntilEqual(t, messageCount, w.DB.Rows("effects"))

	var times []time.Time
	require.NoError(t, w.DB.Select(&times, "SELECT handled_at FROM effects ORDER BY handled_at"))
	var counts []int
	for i, start := range times {
		end, _ := slices.BinarySearchFunc(times, start.Add(window), time.Time.Compare)
		if end < len(times) {
			counts = append(counts, end-i)
		}
	}
	t.Logf("calls in any %v: from %d to %d", window, slices.Min(counts), slices.Max(counts))
	assert.LessOrEqual(t, slices.Max(counts), 550)
	assert.GreaterOrEqual(t, slices.Min(counts), ifLong(450, 1))
}
