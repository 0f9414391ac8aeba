package soak

import (
	"net/url"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/transport"
)

// startCluster starts three RabbitMQ nodes with a delivery limit on every queue.
func startCluster(t *testing.T) *servers.Cluster {
	testenv.RequireEnv(t, servers.BinVariable)
	cluster, err := servers.RabbitMQCluster()
	require.NoError(t, err)
	t.Cleanup(cluster.Remove)
	require.NoError(t, cluster.Nodes[0].SetPolicy("limit", ".*", map[string]any{"delivery-limit": 20}))
	return cluster
}

// createLeastPrivilegeAccount returns a URL on each node for an account that can only publish and consume. It declares
// the queue that such an account cannot.
func (s *system) createLeastPrivilegeAccount() (urls []string) {
	echoes := transport.Queue{Name: s.node.Echoes, DeadLetter: s.node.Echoes + ".dead-letter"}
	require.NoError(s.t, s.Broker.Client(s.t).Prepare(s.t.Context(), transport.Topology{Queues: []transport.Queue{echoes}}))
	permissions := servers.Permissions{
		Write: "^(" + regexp.QuoteMeta(s.Exchange) + `|amq\.default)$`,
		Read:  "^(" + regexp.QuoteMeta(s.Queue) + "|" + regexp.QuoteMeta(s.node.Echoes) + `)(\.dead-letter)?$`,
	}
	if s.Ordered { // only a declaration shows whether the queue has a single active consumer
		permissions.Configure = "^" + regexp.QuoteMeta(s.Queue) + "$"
	}
	accountURL, err := s.cluster.Nodes[0].CreateAccount("soak", "s3cret", permissions)
	require.NoError(s.t, err)
	account := testenv.Must(url.Parse(accountURL))
	for _, nodeURL := range s.cluster.URLs() {
		account.Host = testenv.Must(url.Parse(nodeURL)).Host
		urls = append(urls, account.String())
	}
	return urls
}

// restartClusterNode requires the other two nodes to keep messages flowing.
func (s *system) restartClusterNode() {
	node := pick(s, s.cluster.Nodes)
	s.stopServer(node)
	s.sleepRandomly(2 * time.Second)
	s.waitForProgress()
	require.NoError(s.t, node.Start())
}
