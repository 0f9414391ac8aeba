package faults

import (
	"context"
	"regexp"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/transport/rabbitmq"
)

func TestClusterLosesEachNodeUnderADeliveryLimit(t *testing.T) {
	t.Parallel()
	testenv.RequireEnv(t, servers.BinVariable)
	cluster, err := servers.RabbitMQCluster()
	require.NoError(t, err)
	t.Cleanup(cluster.Remove)
	w := worldOn(t, testenv.SQLite, testenv.Quorum, cluster.Nodes[0])
	require.NoError(t, cluster.Nodes[0].SetPolicy("limit", "^"+regexp.QuoteMeta(w.Queue), map[string]any{"delivery-limit": 5}))
	urls := cluster.URLs()
	var handledCount atomic.Int32
	s, l := w.Consumer(bus.Listener{}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
		handledCount.Add(1)
		return testharness.Record(ctx, tx, e)
	}, withTransport(testenv.Quorum.Open(urls[0], rabbitmq.OtherNodes(urls[1:]...))))
	w.SendRaw(contracts.Envelope{ID: "undecodable"})
	w.WaitForDeadLetters(l.DeadLetters(), 1)

	const messagesPerNode = 600
	keys := testharness.Keys(len(cluster.Nodes) * messagesPerNode)
	for i, node := range cluster.Nodes {
		handledBefore := handledCount.Load()
		w.Publish(s, keys[i*messagesPerNode:(i+1)*messagesPerNode]...)
		testenv.WaitUntilEqual(t, true, func() bool { return handledCount.Load() > handledBefore })
		node.Kill()
		w.WaitForProcessedKeys(keys[:(i+1)*messagesPerNode]...)
		for range 3 {
			w.WaitForDeadLetters(l.DeadLetters(), 1)
		}
		require.NoError(t, node.Start())
	}
	assert.Equal(t, "undecodable", w.WaitForDeadLetters(l.DeadLetters(), 1)[0].ID)
	testenv.WaitUntilEqual(t, bus.Healthy, func() bus.Condition { return s.Health(t.Context()).Status })
}
