package transport_test

import (
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
)

func TestTemporaryQueueOfACrashedProcessExpires(t *testing.T) {
	testenv.Each(t, testenv.Transports, func(t *testing.T, kind testenv.Transport) {
		broker := testenv.NewBroker(t, kind)
		client, name := broker.Client(t), broker.Name("crashed")
		declare := func(name string) {
			require.NoError(t, client.Prepare(t.Context(), transport.Topology{Queues: []transport.Queue{{Name: name, Temporary: true}}}))
		}
		declare(name)
		if kind.IsRabbitMQ() {
			_, err := broker.Channel(t).QueueDeclare(name, true, false, false, false, amqp.Table{"x-expires": int32(1)})
			assert.ErrorContains(t, err, "'120000'", "the broker's reply names the queue's own x-expires")
			return
		}
		address, table := broker.URL, "millbus_temporary_queues"
		if kind == testenv.Local {
			address, table = "sqlite:"+address, "millbus_local_temporary_queues"
		}
		db := testenv.Must(dburl.Open(address))
		defer db.Close()
		db.MustExec("UPDATE " + table + " SET expires_at = 1")
		declare(broker.Name("next"))
		_, err := client.(transport.Browser).Depth(t.Context(), name)
		assert.ErrorContains(t, err, "does not exist")
		assert.Zero(t, testenv.Must(client.(transport.Browser).Depth(t.Context(), broker.Name("next"))))
	})
}
