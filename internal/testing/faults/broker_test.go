package faults

import (
	"context"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport/rabbitmq"
)

func worldOn(t *testing.T, store testenv.Store, kind testenv.Transport, broker *servers.Server) *testharness.Fixture {
	return testharness.NewFixture(t, testenv.NewDatabase(t, store), testenv.BrokerAt(t, kind, broker.URL))
}

func eval(t *testing.T, broker *servers.Server, erlang string) {
	t.Helper()
	_, err := broker.Run("rabbitmqctl", "eval", erlang+".")
	require.NoError(t, err)
}

func TestBrokerRestartsAndReplacement(t *testing.T) {
	t.Parallel()
	broker := testenv.StartDedicatedServer(t, servers.RabbitMQ)
	worlds := []*testharness.Fixture{
		worldOn(t, testenv.Postgres, testenv.Classic, broker),
		worldOn(t, testenv.MySQL, testenv.Quorum, broker),
		worldOn(t, testenv.SQLite, testenv.Classic, broker),
	}
	keys := testharness.Keys(10_000)
	services := make([]*testharness.Service, len(worlds))
	for i, w := range worlds {
		w.Declare()
		services[i] = w.Service(noRelay)
		w.Start(services[i])
		w.Publish(services[i], keys...)
	}
	// Small batches stretch the drain over all of the faults.
	for _, w := range worlds {
		s := w.Service(func(s *testharness.Settings) { s.Relay.BatchSize = 5 })
		w.Listen(s, bus.Listener{}).HandleBatch(testharness.RecordAll)
		w.Start(s)
	}
	for _, end := range []func(){broker.Kill, broker.Stop, broker.Kill} {
		waiting := worlds[0].DB.Rows("millbus_outbox")
		before := waiting()
		require.Positive(t, before, "the drain is still going on")
		testenv.WaitUntilEqual(t, true, func() bool { return waiting() < before-200 })
		end()
		require.NoError(t, broker.Start())
	}
	for _, w := range worlds {
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
		w.WaitForProcessedKeys(keys...)
	}

	broker.Kill()
	require.NoError(t, broker.Wipe())
	for i, w := range worlds {
		w.Publish(services[i], "to an empty broker")
	}
	require.NoError(t, broker.Start())
	for _, w := range worlds {
		w.WaitForProcessedKeys(append(keys, "to an empty broker")...)
	}
}

func TestDeletedTopologyComesBack(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		s, l := w.Consumer(bus.Listener{Retry: noRetries}, testharness.Record)
		w.Publish(s, "before")
		w.WaitForProcessedKeys("before")
		ch := w.Broker.Channel(t)
		require.NoError(t, ch.ExchangeDelete(w.Exchange, false, false))
		testenv.Must(ch.QueueDelete(w.Queue, false, false, false))
		w.Publish(s, "after")
		w.WaitForProcessedKeys("before", "after")

		for range 2 { // the second time, the relay believes that it has declared the queue
			testenv.Must(ch.QueueDelete(w.Queue+".dead-letter", false, false, false))
			w.SendRaw(contracts.Envelope{})
			w.WaitForDeadLetters(l.DeadLetters(), 1)
		}
	}, testenv.QueueTypes...)
}

func TestBrokerBlackHole(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		proxy := testenv.NewProxy(t, w.Broker.URL)
		s, _ := w.Consumer(bus.Listener{}, testharness.Record, func(s *testharness.Settings) { s.Transport = w.Broker.Kind.Open(proxy.URL) })
		w.Publish(s, "before")
		w.WaitForProcessedKeys("before")
		proxy.BlackHole()
		w.Publish(s, "during")
		testenv.WaitUntilEqualWithin(t, 25*time.Second, 2, func() int { return w.Logs.Count("outage started") }, "sending and listening")
		proxy.Up()
		w.WaitForProcessedKeys("before", "during")
	}, testenv.Classic)
}

func TestQuorumDeliveryLimitDeletesNothing(t *testing.T) {
	t.Parallel()
	w := testharness.NewFixture(t, testenv.NewDatabase(t, testenv.Postgres), testenv.NewBroker(t, testenv.Quorum))
	proxy := testenv.NewProxy(t, w.DB.URL)
	w.Declare()
	keys := testharness.Keys(3)
	for restart := range 25 {
		// The listener cannot reach the broker until the database is down.
		brokerProxy := testenv.NewProxy(t, w.Broker.URL)
		brokerProxy.Down()
		proxy.Up()
		s, _ := w.Consumer(bus.Listener{Retry: noRetries}, testharness.Record, through(proxy),
			func(s *testharness.Settings) { s.Transport = testenv.Quorum.Open(brokerProxy.URL) })
		proxy.Down()
		if restart == 0 {
			w.Send(keys...)
		}
		testenv.WaitUntilEqual(t, len(keys), testharness.Depth(w.InQueue(w.Queue)))
		brokerProxy.Up()
		testenv.WaitUntilEqual(t, 0, testharness.Depth(w.InQueue(w.Queue)))
		require.NoError(t, s.Stop())
		require.Empty(t, w.ListProcessedKeys(), "the database was unreachable")
	}
	w.Consumer(bus.Listener{}, testharness.Record)
	w.WaitForProcessedKeys(keys...)
}

func TestListenerTakesOverTopologyAsItIs(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		ch := w.Broker.Channel(t)
		testenv.Must(ch.QueueDeclare(w.Queue, true, false, false, false, amqp.Table{"x-dead-letter-exchange": "wolverine-dead-letter-queue"}))
		require.NoError(t, ch.ExchangeDeclare(w.Exchange, "fanout", true, false, false, false, amqp.Table{"alternate-exchange": "unrouted"}))
		first, _ := w.Consumer(bus.Listener{}, testharness.Record)
		w.Publish(first, "a")
		w.WaitForProcessedKeys("a")
		require.NoError(t, first.Stop())
		assert.Equal(t, 2, w.Logs.Count("used as it is"))
		assert.Regexp(t, `kind=queue name=\S+ difference=.*inequivalent arg 'x-`, w.Logs.String())

		_, renamed := w.Consumer(bus.Listener{DeadLetter: w.Broker.Name("renamed")}, testharness.Record)
		w.SendRaw(contracts.Envelope{})
		w.WaitForDeadLetters(renamed.DeadLetters(), 1)
	}, testenv.QueueTypes...)
}

func TestFullQueueHoldsMessagesUntilItHasCapacity(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		testenv.Must(w.Broker.Channel(t).QueueDeclare(w.Queue, true, false, false, false, amqp.Table{"x-max-length": 5, "x-overflow": "reject-publish"}))
		w.Declare()
		s := w.Service()
		w.Start(s)
		w.Publish(s, testharness.Keys(12)...)
		testenv.WaitUntilEqual(t, 7, w.DB.Rows("millbus_outbox WHERE reason LIKE '%full%'"))
		w.Consumer(bus.Listener{}, testharness.Record, noRelay)
		w.WaitForProcessedKeys(testharness.Keys(12)...)
	}, testenv.Classic)
}

type lost struct{}

func (lost) MessageType() string { return "Lost" }

// These share a broker, since each takes seconds to start, and run sequentially, since they change its state.
func TestBrokerLimits(t *testing.T) {
	t.Parallel()
	broker := testenv.StartDedicatedServer(t, servers.RabbitMQ, "max_message_size = 100000")
	eachEngine := func(name string, test func(*testing.T, *testharness.Fixture)) {
		t.Run(name, func(t *testing.T) {
			for _, store := range testenv.Engines {
				t.Run(string(store), func(t *testing.T) { test(t, worldOn(t, store, testenv.Classic, broker)) })
			}
		})
	}

	eachEngine("RefusedRowsHoldUpNoOther", func(t *testing.T, w *testharness.Fixture) {
		w.Declare()
		missing := w.Broker.Name("missing")
		writer := w.Service(noRelay, func(s *testharness.Settings) { s.Transport = rabbitmq.New("amqp://" + testenv.NoServer()) })
		bus.Route[lost](writer, missing)
		w.Start(writer)
		require.NoError(t, writer.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			return writer.Publish(ctx, tx, bus.Messages{testharness.Event{Key: "ahead"}, lost{}, testharness.Event{Data: strings.Repeat("x", 200_000)}})
		}))
		w.Publish(writer, testharness.Keys(1000)...)

		s := w.Service(func(s *testharness.Settings) { s.Transport = rabbitmq.New(broker.URL, rabbitmq.VerifyOnly()) })
		w.Listen(s, bus.Listener{}).HandleBatch(testharness.RecordAll)
		w.Start(s)
		w.WaitForProcessedKeys(append(testharness.Keys(1000), "ahead")...)
		testenv.WaitUntilEqual(t, 2, w.DB.Rows("millbus_outbox"))
		held := testenv.Must(s.Outbox().Held(t.Context(), 0, 10))
		require.Len(t, held, 2)
		assert.Equal(t, []outbox.State{outbox.NotTaken, outbox.Refused}, []outbox.State{held[0].State, held[1].State})
		assert.Contains(t, held[0].Reason, `"`+missing+`" does not exist`)
		assert.Contains(t, held[1].Reason, "larger than")

		assert.Equal(t, 1, testenv.Must(s.Outbox().Retry(t.Context(), held[1].Seq)))
		testenv.WaitUntilEqual(t, 3, func() int { return w.Logs.Count("message held") })
		testenv.WaitUntilEqual(t, 2, w.DB.Rows("millbus_outbox WHERE hold IS NOT NULL"))
		assert.Equal(t, 2, testenv.Must(s.Outbox().Discard(t.Context(), held[0].Seq, held[1].Seq)))
		assert.Zero(t, w.DB.Rows("millbus_outbox")())
	})

	t.Run("AccountThatMayNotDeclare", func(t *testing.T) {
		eval(t, broker, `rabbit_auth_backend_internal:add_user(<<"app">>, <<"s3cret">>, <<"test">>),
			rabbit_auth_backend_internal:set_permissions(<<"app">>, <<"/">>, <<"^$">>, <<".*">>, <<".*">>, <<"test">>)`)
		w := worldOn(t, testenv.SQLite, testenv.Classic, broker)
		service := func(options ...rabbitmq.Option) (*testharness.Service, *testharness.Listener) {
			s := w.Service(func(s *testharness.Settings) {
				s.Transport = rabbitmq.New(strings.Replace(broker.URL, "guest:guest", "app:s3cret", 1), options...)
			})
			l := w.Listen(s, bus.Listener{})
			l.Handle(testharness.Record)
			return s, l
		}
		declaring, _ := service()
		require.ErrorContains(t, declaring.Start(t.Context()), "VerifyOnly")
		s, l := service(rabbitmq.VerifyOnly())
		require.ErrorContains(t, s.Start(t.Context()), `queue "`+w.Queue+`" does not exist`)

		w.Declare()
		w.Start(s)
		w.Publish(s, "a")
		w.SendRaw(contracts.Envelope{})
		w.WaitForProcessedKeys("a")
		w.WaitForDeadLetters(l.DeadLetters(), 1)
	})

	t.Run("MemoryAlarm", func(t *testing.T) {
		const backlog = 150
		type member struct {
			*testharness.Fixture
			node    testharness.ProcessConfig
			process *testharness.Process
			writer  *testharness.Service
		}
		var members []member
		for _, store := range testenv.Engines {
			m := member{Fixture: worldOn(t, store, testenv.Classic, broker)}
			m.node, m.writer = m.NewProcessConfig(), m.Service(noRelay)
			m.node.Mode, m.node.Drain = testharness.NoTx, time.Second
			m.node.Timeout = time.Hour // its handlers wait while the other members are tested
			m.process = m.Run(m.node)
			m.Start(m.writer)
			m.Publish(m.writer, prefixed("slow", 40)...)
			testenv.WaitUntilEqual(t, 0, m.DB.Rows("millbus_outbox"))
			members = append(members, m)
		}
		eval(t, broker, `vm_memory_monitor:set_vm_memory_high_watermark({absolute, 1})`)
		for _, m := range members {
			events := make([]testharness.Event, backlog) // enough to fill the socket's buffers, so that a write blocks
			for i, key := range testharness.Keys(backlog) {
				events[i] = testharness.Event{Key: key, Data: strings.Repeat("x", 80_000)}
			}
			require.NoError(t, m.writer.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error { return m.writer.Publish(ctx, tx, bus.Many(events)) }))
			testenv.WaitUntilEqual(t, true, func() bool { return m.DB.Rows("millbus_outbox WHERE claim <> 0")() > 0 })
			m.OpenBarrier(m.node)
			awaitEffects(t, m.Fixture, 40)

			m.process.Signal(syscall.SIGTERM)
			testenv.WaitUntilEqualWithin(t, 15*time.Second, true, m.process.HasExited, "a blocked send would last 30 s")
			assert.Zero(t, m.process.Code)
			assert.Zero(t, testharness.Depth(m.InQueue(m.Queue))(), "acks went on")
			assert.Equal(t, backlog+40, m.DB.Rows("millbus_outbox WHERE hold IS NULL")())
		}
		eval(t, broker, `vm_memory_monitor:set_vm_memory_high_watermark(0.4)`)
		for _, m := range members {
			m.Run(m.node)
		}
		for _, m := range members {
			awaitEffects(t, m.Fixture, backlog+40)
		}
	})

	eval(t, broker, `application:set_env(rabbit, consumer_timeout, 3000), application:set_env(rabbit, channel_tick_interval, 200)`)
	eachEngine("HandlerExceedsTheConsumerTimeout", func(t *testing.T, w *testharness.Fixture) {
		var runs atomic.Int32
		w.Consumer(bus.Listener{}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			if e.Key == "slow" {
				runs.Add(1)
				w.Logs.WaitForText(t, "outage ended")
			}
			return testharness.Record(ctx, tx, e)
		})
		w.Send("slow")
		testenv.WaitUntilEqual(t, true, func() bool { return w.Counted("repeated")() > 0 })
		w.Send("next")
		w.WaitForProcessedKeys("slow", "next")
		assert.EqualValues(t, 1, runs.Load())
	})
	eachEngine("PauseExceedsTheConsumerTimeout", func(t *testing.T, w *testharness.Fixture) {
		config := w.NewProcessConfig()
		config.Mode, config.Concurrency = testharness.NoTx, 1
		first := w.Run(config)
		w.Send("slow")
		first.Output.WaitForText(t, "node waits")
		w.Send(testharness.Keys(100)...)
		l := admin.NewListener(admin.Servers{DB: dburl.Store(w.DB.DB).DB, Log: w.Logs.Logger()}, "test", admin.ListenerInfo{Queue: w.Queue})
		require.NoError(t, l.Pause(t.Context(), "maintenance", 0))
		first.Output.WaitForText(t, "listener paused")
		w.OpenBarrier(config)
		awaitEffects(t, w, 1)
		time.Sleep(4 * time.Second) // the pause itself, in each process
		first.Kill()
		second := w.Run(config)
		time.Sleep(4 * time.Second)
		assert.Equal(t, 1, w.DB.Rows("effects")())
		require.True(t, testenv.Must(l.Resume(t.Context())))
		awaitEffects(t, w, 101)
		assert.Zero(t, second.Output.Count("outage started"))
	})
}
