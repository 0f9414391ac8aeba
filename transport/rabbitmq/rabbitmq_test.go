package rabbitmq

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
)

// The model is the broker: it knows which tags are open, and closes the channel over one that is not.
func TestMultipleAckCoversOnlySettledDeliveries(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		var tracker ackTracker
		open := map[uint64]bool{}
		var order []uint64
		for tag := range uint64(40) {
			open[tag+1] = true
			order = slices.Insert(order, max(len(order)-random.IntN(6), 0), tag+1)
		}
		for batch := range slices.Chunk(order, 1+random.IntN(8)) {
			split := min(random.IntN(2), len(batch))
			nacked, acked := batch[:split], batch[split:]
			multipleTag, individualTags := tracker.settle(acked, nacked)
			for _, tag := range nacked {
				delete(open, tag)
			}
			require.True(t, multipleTag == 0 || open[multipleTag], "seed %d", seed)
			covered := slices.Clone(individualTags)
			for tag := range open {
				if tag <= multipleTag {
					covered = append(covered, tag)
				}
			}
			require.ElementsMatch(t, acked, covered, "seed %d", seed)
			for _, tag := range covered {
				delete(open, tag)
			}
		}
		require.Empty(t, tracker.above)
	}
}

func TestHeadersOfAnyTypeAreRead(t *testing.T) {
	m, err := Marshaler{}.Unmarshal(amqp.Delivery{Headers: amqp.Table{
		"nil": nil, "bool": true, "int": int64(-7), "float": 1.5, "bytes": []byte("\xff"), "decimal": amqp.Decimal{Scale: 2, Value: 19990},
		"time": time.Unix(0, 0), "table": amqp.Table{"count": 1}, "array": []any{"a", 1}, contracts.HeaderWatermillID: int32(42),
	}})
	require.NoError(t, err)
	assert.Equal(t, "42", m.UUID)
	assert.EqualValues(t, map[string]string{
		"nil": "", "bool": "true", "int": "-7", "float": "1.5", "bytes": "\xff", "decimal": "199.90",
		"time": "1970-01-01T00:00:00Z", "table": `{"count":1}`, "array": `["a",1]`,
	}, m.Metadata)
}

func TestACopyCarriesNothingThatTheBrokerActsOn(t *testing.T) {
	m, _ := Marshaler{}.Unmarshal(amqp.Delivery{
		MessageId: "id", Type: "Type", UserId: "other", Priority: 9, DeliveryMode: amqp.Transient,
		Headers: amqp.Table{"CC": []any{"elsewhere"}, "name": "Jane"},
	})
	copied, err := Marshaler{}.Marshal(m)
	require.NoError(t, err)
	assert.Equal(t, amqp.Publishing{MessageId: "id", Type: "Type", DeliveryMode: amqp.Persistent, Headers: amqp.Table{
		"original-CC": `["elsewhere"]`, "name": "Jane", contracts.HeaderWatermillID: "id",
	}}, copied)
}

func FuzzEnvelope(f *testing.F) {
	f.Add("id", "Type", "key", "value")
	f.Add(strings.Repeat("i", 256), strings.Repeat("t", 256), contracts.HeaderCorrelationID, strings.Repeat("c", 256))
	f.Add("", "\x00", strings.Repeat("k", 256), "\xff")
	f.Fuzz(func(t *testing.T, id, messageType, key, value string) {
		sent := contracts.Envelope{ID: id, Headers: contracts.Headers{key: value}}
		sent.Headers[contracts.HeaderType] = messageType
		p, err := Marshaler{}.Marshal(sent.Message())
		if len(key) > contracts.MaxNameBytes {
			require.Error(t, err)
			return
		}
		require.NoError(t, p.Headers.Validate())
		require.LessOrEqual(t, max(len(p.MessageId), len(p.Type), len(p.ContentType), len(p.CorrelationId)), contracts.MaxNameBytes)

		m, err := Marshaler{}.Unmarshal(amqp.Delivery{
			MessageId: p.MessageId, Type: p.Type, ContentType: p.ContentType, CorrelationId: p.CorrelationId, Headers: p.Headers,
		})
		require.NoError(t, err)
		got := contracts.FromMessage(m)
		require.Equal(t, []string{id, sent.Type()}, []string{got.ID, got.Type()})
		if key != contracts.HeaderWatermillID && !contracts.IsBrokerHeader(key) {
			require.Equal(t, sent.Headers[key], got.Headers[key])
		}
	})
}
