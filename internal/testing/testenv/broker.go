package testenv

import (
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/brokerurl"
	"github.com/millbus/millbus/transport/local"
	"github.com/millbus/millbus/transport/rabbitmq"
)

// Transport is a kind of broker.
type Transport string

// The transports that the suite runs against.
const (
	Classic Transport = "rabbitmq"
	Quorum  Transport = "rabbitmq-quorum"
	Local   Transport = "local"
	// These are dbqueue on a database of its own.
	PostgresQueues Transport = "dbqueue-postgres"
	MySQLQueues    Transport = "dbqueue-mysql"
	SQLiteQueues   Transport = "dbqueue-sqlite"
	// OwnDatabase is dbqueue on the database of the services.
	OwnDatabase Transport = "dbqueue"
)

var (
	// Transports lists every transport.
	Transports = []Transport{Classic, Quorum, Local, PostgresQueues, MySQLQueues, SQLiteQueues}
	// QueueTypes lists those on RabbitMQ.
	QueueTypes = []Transport{Classic, Quorum}
)

// Open returns the transport at a URL, which for the local one is a path.
func (kind Transport) Open(url string, options ...rabbitmq.Option) transport.Transport {
	switch kind {
	case Local:
		return local.New(url)
	case Quorum:
		options = append(options, rabbitmq.QuorumQueues())
	}
	return brokerurl.New(url, options...)
}

// IsRabbitMQ reports whether the transport is one of [QueueTypes].
func (kind Transport) IsRabbitMQ() bool { return slices.Contains(QueueTypes, kind) }

// Broker is a transport, and the names that one test uses on it.
type Broker struct {
	transport.Transport
	Kind Transport
	URL  string

	prefix string
	names  sync.Map
}

// NewBroker returns the shared broker, or a new file or database.
func NewBroker(t testing.TB, kind Transport) *Broker {
	t.Helper()
	if kind == Local {
		return BrokerAt(t, kind, filepath.Join(t.TempDir(), "queues.db"))
	}
	if store, isDatabase := strings.CutPrefix(string(kind), "dbqueue-"); isDatabase {
		return BrokerAt(t, kind, NewDatabase(t, Store(store)).URL)
	}
	return BrokerAt(t, kind, RequireEnv(t, servers.RabbitMQVariable))
}

// BrokerAt returns a broker whose queues and exchanges are deleted after the test.
func BrokerAt(t testing.TB, kind Transport, url string) *Broker {
	b := &Broker{Transport: kind.Open(url), Kind: kind, URL: url, prefix: UniqueName() + "."}
	t.Cleanup(func() {
		if !strings.HasPrefix(url, "amqp") {
			return
		}
		conn, err := amqp.Dial(url)
		if err != nil {
			return // a private broker that is down
		}
		defer conn.Close()
		ch := Must(conn.Channel())
		for name := range b.names.Range {
			_, _ = ch.QueueDelete(name.(string), false, false, false)
			_, _ = ch.QueueDelete(name.(string)+".dead-letter", false, false, false)
			_ = ch.ExchangeDelete(name.(string), false, false)
		}
	})
	return b
}

// Name returns this test's own name for a queue or an exchange.
func (b *Broker) Name(short string) string {
	b.names.Store(b.prefix+short, true)
	return b.prefix + short
}

// Client returns a client that is closed after the test.
func (b *Broker) Client(t testing.TB) transport.Client { return openClient(t, b.Transport) }

// ClientAt is [Broker.Client] with another URL, such as a proxy's, and with options.
func (b *Broker) ClientAt(t testing.TB, url string, options ...rabbitmq.Option) transport.Client {
	return openClient(t, b.Kind.Open(url, options...))
}

func openClient(t testing.TB, broker transport.Transport) transport.Client {
	client := Must(broker.Open("test", slog.New(slog.DiscardHandler)))
	t.Cleanup(func() { require.NoError(t, client.Close()) })
	return client
}

// Channel returns a bare AMQP channel, for what another producer or an operator would do.
func (b *Broker) Channel(t testing.TB) *amqp.Channel {
	conn, err := amqp.Dial(b.URL)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return Must(conn.Channel())
}
