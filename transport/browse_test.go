package transport_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/transport"
)

func browseAll(t *testing.T, client transport.Client, queue string) (envelopes []contracts.Envelope) {
	t.Helper()
	_, err := client.(transport.Browser).Browse(t.Context(), queue, func(page []contracts.Envelope) ([]int, error) {
		envelopes = append(envelopes, page...)
		return nil, nil
	})
	require.NoError(t, err)
	return envelopes
}

func browseIDs(t *testing.T, client transport.Client, queue string) (ids []string) {
	t.Helper()
	for _, envelope := range browseAll(t, client, queue) {
		ids = append(ids, envelope.ID)
	}
	return ids
}

func makeIDs(count int) (ids []string) {
	for i := range count {
		ids = append(ids, strconv.Itoa(i))
	}
	return ids
}

// declareLimitedQueue declares a quorum queue that deletes a message at its second requeue.
func declareLimitedQueue(t *testing.T, broker *testenv.Broker, name string, arguments amqp.Table) transport.Queue {
	arguments["x-queue-type"], arguments["x-delivery-limit"] = "quorum", 1
	testenv.Must(broker.Channel(t).QueueDeclare(name, true, false, false, false, arguments))
	return transport.Queue{Name: name, Prefetch: 256}
}

func TestBrowsingNeverExhaustsADeliveryLimit(t *testing.T) {
	const messageCount = 40
	errStop := errors.New("stop")
	testCases := map[string]func(t *testing.T, client transport.Client, queue transport.Queue){
		"to the end": func(t *testing.T, client transport.Client, queue transport.Queue) {
			assert.Equal(t, makeIDs(messageCount), browseIDs(t, client, queue.Name))
		},
		"first page": func(t *testing.T, client transport.Client, queue transport.Queue) {
			_, err := client.(transport.Browser).Browse(t.Context(), queue.Name, func(page []contracts.Envelope) ([]int, error) {
				assert.Equal(t, "0", page[0].ID)
				return nil, errStop
			})
			require.ErrorIs(t, err, errStop)
		},
		"cancelled": func(t *testing.T, client transport.Client, queue transport.Queue) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			_, err := client.(transport.Browser).Browse(ctx, queue.Name, func([]contracts.Envelope) ([]int, error) {
				cancel()
				return nil, nil
			})
			require.ErrorIs(t, err, context.Canceled)
		},
	}
	for name, browse := range testCases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := testenv.NewBroker(t, testenv.Classic)
			client := broker.Client(t)
			for _, queueName := range []string{broker.Name("queue"), makeLongName(broker, "queue")} {
				queue := declareLimitedQueue(t, broker, queueName, amqp.Table{})
				fillQueue(t, client, queue, messageCount, 1)
				// Another reader leaves every message at the limit.
				ch := broker.Channel(t)
				deliveries := testenv.Must(ch.Consume(queue.Name, "", false, false, false, false, nil))
				for range messageCount {
					testenv.Receive(t, deliveries)
				}
				require.NoError(t, ch.Close())
				waitForDepth(t, client, queue.Name, messageCount)

				for range 3 {
					browse(t, client, queue)
				}
				require.ElementsMatch(t, makeIDs(messageCount), browseIDs(t, client, queue.Name))
			}
		})
	}
}

func TestBrowsingSurvivesACrashDuringAVisit(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Classic)
	client, proxy := broker.Client(t), testenv.NewProxy(t, broker.URL)
	queue := declareLimitedQueue(t, broker, broker.Name("queue"), amqp.Table{})
	fillQueue(t, client, queue, 20, 1)
	for range 3 {
		_, _ = broker.ClientAt(t, proxy.URL).(transport.Browser).Browse(t.Context(), queue.Name, func([]contracts.Envelope) ([]int, error) {
			proxy.Cut()
			return nil, nil
		})
		waitForDepth(t, client, queue.Name, 20)
	}
	assert.Equal(t, makeIDs(20), browseIDs(t, client, queue.Name))
}

func TestBrowsingAFullQuorumQueue(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Classic)
	client := broker.Client(t)
	queue := declareLimitedQueue(t, broker, broker.Name("queue"), amqp.Table{"x-max-length": 50, "x-overflow": "reject-publish"})
	var accepted []string
	for _, id := range makeIDs(60) {
		outgoing := transport.Outgoing{Envelope: contracts.Envelope{ID: id}, To: transport.Destination{Queue: queue.Name}}
		if client.Send(t.Context(), []transport.Outgoing{outgoing})[0] == nil {
			accepted = append(accepted, id)
		}
	}
	require.Less(t, len(accepted), 60)
	for range 4 {
		require.ElementsMatch(t, accepted, browseIDs(t, client, queue.Name))
	}
}

func TestBrowsingRemovesOnlySelectedMessagesAndCopiesToNoOtherQueue(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Quorum)
	client, ch := broker.Client(t), broker.Channel(t)
	queue, other := transport.Queue{Name: broker.Name("queue")}, transport.Queue{Name: broker.Name("other")}
	fillQueue(t, client, queue, 30, 1)
	require.NoError(t, prepareQueue(t, client, other))
	require.NoError(t, ch.Publish("", queue.Name, false, false, amqp.Publishing{
		MessageId: "30", ReplyTo: "replies", Headers: amqp.Table{"CC": []any{other.Name}, "number": int32(7)},
	}))
	waitForDepth(t, client, queue.Name, 31)
	_, err := client.(transport.Browser).Browse(t.Context(), queue.Name, func(page []contracts.Envelope) (remove []int, _ error) {
		for i, envelope := range page {
			if envelope.ID != "30" && envelope.ID != "3" {
				remove = append(remove, i)
			}
		}
		return remove, nil
	})
	require.NoError(t, err)
	envelopes := browseAll(t, client, queue.Name)
	require.Len(t, envelopes, 2)
	assert.Empty(t, envelopes[0].Headers)
	waitForDepth(t, client, other.Name, 1)

	var deliveries []amqp.Delivery
	for range 2 {
		delivery, _, err := ch.Get(queue.Name, true)
		require.NoError(t, err)
		deliveries = append(deliveries, delivery)
	}
	foreign := deliveries[slices.IndexFunc(deliveries, func(d amqp.Delivery) bool { return d.MessageId == "30" })]
	assert.Equal(t, []any{"replies", int32(7)}, []any{foreign.ReplyTo, foreign.Headers["number"]})
}

func TestConcurrentBrowsersLoseAndRepeatNothing(t *testing.T) {
	t.Parallel()
	const messageCount = 2500
	broker := testenv.NewBroker(t, testenv.Classic)
	client := broker.Client(t)
	queue := declareLimitedQueue(t, broker, broker.Name("queue"), amqp.Table{})
	fillQueue(t, client, queue, messageCount, 1)
	var browsers sync.WaitGroup
	for range 3 {
		browsers.Go(func() {
			seen := map[string]bool{}
			_, err := client.(transport.Browser).Browse(t.Context(), queue.Name, func(page []contracts.Envelope) ([]int, error) {
				for _, envelope := range page {
					assert.False(t, seen[envelope.ID], "message %q was visited twice", envelope.ID)
					seen[envelope.ID] = true
				}
				return nil, nil
			})
			assert.NoError(t, err)
		})
	}
	browsers.Wait()
	require.Equal(t, slices.Sorted(slices.Values(makeIDs(messageCount))), slices.Sorted(slices.Values(browseIDs(t, client, queue.Name))))
}
