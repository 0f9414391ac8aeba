package brokers

import (
	"fmt"
	"strings"
	"testing"
	"time"

	wmnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	wmsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

// assertReceived subscribes, acks the expected messages, and returns once the acks are stored.
func assertReceived(t *testing.T, db *testenv.Database, subscriber message.Subscriber, topic string, expectedIDs ...string) {
	t.Helper()
	defer subscriber.Close()
	messages := testenv.Must(subscriber.Subscribe(t.Context(), topic))
	for _, id := range expectedIDs {
		m := testenv.Receive(t, messages)
		m.Ack()
		require.Equal(t, id, m.UUID)
	}
	lastMessage := fmt.Sprintf(`"watermill_offsets_%[1]s" o JOIN "watermill_%[1]s" m ON m.transaction_id = o.last_processed_transaction_id AND m.uuid = '%s'`,
		topic, expectedIDs[len(expectedIDs)-1])
	testenv.WaitUntilEqual(t, 1, db.Rows(lastMessage))
}

func TestTopicsWithALongCommonPrefix(t *testing.T) {
	t.Parallel()
	server := testenv.StartDedicatedServer(t, servers.Postgres)
	// PostgreSQL truncates the name of the offsets table after 45 bytes of the topic, and of the messages table after 53.
	for _, prefixLength := range []int{44, 45, 53, 200} {
		t.Run(fmt.Sprint(prefixLength), func(t *testing.T) {
			db := testenv.DatabaseOn(t, testenv.Postgres, server.URL)
			prefix := "$$" + strings.Repeat("x", prefixLength-2)
			existingTopic, newTopic := prefix+"a", prefix+"b"

			// An earlier version of the recipe has consumed one of two messages.
			oldPublisher := testenv.Must(wmsql.NewPublisher(db.DB.DB, wmsql.PublisherConfig{SchemaAdapter: oldSchema{}, AutoInitializeSchema: true}, nil))
			require.NoError(t, oldPublisher.Publish(existingTopic, message.NewMessage("consumed", nil)))
			assertReceived(t, db, testenv.Must(wmsql.NewSubscriber(db.DB.DB, wmsql.SubscriberConfig{
				ConsumerGroup: "queue", SchemaAdapter: oldSchema{}, OffsetsAdapter: wmsql.DefaultPostgreSQLOffsetsAdapter{}, InitializeSchema: true,
			}, nil)), existingTopic, "consumed")

			publisher, subscribers, err := PostgreSQL(db.DB.DB)
			require.NoError(t, err)
			require.NoError(t, publisher.Publish(newTopic, message.NewMessage("b1", nil)))
			require.NoError(t, publisher.Publish(existingTopic, message.NewMessage("a1", nil)))
			require.NoError(t, publisher.Publish(newTopic, message.NewMessage("b2", nil)))
			assertReceived(t, db, testenv.Must(subscribers("queue")), newTopic, "b1", "b2")
			require.NoError(t, oldPublisher.Publish(existingTopic, message.NewMessage("a2", nil)))
			assertReceived(t, db, testenv.Must(subscribers("queue")), existingTopic, "a1", "a2")
		})
	}
}

// oldSchema is the schema of the recipe before it handled long topics.
type oldSchema struct{ wmsql.DefaultPostgreSQLSchema }

func (s oldSchema) SchemaInitializingQueries(topic string) []wmsql.Query {
	return []wmsql.Query{{Query: `CREATE TABLE IF NOT EXISTS ` + s.MessagesTable(topic) + ` (
		"offset" BIGSERIAL, uuid TEXT NOT NULL, created_at TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP,
		payload BYTEA, metadata JSON, transaction_id xid8 NOT NULL, PRIMARY KEY (transaction_id, "offset"))`}}
}

func TestNATSConsumerOutlivesAReplica(t *testing.T) {
	t.Parallel()
	w, _ := newWorld(t, "nats")
	first, _ := w.Consumer(bus.Listener{}, testharness.Record)
	keys := testharness.Keys(30)
	w.Publish(first, keys[:10]...)
	w.WaitForProcessedKeys(keys[:10]...)
	second, _ := w.Consumer(bus.Listener{}, testharness.Record)
	require.NoError(t, first.Stop())
	w.Publish(second, keys[10:20]...)
	w.WaitForProcessedKeys(keys[:20]...)

	require.NoError(t, second.Stop())
	third, _ := w.Consumer(bus.Listener{}, testharness.Record)
	w.Publish(third, keys[20:]...)
	w.WaitForProcessedKeys(keys...)
	assert.Zero(t, w.Counted("repeated")(), "the stream was replayed")
}

// An earlier version of the recipe let nats.go create the consumer, and so delete it.
func TestNATSConsumerIsRecreatedAfterAnOldReplicaDeletesIt(t *testing.T) {
	t.Parallel()
	w, server := newWorld(t, "nats")
	oldReplica := testenv.Must(wmnats.NewSubscriber(wmnats.SubscriberConfig{
		URL: server.URL, QueueGroupPrefix: w.Queue, JetStream: wmnats.JetStreamConfig{AutoProvision: true, DurablePrefix: w.Queue},
	}, nil))
	testenv.Must(oldReplica.Subscribe(t.Context(), w.Exchange))
	s, _ := w.Consumer(bus.Listener{}, testharness.Record)
	var keys []string
	testenv.WaitUntilEqual(t, true, func() bool {
		keys = append(keys, fmt.Sprint(len(keys)))
		w.Publish(s, keys[len(keys)-1])
		return len(w.ListProcessedKeys()) > 0
	}, "the new replica shares the consumer")
	require.NoError(t, oldReplica.Close())
	w.Publish(s, "last")
	w.WaitForProcessedKeys(append(keys, "last")...)
}

func TestNATSMessageIsNotAckedByClosing(t *testing.T) {
	t.Parallel()
	server := testenv.StartDedicatedServer(t, servers.NATS)
	publisher, subscribers, err := JetStream(server.URL)
	require.NoError(t, err)
	defer publisher.Close()
	subscriber := testenv.Must(subscribers("queue"))
	messages := testenv.Must(subscriber.Subscribe(t.Context(), "events"))
	require.NoError(t, publisher.Publish("events", message.NewMessage("a", nil)))
	unacked := testenv.Receive(t, messages)
	require.NoError(t, subscriber.Close())
	testenv.Receive(t, unacked.Context().Done())

	conn := testenv.Must(nats.Connect(server.URL))
	defer conn.Close()
	js := testenv.Must(conn.JetStream())
	assert.Never(t, func() bool {
		info, err := js.ConsumerInfo("events", "queue")
		return err != nil || info.NumAckPending != 1
	}, 300*time.Millisecond, 50*time.Millisecond)
}
