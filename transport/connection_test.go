package transport_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/transport"
)

func TestMissingVirtualHostIsRefused(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Classic)
	requireRefusal(t, broker.ClientAt(t, broker.URL+testenv.UniqueName()).Prepare(t.Context(), transport.Topology{}), "not found")
}

func TestConnectionTimeoutInTheURL(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Classic)
	proxy := testenv.NewProxy(t, broker.URL)
	proxy.BlackHole()
	start := time.Now()
	require.ErrorIs(t, broker.ClientAt(t, proxy.URL+"?connection_timeout=200").Ping(t.Context()), transport.ErrUnavailable)
	assert.Less(t, time.Since(start), 4*time.Second, "the default timeout is 5 s")
}

func TestListenersShareConnectionsWithinTheChannelLimit(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Classic)
	sender, client := broker.Client(t), broker.ClientAt(t, broker.URL+"?channel_max=4")
	var subscriptions []<-chan *message.Message
	for i := range 10 {
		queue := transport.Queue{Name: broker.Name(fmt.Sprint("queue", i))}
		fillQueue(t, sender, queue, 1, 1)
		_, messages := subscribe(t, client, queue)
		subscriptions = append(subscriptions, messages)
	}
	for _, messages := range subscriptions {
		testenv.Receive(t, messages)
	}
}

func TestFailingListenerInterruptsNoOther(t *testing.T) {
	t.Parallel()
	broker := testenv.NewBroker(t, testenv.Classic)
	client := broker.Client(t)
	healthy := transport.Queue{Name: broker.Name("healthy"), Prefetch: 2}
	fillQueue(t, client, healthy, 1, 1)
	subscriber, messages := subscribe(t, client, healthy)
	unacked := testenv.Receive(t, messages)

	overBudget := transport.Queue{Name: broker.Name("over-budget"), Prefetch: 16, Ordered: true}
	fillQueue(t, client, overBudget, 10, 10<<20)
	_, largeMessages := subscribe(t, client, overBudget)
	for range 7 {
		testenv.Receive(t, largeMessages)
	}

	deleted := transport.Queue{Name: broker.Name("deleted")}
	fillQueue(t, client, deleted, 1, 1)
	_, deletedMessages := subscribe(t, client, deleted)
	revoked := testenv.Receive(t, deletedMessages)
	testenv.Must(broker.Channel(t).QueueDelete(deleted.Name, false, false, false))
	testenv.Receive(t, revoked.Context().Done())

	fillQueue(t, client, healthy, 1, 1)
	testenv.Receive(t, messages)
	require.NoError(t, unacked.Context().Err())
	require.NoError(t, subscriber.Err())
}
