package transport_test

import (
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/rabbitmq"
)

func prepareQueue(t *testing.T, client transport.Client, queue transport.Queue) error {
	return client.Prepare(t.Context(), transport.Topology{Queues: []transport.Queue{queue}})
}

func prepareDestination(t *testing.T, client transport.Client, to transport.Destination) error {
	return client.Prepare(t.Context(), transport.Topology{Destinations: []transport.Destination{to}})
}

func requireRefusal(t *testing.T, err error, expectedText string) {
	t.Helper()
	require.ErrorIs(t, err, transport.ErrRefused)
	require.ErrorContains(t, err, expectedText)
}

// makeLongName returns a name of 230 bytes, which makes the broker truncate every reply that contains it.
func makeLongName(broker *testenv.Broker, prefix string) string {
	return broker.Name(prefix + strings.Repeat("x", 230-len(broker.Name(prefix))))
}

func TestStreamIsRefused(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Classic)
	for _, stream := range []string{broker.Name("stream"), makeLongName(broker, "stream")} {
		testenv.Must(broker.Channel(t).QueueDeclare(stream, true, false, false, false, amqp.Table{"x-queue-type": "stream"}))
		client := broker.Client(t)
		for _, client := range []transport.Client{client, broker.ClientAt(t, broker.URL, rabbitmq.QuorumQueues())} {
			requireRefusal(t, prepareQueue(t, client, transport.Queue{Name: stream}), "is a stream")
			requireRefusal(t, prepareQueue(t, client, transport.Queue{Name: broker.Name("queue"), DeadLetter: stream}), "is a stream")
		}
		requireRefusal(t, prepareQueue(t, broker.ClientAt(t, broker.URL, rabbitmq.VerifyOnly()), transport.Queue{Name: stream}), "is a stream")
		_, err := client.(transport.Browser).Browse(t.Context(), stream, nil)
		requireRefusal(t, err, "is a stream")
		assert.NoError(t, prepareDestination(t, client, transport.Destination{Queue: stream, Declare: []string{stream}}), "a sender loses nothing")
	}
}

func TestQueueThatTheBrokerWouldDeleteIsRefused(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Classic)
	transient, autoDelete := broker.Name("transient"), broker.Name("auto-delete")
	testenv.Must(broker.Channel(t).QueueDeclare(transient, false, false, false, false, nil))
	testenv.Must(broker.Channel(t).QueueDeclare(autoDelete, true, true, false, false, nil))
	requireRefusal(t, prepareQueue(t, broker.Client(t), transport.Queue{Name: transient}), "is not durable")
	requireRefusal(t, prepareQueue(t, broker.Client(t), transport.Queue{Name: autoDelete}), "is auto-delete")
}

func TestExchangeOfAnotherTypeIsRefused(t *testing.T) {
	testenv.Each(t, []testenv.Transport{testenv.Classic, testenv.Local, testenv.PostgresQueues, testenv.MySQLQueues}, func(t *testing.T, kind testenv.Transport) {
		broker := testenv.NewBroker(t, kind)
		client := broker.Client(t)
		for _, exchange := range []string{broker.Name("topic"), makeLongName(broker, "topic")} {
			topic := transport.Routing{Kind: transport.Topic, Key: "orders"}
			queue := transport.Queue{Name: broker.Name("queue"), Bind: []transport.Binding{{Exchange: exchange, Routing: topic}}}
			require.NoError(t, prepareQueue(t, client, queue))

			const expectedText = "exists with another type than fanout"
			queue.Bind[0].Routing = transport.Routing{}
			requireRefusal(t, prepareQueue(t, client, queue), expectedText)
			requireRefusal(t, prepareDestination(t, client, transport.Destination{Exchange: exchange}), expectedText)
			results := client.Send(t.Context(), []transport.Outgoing{
				{To: transport.Destination{Exchange: exchange, AllowNoSubscriber: true}},
				{To: transport.Destination{Exchange: exchange, Routing: topic}},
			})
			requireRefusal(t, results[0], expectedText)
			require.NoError(t, results[1])
			if kind.IsRabbitMQ() {
				requireRefusal(t, prepareQueue(t, broker.ClientAt(t, broker.URL, rabbitmq.VerifyOnly()), queue), expectedText)
			}
		}
	})
}

func TestInternalExchangeIsRefusedOnlyToSenders(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Classic)
	exchange := broker.Name("internal")
	require.NoError(t, broker.Channel(t).ExchangeDeclare(exchange, "fanout", true, false, true, false, nil))
	requireRefusal(t, prepareDestination(t, broker.Client(t), transport.Destination{Exchange: exchange}), "is internal")
	require.NoError(t, prepareQueue(t, broker.Client(t), transport.Queue{Name: broker.Name("queue"), Bind: []transport.Binding{{Exchange: exchange}}}))
}

func TestRefusalAfterALateConnectIsReported(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Classic)
	exchange := broker.Name("topic")
	require.NoError(t, broker.Channel(t).ExchangeDeclare(exchange, "topic", true, false, false, false, nil))
	proxy := testenv.NewProxy(t, broker.URL)
	proxy.Down()
	client := broker.ClientAt(t, proxy.URL)
	require.ErrorIs(t, prepareDestination(t, client, transport.Destination{Exchange: exchange}), transport.ErrUnavailable)
	subscriber, _ := subscribe(t, client, transport.Queue{Name: broker.Name("queue"), Bind: []transport.Binding{{Exchange: exchange}}})
	testenv.WaitUntilEqual(t, true, func() bool { return subscriber.Err() != nil })

	proxy.Up()
	requireRefusal(t, client.Ping(t.Context()), "another type")
	testenv.WaitUntilEqual(t, true, func() bool { return strings.Contains(subscriber.Err().Error(), "another type") })

	require.NoError(t, broker.Channel(t).ExchangeDelete(exchange, false, false))
	require.NoError(t, client.Ping(t.Context()))
	testenv.WaitUntilEqual(t, nil, subscriber.Err)
}

func TestOrderedQueueWithALongName(t *testing.T) {
	t.Parallel()
	testCases := map[string]struct {
		kind      testenv.Transport
		arguments amqp.Table // nil if the listener declares the queue
		refusal   string
	}{
		"new classic":           {kind: testenv.Classic},
		"new quorum":            {kind: testenv.Quorum},
		"classic":               {testenv.Classic, amqp.Table{"x-dead-letter-exchange": "other"}, ""},
		"classic, one consumer": {testenv.Classic, amqp.Table{"x-single-active-consumer": true}, ""},
		"quorum, one consumer":  {testenv.Classic, amqp.Table{"x-queue-type": "quorum", "x-single-active-consumer": true, "x-delivery-limit": 7}, ""},
		"quorum":                {testenv.Classic, amqp.Table{"x-queue-type": "quorum"}, "cannot keep order"},
		"quorum, hidden value":  {testenv.Classic, amqp.Table{"x-queue-type": "quorum", "x-dead-letter-exchange": "other"}, "cannot be checked"},
	}
	for name, testCase := range testCases {
		t.Run(name, func(t *testing.T) {
			broker := testenv.NewBroker(t, testCase.kind)
			queue := transport.Queue{Name: makeLongName(broker, "queue"), Ordered: true}
			if testCase.arguments != nil {
				testenv.Must(broker.Channel(t).QueueDeclare(queue.Name, true, false, false, false, testCase.arguments))
			}
			client := broker.Client(t)
			if testCase.refusal != "" {
				requireRefusal(t, prepareQueue(t, client, queue), testCase.refusal)
				return
			}
			fillQueue(t, client, queue, 2, 1)
			active, messages := subscribe(t, client, queue)
			assert.Equal(t, "0", testenv.Receive(t, messages).UUID)
			standby, messages := subscribe(t, client, queue)
			requireNoMessage(t, messages)
			require.NoError(t, standby.Err())
			require.NoError(t, active.Close())
			assert.Equal(t, "0", testenv.Receive(t, messages).UUID)
		})
	}
}
