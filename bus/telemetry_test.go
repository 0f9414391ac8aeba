package bus_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestStandardMetricsAndFailedSends(t *testing.T) {
	t.Parallel()
	const messageCount = 20
	w, spans := testharness.OnStore(t, testenv.SQLite), tracetest.NewSpanRecorder()
	setTracer := func(s *testharness.Settings) {
		s.TracerProvider = trace.NewTracerProvider(trace.WithSpanProcessor(spans))
	}
	sender, missing := w.Service(setTracer), w.Broker.Name("missing")
	bus.RouteToQueue[testharness.FollowUpEvent](sender, missing)
	w.Declare()
	w.Start(sender)
	w.Publish(sender, testharness.Keys(messageCount)...)
	testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
	require.NoError(t, sender.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
		return sender.Publish(ctx, tx, testharness.FollowUpEvent{})
	}))
	testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_outbox WHERE hold IS NOT NULL"))

	receiver := w.Service(setTracer)
	w.Listen(receiver, bus.Listener{}).HandleBatch(testharness.RecordAll)
	w.Start(receiver)
	testenv.WaitUntilEqual(t, messageCount, w.Counted("handled"))
	var failedSends []string
	for _, span := range spans.Ended() {
		if span.Status().Description != "" {
			failedSends = append(failedSends, span.Name()+" "+span.Status().Description)
		}
	}
	assert.Contains(t, failedSends, "send "+missing+" millbus.NotTaken")

	counts := map[string]int64{}
	for _, name := range []string{"messaging.client.sent.messages", "messaging.client.consumed.messages"} {
		for _, point := range w.CollectMetric(name).(metricdata.Sum[int64]).DataPoints {
			counts[point.Attributes.Encoded(attribute.DefaultEncoder())] = point.Value
		}
	}
	const series = "messaging.destination.name=%s,messaging.operation.name=%s,messaging.operation.type=%[2]s,messaging.system.name=local,millbus.service=test"
	assert.EqualValues(t, messageCount, counts[fmt.Sprintf(series, w.Exchange, "send")])
	assert.EqualValues(t, messageCount, counts[fmt.Sprintf(series, w.Queue, "receive")])
	assert.Positive(t, counts["error.type=millbus.NotTaken,"+fmt.Sprintf(series, missing, "send")])
	for _, name := range []string{"messaging.client.operation.duration", "messaging.process.duration"} {
		assert.NotEmpty(t, w.CollectMetric(name).(metricdata.Histogram[float64]).DataPoints, name)
	}
}
