package transport_test

import (
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/transport"
)

// fillQueue declares queue and sends it messages whose ids count from 0.
func fillQueue(t *testing.T, client transport.Client, queue transport.Queue, messageCount, bodyBytes int) {
	t.Helper()
	require.NoError(t, client.Prepare(t.Context(), transport.Topology{Queues: []transport.Queue{queue}}))
	messages := make([]transport.Outgoing, messageCount)
	body := make([]byte, bodyBytes)
	for i := range messages {
		messages[i] = transport.Outgoing{Envelope: contracts.Envelope{ID: strconv.Itoa(i), Body: body}, To: transport.Destination{Queue: queue.Name}}
	}
	for _, err := range client.Send(t.Context(), messages) {
		require.NoError(t, err)
	}
}

func subscribe(t *testing.T, client transport.Client, queue transport.Queue) (transport.Subscriber, <-chan *message.Message) {
	subscriber := client.Subscriber(queue)
	t.Cleanup(func() { _ = subscriber.Close() })
	return subscriber, testenv.Must(subscriber.Subscribe(t.Context(), queue.Name))
}

func requireNoMessage(t *testing.T, messages <-chan *message.Message) {
	t.Helper()
	select {
	case m := <-messages:
		t.Fatalf("unexpected delivery of message %q", m.UUID)
	case <-time.After(500 * time.Millisecond):
	}
}

func waitForDepth(t *testing.T, client transport.Client, queue string, expected int) {
	t.Helper()
	testenv.WaitUntilEqual(t, expected, func() int { return testenv.Must(client.(transport.Browser).Depth(t.Context(), queue)) })
}

func TestStopIntakeHandsOutRequeueLimitedDeliveries(t *testing.T) {
	const messageCount = 200
	for name, ordered := range map[string]bool{"unordered": false, "ordered": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := testenv.NewBroker(t, testenv.Quorum)
			client := broker.Client(t)
			queue := transport.Queue{Name: broker.Name("queue"), Prefetch: 256, Ordered: ordered}
			fillQueue(t, client, queue, messageCount, 1)
			first, messages := subscribe(t, client, queue)
			for range messageCount {
				require.False(t, consume.GetAcknowledger(testenv.Receive(t, messages)).RequeueLimited)
			}
			require.NoError(t, first.Close())
			waitForDepth(t, client, queue.Name, messageCount)

			second, messages := subscribe(t, client, queue)
			require.True(t, consume.GetAcknowledger(testenv.Receive(t, messages)).RequeueLimited)
			waitForDepth(t, client, queue.Name, 0)
			var requeueLimitedCount atomic.Int32
			go func() {
				for m := range messages {
					if consume.GetAcknowledger(m).RequeueLimited {
						requeueLimitedCount.Add(1)
					}
				}
			}()
			second.StopIntake()
			require.NoError(t, second.Close())
			testenv.WaitUntilEqualWithin(t, 5*time.Second, messageCount-1, func() int { return int(requeueLimitedCount.Load()) })
		})
	}
}

func TestReservedBytesPauseIntake(t *testing.T) {
	testenv.Each(t, testenv.Transports, func(t *testing.T, kind testenv.Transport) {
		broker := testenv.NewBroker(t, kind)
		client := broker.Client(t)
		queue := transport.Queue{Name: broker.Name("queue"), Prefetch: 256}
		fillQueue(t, client, queue, 1, 1)
		subscriber := client.Subscriber(queue)
		defer subscriber.Close()
		release := consume.ReserveBytes(subscriber, 65<<20)
		messages := testenv.Must(subscriber.Subscribe(t.Context(), queue.Name))
		requireNoMessage(t, messages)
		release()
		assert.Equal(t, "0", testenv.Receive(t, messages).UUID)
	})
}

func TestPrefetchFollowsTheBodySize(t *testing.T) {
	testenv.Each(t, testenv.QueueTypes, func(t *testing.T, kind testenv.Transport) {
		const messageCount = 300
		broker := testenv.NewBroker(t, kind)
		client := broker.Client(t)
		queue := transport.Queue{Name: broker.Name("queue"), Prefetch: 200}
		fillQueue(t, client, queue, messageCount, 64<<10)
		subscriber := client.Subscriber(queue)
		defer subscriber.Close()
		release := consume.ReserveBytes(subscriber, 63<<20) // leaves 16 bodies
		messages := testenv.Must(subscriber.Subscribe(t.Context(), queue.Name))
		receive := func(count int) {
			for range count {
				require.False(t, consume.GetAcknowledger(testenv.Receive(t, messages)).Redelivered)
			}
			requireNoMessage(t, messages)
		}
		receive(17)
		waitForDepth(t, client, queue.Name, messageCount-8-16) // the first consumer's prefetch, and the second's

		release()
		receive(queue.Prefetch - 17)
	})
}
