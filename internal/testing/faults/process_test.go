package faults

import (
	"bytes"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestMain(m *testing.M) { testharness.Main(m) }

func prefixed(prefix string, n int) []string {
	keys := testharness.Keys(n)
	for i := range keys {
		keys[i] = prefix + "-" + keys[i]
	}
	return keys
}

// awaitEffects waits until nodes have handled n events, each once and on its first attempt.
func awaitEffects(t *testing.T, w *testharness.Fixture, n int) {
	t.Helper()
	testenv.WaitUntilEqual(t, n, func() int { return w.DB.Number("SELECT COUNT(DISTINCT k) FROM effects") })
	assert.Equal(t, n, w.DB.Rows("effects")())
	assert.Zero(t, w.DB.Rows("effects WHERE attempt > 1")())
}

func noRelay(s *testharness.Settings) { s.Relay.Disabled = true }

// eachProxiedRelay runs test with a relay process that reaches the broker through a proxy, and a service that only writes.
func eachProxiedRelay(t *testing.T, test func(t *testing.T, w *testharness.Fixture, proxy *testenv.Proxy, relay *testharness.Process, writer *testharness.Service)) {
	testenv.Each(t, testenv.Engines, func(t *testing.T, store testenv.Store) {
		w := testharness.NewFixture(t, testenv.NewDatabase(t, store), testenv.NewBroker(t, testenv.Classic))
		w.Declare()
		proxy := testenv.NewProxy(t, w.Broker.URL)
		config := w.NewProcessConfig()
		config.BrokerURL = proxy.URL
		relay := w.Run(config)
		writer := w.Service(noRelay)
		w.Start(writer)
		test(t, w, proxy, relay, writer)
	})
}

func TestKilledRelaysRowsAreSentByAnother(t *testing.T) {
	eachProxiedRelay(t, func(t *testing.T, w *testharness.Fixture, proxy *testenv.Proxy, relay *testharness.Process, writer *testharness.Service) {
		w.Publish(writer, "connects")
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))

		proxy.BlackHole()
		w.Publish(writer, testharness.Keys(500)...)
		testenv.WaitUntilEqual(t, 500, w.DB.Rows("millbus_outbox WHERE claim <> 0"))
		relay.Kill()
		assert.Zero(t, w.DB.Number("SELECT COUNT(*) FROM millbus_outbox WHERE lease_end > ?", time.Now().Add(10*time.Second).UnixMicro()))
		w.Start(w.Service())
		testenv.WaitUntilEqual(t, 501, testharness.Depth(w.InQueue(w.Queue)))
	})
}

func TestFrozenInstanceOverwritesNothing(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		node := w.NewProcessConfig()
		node.Mode, node.Lease = testharness.NoTx, 30*time.Second // no renewal is under way, with its locks, at the freeze
		frozen := w.Run(node)
		w.Send("slow")
		frozen.Output.WaitForText(t, "node waits")
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_inbox"))
		freeze(t, w, frozen)
		w.DB.MustExec("UPDATE millbus_inbox SET due_at = 0") // its lease runs out

		w.OpenBarrier(node)
		other := w.Run(node)
		awaitEffects(t, w, 1)
		other.Signal(syscall.SIGTERM)
		frozen.Signal(syscall.SIGCONT)
		frozen.Signal(syscall.SIGTERM)
		testenv.Receive(t, frozen.Exited)
		assert.Zero(t, frozen.Code)
		awaitEffects(t, w, 1)
		assert.Zero(t, w.DB.Rows("millbus_inbox WHERE due_at IS NOT NULL")())
	}, testenv.Engines...)
}

// freeze stops a process at a moment when it does not hold SQLite's write lock.
func freeze(t *testing.T, w *testharness.Fixture, p *testharness.Process) {
	testenv.WaitUntilEqual(t, nil, func() error {
		p.Signal(syscall.SIGSTOP)
		_, err := w.DB.Exec("DELETE FROM ledger")
		if err != nil {
			p.Signal(syscall.SIGCONT) // it runs until the next try
		}
		return err
	})
}

func TestFrozenRelayOverwritesNothing(t *testing.T) {
	eachProxiedRelay(t, func(t *testing.T, w *testharness.Fixture, proxy *testenv.Proxy, frozen *testharness.Process, writer *testharness.Service) {
		proxy.BlackHole()
		w.Publish(writer, "a")
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_outbox WHERE claim <> 0"))
		freeze(t, w, frozen)

		w.DB.MustExec("UPDATE millbus_outbox SET claim = 7, lease_end = lease_end + 3600000000") // another relay has taken over
		proxy.Down()
		frozen.Signal(syscall.SIGCONT)
		frozen.Output.WaitForText(t, "outage started")
		frozen.Signal(syscall.SIGTERM)
		testenv.Receive(t, frozen.Exited)
		assert.Equal(t, 1, w.DB.Rows("millbus_outbox WHERE claim = 7")())
	})
}

func TestSIGTERMWithSlowHandlers(t *testing.T) {
	for _, deadline := range []time.Duration{time.Minute, 50 * time.Millisecond} {
		t.Run(deadline.String(), func(t *testing.T) {
			testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
				node := w.NewProcessConfig()
				node.Mode, node.Drain = testharness.InTx, deadline
				first := w.Run(node)
				w.Send(prefixed("slow", 5)...)
				first.Output.WaitForText(t, "node waits")
				first.Signal(syscall.SIGTERM)
				if deadline == time.Minute {
					w.OpenBarrier(node)
				}
				testenv.Receive(t, first.Exited)
				if deadline == time.Minute {
					assert.Zero(t, first.Code)
					assert.Equal(t, first.Output.Count("node waits"), w.DB.Rows("effects")(), "each that began has finished")
				} else {
					assert.Contains(t, first.Output.String(), bus.ErrDrainTimeout.Error())
					assert.Zero(t, w.DB.Rows("effects")())
				}
				w.OpenBarrier(node)
				w.Run(node)
				awaitEffects(t, w, 5)
			}, testenv.Engines...)
		})
	}
}

func TestMessageThatEndsTheProcessIsDeadLettered(t *testing.T) {
	for _, mode := range []testharness.Mode{testharness.InTx, testharness.Groups, testharness.Batches, testharness.NoTx} {
		t.Run(string(mode), func(t *testing.T) {
			testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
				node := w.NewProcessConfig()
				node.Mode, node.Lease = mode, time.Second
				w.Declare()
				w.Send(slices.Insert(testharness.Keys(99), 50, "exit")...)
				w.Supervise(node)
				testenv.WaitUntilEqualWithin(t, 2*testenv.DefaultTimeout, 1, testharness.Depth(w.InQueue(w.Queue+".dead-letter")))
				letter := w.WaitForDeadLetters(w.InQueue(w.Queue+".dead-letter"), 1)[0]
				assert.Equal(t, "exit", letter.ID)
				assert.Equal(t, "millbus.Unfinished", letter.ErrorType)
				awaitEffects(t, w, 99)
				assert.LessOrEqual(t, w.Logs.Count("node exits"), 6)
			}, testenv.Engines...)
		})
	}
}

func TestSlowCallsOnASmallPoolSurviveAKilledReplica(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		node := w.NewProcessConfig()
		node.Mode, node.Concurrency, node.PoolSize, node.Lease = testharness.NoTx, 250, 4, 15*time.Second
		doomed := w.Run(node)
		w.Run(node)
		w.Send(prefixed("slow", 200)...)
		testenv.WaitUntilEqual(t, true, func() bool { return w.Logs.Count("node waits") >= 200 })
		w.Send(prefixed("quick", 20)...)
		awaitEffects(t, w, 20)

		doomed.Kill()
		w.OpenBarrier(node)
		awaitEffects(t, w, 220)
	}, testenv.Engines...)
}

func TestManyProcessesMigrateAtOnce(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		node := w.NewProcessConfig()
		node.Mode = testharness.InTx
		var processes []*testharness.Process
		for range 8 {
			processes = append(processes, w.Spawn(node))
		}
		// On MySQL the first table shows while the others are still being made.
		testenv.WaitUntilEqual(t, true, func() bool { return w.DB.Rows("millbus_schema")() >= 0 })
		processes[0].Kill()
		for _, p := range processes[1:] {
			p.Output.WaitForText(t, "node is ready")
		}
		assert.Equal(t, 1, w.DB.Rows("millbus_schema WHERE version = 1")())
		assert.Zero(t, w.DB.Rows("millbus_dead_letters")())
		w.Send("a")
		awaitEffects(t, w, 1)
	}, testenv.Postgres, testenv.PgBouncer, testenv.MySQL, testenv.SQLite)
}

func TestLargeMessagesCannotExhaustMemory(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		testenv.RequireEnv(t, servers.BinVariable) // and Linux, as the servers do
		const count, size = 200, 1 << 20
		node := w.NewProcessConfig()
		node.Mode, node.Concurrency = testharness.InTx, 16
		if w.Broker.Kind == testenv.Local {
			node.Concurrency = 64 // a table's consumer takes two messages for each handler at first
		}
		w.Declare()
		padding := bytes.Repeat([]byte(" "), size)
		for i := range count {
			e := testharness.Envelope(fmt.Sprint("slow-", i))
			e.Body = append(e.Body, padding...)
			w.SendRaw(e)
		}
		p := w.Run(node)
		p.Output.WaitForText(t, "node waits")
		// All of them fit the prefetch count, so only their size holds them back.
		// The AMQP library reads on until the listener has counted 64 MiB, so a starved listener lets more in.
		limit, taken := 160, func() int { return p.BytesRead() / size }
		if w.Broker.Kind == testenv.Local {
			limit, taken = 80, func() int { return count - testharness.Depth(w.InQueue(w.Queue))() }
		}
		testenv.WaitUntilEqual(t, true, func() bool {
			before := taken()
			time.Sleep(2 * time.Second) // the condition is that time passes with nothing taken
			return taken() == before && before > 60
		})
		require.Less(t, taken(), limit, "messages of 1 MiB taken while no handler finished")
	}, testenv.Classic, testenv.Local)
}
