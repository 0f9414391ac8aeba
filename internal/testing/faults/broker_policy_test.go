package faults

import (
	"bytes"
	"context"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/rabbitmq"
)

func runControlCommand(t *testing.T, broker *servers.Server, arguments ...string) string {
	t.Helper()
	output, err := broker.Run(append([]string{"rabbitmqctl", "--silent"}, arguments...)...)
	require.NoError(t, err)
	return output
}

func withTransport(broker transport.Transport) func(*testharness.Settings) {
	return func(s *testharness.Settings) { s.Transport = broker }
}

// matchNames returns a permission pattern that matches exactly the given names.
func matchNames(names ...string) string {
	for i, name := range names {
		names[i] = regexp.QuoteMeta(name)
	}
	return "^(" + strings.Join(names, "|") + ")$"
}

// The subtests share a broker that an operator has configured.
func TestConfiguredBroker(t *testing.T) {
	t.Parallel()
	// The default of 30 s would make the test slow. On a loaded machine, the broker exceeds 2 s while it writes large bodies.
	const sendTimeout = 8 * time.Second
	broker := testenv.StartDedicatedServer(t, servers.RabbitMQ, fmt.Sprint("tcp_listen_options.send_timeout = ", sendTimeout.Milliseconds()))
	newWorld := func(t *testing.T, kind testenv.Transport) *testharness.Fixture {
		return worldOn(t, testenv.SQLite, kind, broker)
	}
	addVirtualHost := func(t *testing.T, name, metadata string) string {
		eval(t, broker, fmt.Sprintf(`ok = rabbit_vhost:add(<<%[1]q>>, %[2]s, <<"test">>),
			rabbit_auth_backend_internal:set_permissions(<<"guest">>, <<%[1]q>>, <<".*">>, <<".*">>, <<".*">>, <<"test">>)`, name, metadata))
		return broker.URL + name
	}

	t.Run("ListingUnderADeliveryLimitPolicy", func(t *testing.T) {
		w := newWorld(t, testenv.Quorum)
		require.NoError(t, broker.SetPolicy("limit", "^"+regexp.QuoteMeta(w.Queue), map[string]any{"delivery-limit": 2}))
		_, l := w.Consumer(bus.Listener{}, testharness.Record)
		w.SendRaw(contracts.Envelope{ID: "a"}, contracts.Envelope{ID: "b"})
		testenv.WaitUntilEqual(t, 2, testharness.Depth(l.DeadLetters()))
		for range 21 {
			require.Len(t, testenv.Must(l.DeadLetters().List(t.Context(), deadletter.Selection{})), 2)
			testenv.WaitUntilEqualWithin(t, 5*time.Second, 2, testharness.Depth(l.DeadLetters()))
		}
	})

	t.Run("VirtualHostWithQuorumDefault", func(t *testing.T) {
		virtualHost := testenv.BrokerAt(t, testenv.Classic, addVirtualHost(t, "replicated", `#{default_queue_type => <<"quorum">>}`))
		w := testharness.NewFixture(t, testenv.NewDatabase(t, testenv.SQLite), virtualHost)
		w.Ordered = true
		for range 2 {
			s, _ := w.Consumer(bus.Listener{}, testharness.Record)
			require.NoError(t, s.Stop())
		}
		assert.Zero(t, w.Logs.Count("differs"))
		classic := transport.Topology{Queues: []transport.Queue{{Name: virtualHost.Name("classic")}}}
		require.NoError(t, virtualHost.ClientAt(t, virtualHost.URL, rabbitmq.ClassicQueues()).Prepare(t.Context(), classic))

		queues := runControlCommand(t, broker, "list_queues", "--vhost", "replicated", "name", "type", "arguments")
		assert.Regexp(t, `\.queue\tquorum\t.*x-single-active-consumer`, queues)
		assert.Regexp(t, `\.queue\tquorum\t.*2000000000`, queues)
		assert.Regexp(t, `\.dead-letter\tquorum\t.*2000000000`, queues)
		assert.Regexp(t, `\.classic\tclassic`, queues)
	})

	t.Run("FiftyListenersUnderAConnectionLimit", func(t *testing.T) {
		virtualHost := testenv.BrokerAt(t, testenv.Classic, addVirtualHost(t, "limited", `#{}`))
		runControlCommand(t, broker, "set_vhost_limits", "--vhost", "limited", `{"max-connections": 4}`)
		w := testharness.NewFixture(t, testenv.NewDatabase(t, testenv.SQLite), virtualHost)
		s := w.Service()
		var handledCount atomic.Int32
		for i := range 50 {
			w.Listen(s, bus.Listener{Queue: virtualHost.Name(strconv.Itoa(i))}).Handle(func(context.Context, testharness.Tx, testharness.Event) error {
				handledCount.Add(1)
				return nil
			})
		}
		require.NoError(t, virtualHost.Client(t).Prepare(t.Context(), testenv.Must(s.Topology())))
		w.Start(s)
		w.Publish(s, "a")
		testenv.WaitUntilEqualWithin(t, 30*time.Second, 50, func() int { return int(handledCount.Load()) })

		var err error
		for err == nil {
			err = virtualHost.Client(t).Ping(t.Context())
		}
		require.ErrorContains(t, err, "connection limit")
		require.True(t, transport.IsOutage(err))
	})

	t.Run("AccountWithoutTheVirtualHost", func(t *testing.T) {
		accountURL := testenv.Must(broker.CreateAccount("outsider", "s3cret", servers.Permissions{}))
		addVirtualHost(t, "private", `#{}`)
		w := newWorld(t, testenv.Classic)
		require.ErrorContains(t, w.Service(withTransport(rabbitmq.New(accountURL+"private"))).Start(t.Context()), "refused for user")
	})

	t.Run("StatusShowsALostReadPermission", func(t *testing.T) {
		proxy := testenv.NewProxy(t, testenv.Must(broker.CreateAccount("demoted", "s3cret", servers.Permissions{Configure: ".*", Write: ".*", Read: ".*"})))
		w := newWorld(t, testenv.Classic)
		s, _ := w.Consumer(bus.Listener{}, testharness.Record, withTransport(rabbitmq.New(proxy.URL)))
		testenv.Must(broker.Run("rabbitmqctl", "set_permissions", "demoted", ".*", ".*", ""))
		proxy.Down() // the broker checks the permission when a consumer subscribes
		proxy.Up()
		w.Send("a")
		services := testenv.Must(admin.Discover(t.Context(), admin.Servers{DB: (*store.DB)(s.DB), Broker: w.Broker.Client(t), Log: w.Logs.Logger()}))
		testenv.WaitUntilEqual(t, []string{w.Queue + " has 1 message and no consumer"}, func() []string { return admin.ReadStatuses(t.Context(), services...)[0].Problems })
	})

	t.Run("LeastPrivilege", func(t *testing.T) {
		for _, kind := range testenv.QueueTypes {
			w := newWorld(t, kind)
			deadLetters := w.Queue + ".dead-letter"
			openAccount := func(name string, permissions servers.Permissions, options ...rabbitmq.Option) transport.Transport {
				return kind.Open(testenv.Must(broker.CreateAccount(name+string(kind), "s3cret", permissions)), options...)
			}
			declaring, _ := w.Consumer(bus.Listener{}, testharness.Record, withTransport(openAccount("declaring", servers.Permissions{
				Configure: matchNames(w.Exchange, w.Queue, deadLetters),
				Write:     matchNames(w.Exchange, w.Queue, "amq.default"),
				Read:      matchNames(w.Exchange, w.Queue, deadLetters),
			})))
			w.Publish(declaring, "a")
			w.WaitForProcessedKeys("a")
			require.NoError(t, declaring.Stop())

			s, l := w.Consumer(bus.Listener{}, testharness.Record, withTransport(openAccount("verifying", servers.Permissions{
				Write: matchNames(w.Exchange, "amq.default"),
				Read:  matchNames(w.Queue, deadLetters),
			}, rabbitmq.VerifyOnly())))
			w.Publish(s, "b")
			w.SendRaw(contracts.Envelope{ID: "undecodable"})
			w.WaitForProcessedKeys("a", "b")
			w.WaitForDeadLetters(l.DeadLetters(), 1)
			assert.Equal(t, 1, testenv.Must(l.DeadLetters().Replay(t.Context(), deadletter.Selection{IDs: []string{"undecodable"}})).Done)
			w.WaitForDeadLetters(l.DeadLetters(), 1)
			testenv.WaitUntilEqual(t, bus.Healthy, func() bus.Condition { return s.Health(t.Context()).Status })

			readOnly := w.Broker.ClientAt(t, testenv.Must(broker.CreateAccount("reading"+string(kind), "s3cret", servers.Permissions{Read: matchNames(deadLetters)})))
			_, err := deadletter.NewBrokerQueue(readOnly, deadLetters, w.Logs.Logger()).List(t.Context(), deadletter.Selection{})
			if kind == testenv.Quorum {
				require.ErrorContains(t, err, "write permission on amq.default")
			} else {
				require.NoError(t, err)
			}
			w.WaitForDeadLetters(l.DeadLetters(), 1)
		}
	})

	t.Run("CredentialsRotate", func(t *testing.T) {
		accountURL := testenv.Must(broker.CreateAccount("rotating", "first", servers.Permissions{Configure: ".*", Write: ".*", Read: ".*"}))
		proxy := testenv.NewProxy(t, accountURL)
		var password atomic.Value
		password.Store("first")
		w := newWorld(t, testenv.Classic)
		s, _ := w.Consumer(bus.Listener{}, testharness.Record, withTransport(rabbitmq.New(proxy.URL,
			rabbitmq.Credentials(func(context.Context) (string, string, error) { return "rotating", password.Load().(string), nil }))))
		w.Publish(s, "a")
		w.WaitForProcessedKeys("a")

		const rotated = "p@ss/w:rd?#%"
		runControlCommand(t, broker, "change_password", "rotating", rotated)
		password.Store(rotated)
		proxy.Cut()
		w.Publish(s, "b")
		w.WaitForProcessedKeys("a", "b")
		assert.NotContains(t, w.Logs.String(), rotated)
	})

	t.Run("SlowHandlersWithLargeBodies", func(t *testing.T) {
		const messageCount, bodyBytes = 32, 4 << 20
		makeBody := func(key string) []byte { return bytes.Repeat([]byte(key+" "), bodyBytes/(len(key)+1)) }
		for _, ordered := range []bool{false, true} {
			w := newWorld(t, testenv.Classic)
			w.Ordered = ordered
			w.Declare()
			for _, key := range testharness.Keys(messageCount) {
				w.SendRaw(contracts.Envelope{ID: key, Body: makeBody(key)})
			}
			client := testenv.Must(w.Broker.Kind.Open(w.Broker.URL).Open("test", w.Logs.Logger()))
			defer client.Close()
			subscriber := client.Subscriber(transport.Queue{Name: w.Queue, Prefetch: 256, Ordered: ordered})
			defer subscriber.Close()
			messages := testenv.Must(subscriber.Subscribe(t.Context(), w.Queue))
			var receipts []*consume.Acknowledger
			for i, key := range testharness.Keys(messageCount) {
				if i == 17 { // the byte budget is exceeded
					select {
					case <-messages:
						t.Fatal("a message was delivered while the byte budget was exceeded")
					case <-time.After(2 * sendTimeout):
					}
					for _, receipt := range receipts {
						receipt.Ack()
					}
				}
				m := testenv.Receive(t, messages)
				if i > 0 {
					require.NoError(t, context.Cause(receipts[0].Session), "the connection stayed open; ordered: %v", ordered)
				}
				require.Equal(t, key, m.UUID)
				require.True(t, bytes.Equal(makeBody(key), m.Payload), "body of message %q", key)
				receipts = append(receipts, consume.GetAcknowledger(m))
			}
		}
	})
}
