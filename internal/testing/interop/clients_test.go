package interop

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cloudevents/sdk-go/v2/event"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func runClient(t *testing.T, program string, args ...string) string {
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Env = append(os.Environ(), "NODE_PATH="+filepath.Join(testenv.RequireEnv(t, servers.BinVariable), "node_modules"))
	var errOut strings.Builder
	cmd.Stderr = &errOut
	output, err := cmd.Output()
	require.NoError(t, err, errOut.String())
	return string(output)
}

// publishCloudEvent sends one event to a new queue, once for each option.
func publishCloudEvent(t *testing.T, w *testharness.Fixture, modes ...bus.RouteOption) (queue string) {
	b, queue := w.NewBus(), w.Broker.Name("events-out")
	for i, mode := range modes {
		bus.Route[testharness.FollowUpEvent](b, w.Broker.Name(fmt.Sprint("out", i)), mode, bus.DeclareQueues(queue))
	}
	w.Start(b)
	testharness.Commit(t.Context(), t, b, testharness.FollowUpEvent{Key: "é"}, bus.WithID("7"), bus.WithKey("k"))
	testenv.WaitUntilEqual(t, len(modes), testharness.Depth(w.InQueue(queue)))
	return queue
}

func TestNodeClients(t *testing.T) {
	w := testharness.OnStore(t, testenv.Postgres)
	w.Consumer(bus.Listener{}, testharness.Record)
	events := publishCloudEvent(t, w, bus.CloudEventsBinary(), bus.CloudEventsStructured())
	assert.Equal(t, strings.Repeat("7 /test Test.Echo k é\n", 2), runClient(t, "node", "testdata/node.cjs", w.Broker.URL, w.Queue, events))
	w.WaitForProcessedKeys("node binary", "node structured", "nest")
}

func TestPythonClients(t *testing.T) {
	w := testharness.OnStore(t, testenv.Postgres)
	w.Consumer(bus.Listener{DefaultType: testharness.EventType}, testharness.Record)
	runClient(t, filepath.Join(testenv.RequireEnv(t, servers.BinVariable), "python3"), "testdata/producers.py", w.Broker.URL, w.Queue)
	testenv.WaitUntilEqual(t, 1, w.Counted("repeated"))
	w.WaitForProcessedKeys("celery", "celery compressed", "pika")
}

func TestGoCloudEventsSDK(t *testing.T) {
	w := testharness.OnStore(t, testenv.Postgres)
	w.Consumer(bus.Listener{}, testharness.Record)
	channel := w.Broker.Channel(t)
	delivery, _, err := channel.Get(publishCloudEvent(t, w, bus.CloudEventsStructured()), true)
	require.NoError(t, err)
	var e event.Event
	require.NoError(t, json.Unmarshal(delivery.Body, &e))
	require.NoError(t, e.Validate())
	assert.JSONEq(t, `{"key": "é"}`, string(e.Data()))
	assert.WithinDuration(t, time.Now(), e.Time(), testenv.DefaultTimeout)

	e.SetType(testharness.EventType)
	for id, data := range map[string]any{"json": testharness.Event{Key: "json"}, "base64": []byte(`{"key": "base64"}`)} {
		e.SetID(id)
		e.DataBase64 = false
		require.NoError(t, e.SetData(event.ApplicationJSON, data))
		require.NoError(t, channel.Publish("", w.Queue, false, false, amqp.Publishing{ContentType: event.ApplicationCloudEventsJSON, Body: testenv.Must(json.Marshal(e))}))
	}
	w.WaitForProcessedKeys("json", "base64")
}

func TestMillbusReadsItsOwnCloudEvents(t *testing.T) {
	w := testharness.OnStore(t, testenv.Postgres)
	s := w.Service()
	queue, keys := publishCloudEvent(t, w, bus.CloudEventsStructured(), bus.CloudEventsBinary()), make(chan string, 2)
	w.Listen(s, bus.Listener{Queue: queue}).HandleFollowUp(func(_ context.Context, _ testharness.Tx, e testharness.FollowUpEvent) error {
		keys <- e.Key
		return nil
	})
	w.Start(s)
	assert.Equal(t, "é", testenv.Receive(t, keys))
	testenv.WaitUntilEqual(t, 1, w.Counted("repeated"))
}
