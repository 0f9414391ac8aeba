package pubsub_test

import (
	"log/slog"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/pubsub"
)

func TestReservedBytesPauseIntake(t *testing.T) {
	broker := gochannel.NewGoChannel(gochannel.Config{Persistent: true}, watermill.NopLogger{})
	client := testenv.Must(pubsub.New(broker, func(string) (message.Subscriber, error) { return broker, nil }).Open("test", slog.New(slog.DiscardHandler)))
	defer client.Close()
	require.NoError(t, client.Publish("events", message.NewMessage("a", nil)))
	subscriber := client.Subscriber(transport.Queue{Name: "queue"})
	defer subscriber.Close()
	release := consume.ReserveBytes(subscriber, 65<<20)
	messages := testenv.Must(subscriber.Subscribe(t.Context(), "events"))
	select {
	case <-messages:
		t.Fatal("a message was delivered while the byte budget was exceeded")
	case <-time.After(200 * time.Millisecond):
	}
	release()
	require.Equal(t, "a", testenv.Receive(t, messages).UUID)
}
