package telemetry

import (
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/metric/noop"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/millbus/millbus/contracts"
)

func TestALargeBatchLosesNoLink(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	telemetry, err := New(Config{Log: slog.Default(), Propagator: propagation.TraceContext{}, Tracers: trace.NewTracerProvider(trace.WithSpanProcessor(spans)), Meters: noop.NewMeterProvider()})
	require.NoError(t, err)
	messages := make([]contracts.Envelope, 300)
	for i := range messages {
		messages[i].Headers = contracts.Headers{}
		telemetry.NewPublishTracer("exchange", "type").Create(t.Context(), messages[i])
	}
	_, batchSpan := telemetry.NewHandlerMetrics("queue", "type").Process(t.Context(), 1, messages)
	batchSpan.End()
	linkCount := 0
	for _, span := range spans.Ended() {
		assert.Equal(t, batchSpan.SpanContext().TraceID(), span.SpanContext().TraceID())
		linkCount += len(span.Links())
	}
	assert.Equal(t, len(messages), linkCount)
}
