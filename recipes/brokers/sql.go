// Package brokers has one recipe for each Watermill Pub/Sub that is tested as a transport.
package brokers

import (
	"crypto/sha256"
	"database/sql"
	"fmt"
	"strings"
	"time"

	wmsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/transport/pubsub"
)

// PostgreSQL truncates a table's name to 63 bytes, so topics of at least these lengths can share a table.
const (
	sharedMessagesTopicBytes = 63 - len("watermill_")
	sharedOffsetsTopicBytes  = 63 - len("watermill_offsets_")
)

// PostgreSQL keeps each topic in a table, so that no broker is needed.
func PostgreSQL(db *sql.DB) (message.Publisher, pubsub.Subscribers, error) {
	schema := messageSchema{wmsql.DefaultPostgreSQLSchema{GenerateMessagesTableName: getRelationName}}
	publisher, err := wmsql.NewPublisher(db, wmsql.PublisherConfig{SchemaAdapter: schema, AutoInitializeSchema: true}, nil)
	return publisher, func(queue string) (message.Subscriber, error) {
		return wmsql.NewSubscriber(db, wmsql.SubscriberConfig{
			ConsumerGroup: queue, SchemaAdapter: schema, OffsetsAdapter: offsetsAdapter{},
			InitializeSchema: true, PollInterval: 100 * time.Millisecond,
		}, nil)
	}, err
}

func hashName(name string) string { return fmt.Sprintf("%.16x", sha256.Sum256([]byte(name))) }

func getTableName(topic string) string { return wmsql.DefaultPostgreSQLSchema{}.MessagesTable(topic) }

// getRelationName returns the topic's table, or for a long topic a view of its rows in a shared table.
func getRelationName(topic string) string {
	if len(topic) < sharedMessagesTopicBytes {
		return getTableName(topic)
	}
	return fmt.Sprintf(`"watermill_%.20s#%s"`, topic, hashName(topic)) // no topic contains "#"
}

// messageSchema replaces the default schema's JSON column and its id of 36 characters.
type messageSchema struct{ wmsql.DefaultPostgreSQLSchema }

func (messageSchema) SchemaInitializingQueries(topic string) []wmsql.Query {
	queries := []wmsql.Query{{Query: `CREATE TABLE IF NOT EXISTS ` + getTableName(topic) + ` (
		"offset" BIGSERIAL, uuid TEXT NOT NULL, created_at TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP,
		payload BYTEA, metadata JSON, transaction_id xid8 NOT NULL, PRIMARY KEY (transaction_id, "offset"))`}}
	if len(topic) < sharedMessagesTopicBytes {
		return queries
	}
	// A row without a topic_hash was inserted directly, and every topic of the table receives it. watermill-sql
	// has refused any topic that contains a quote.
	createView := fmt.Sprintf(`BEGIN
		IF to_regclass('%[2]s') IS NULL THEN
			ALTER TABLE %[1]s ADD COLUMN IF NOT EXISTS topic_hash TEXT;
			CREATE OR REPLACE VIEW %[2]s AS SELECT * FROM %[1]s WHERE topic_hash IS NULL OR topic_hash = '%[3]s';
			ALTER VIEW %[2]s ALTER COLUMN topic_hash SET DEFAULT '%[3]s';
		END IF;
	END`, getTableName(topic), getRelationName(topic), hashName(topic))
	return append(queries, wmsql.Query{Query: "DO '" + strings.ReplaceAll(createView, "'", "''") + "'"})
}

// offsetsAdapter gives each long topic its own row in a shared offsets table.
type offsetsAdapter struct {
	wmsql.DefaultPostgreSQLOffsetsAdapter
}

func getOffsetKey(topic, group string) string {
	if len(topic) < sharedOffsetsTopicBytes {
		return group
	}
	return fmt.Sprintf("%.200s#%s", group, hashName(topic+"#"+group))
}

func (a offsetsAdapter) NextOffsetQuery(topic, group string) wmsql.Query {
	return a.DefaultPostgreSQLOffsetsAdapter.NextOffsetQuery(topic, getOffsetKey(topic, group))
}

func (a offsetsAdapter) AckMessageQuery(topic string, row wmsql.Row, group string) wmsql.Query {
	return a.DefaultPostgreSQLOffsetsAdapter.AckMessageQuery(topic, row, getOffsetKey(topic, group))
}

// BeforeSubscribingQueries starts from the offset under the group's plain name, if that is a message of this topic.
func (a offsetsAdapter) BeforeSubscribingQueries(topic, group string) []wmsql.Query {
	key := getOffsetKey(topic, group)
	queries := a.DefaultPostgreSQLOffsetsAdapter.BeforeSubscribingQueries(topic, key)
	if key == group {
		return queries
	}
	copyOffset := wmsql.Query{Args: []any{key, group}, Query: fmt.Sprintf(`
		INSERT INTO %[1]s (consumer_group, offset_acked, last_processed_transaction_id)
		SELECT $1::text, m."offset", m.transaction_id FROM %[1]s o
		JOIN %[2]s m ON (m.transaction_id, m."offset") = (o.last_processed_transaction_id, o.offset_acked)
		WHERE o.consumer_group = $2 ON CONFLICT DO NOTHING`, a.MessagesOffsetsTable(topic), getRelationName(topic))}
	return append([]wmsql.Query{copyOffset}, queries...)
}
