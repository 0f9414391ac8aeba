package telemetry

import (
	"context"
	"strconv"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/text"
)

const (
	keyDestination = string(semconv.MessagingDestinationNameKey)
	keyID          = string(semconv.MessagingMessageIDKey)
	keyType        = "millbus.message.type"
)

func (t *Telemetry) spanOptions(kind trace.SpanKind, operation string, more ...attribute.KeyValue) []trace.SpanStartOption {
	return []trace.SpanStartOption{trace.WithSpanKind(kind), trace.WithAttributes(t.listOperationAttributes(operation, append(more, t.getSpanSystem())...)...)}
}

func (t *Telemetry) getSpanSystem() attribute.KeyValue {
	return attribute.KeyValue{Key: "messaging.system", Value: t.system.Value} // its released name, which the conventions have since changed
}

// PublishTracer traces the publishing of one type.
type PublishTracer struct {
	telemetry *Telemetry
	spanName  string
	spanStart []trace.SpanStartOption
}

// NewPublishTracer returns the tracer for one route.
func (t *Telemetry) NewPublishTracer(destination, messageType string) *PublishTracer {
	return &PublishTracer{t, "create " + destination, t.spanOptions(trace.SpanKindProducer, "create",
		attribute.String(keyDestination, destination), attribute.String(keyType, messageType))}
}

// Create starts a message's span, and writes its context into the headers.
func (o *PublishTracer) Create(ctx context.Context, e contracts.Envelope) trace.Span {
	ctx, span := o.telemetry.tracer.Start(ctx, o.spanName, o.spanStart...)
	if span.IsRecording() {
		span.SetAttributes(identify(e)...)
	}
	o.telemetry.propagator.Inject(ctx, propagation.MapCarrier(e.Headers))
	if parent, ok := e.Headers[contracts.HeaderTraceParent]; ok {
		e.Headers[contracts.HeaderParentID] = parent
	}
	return span
}

// Process starts the span of one run. A lone message's context becomes the run's; a batch links to the
// span of each of its messages.
func (s *HandlerMetrics) Process(ctx context.Context, attempt int, messages []contracts.Envelope) (context.Context, trace.Span) {
	if len(messages) == 1 {
		ctx = s.telemetry.Extract(ctx, messages[0])
	}
	ctx, span := s.telemetry.tracer.Start(ctx, s.spanName, s.spanStart...)
	switch {
	case !span.IsRecording():
	case len(messages) == 1:
		span.SetAttributes(append(identify(messages[0]), attribute.Int("millbus.attempt", attempt))...)
	default:
		span.SetAttributes(semconv.MessagingBatchMessageCount(len(messages)))
		s.linkMessages(ctx, span, messages)
	}
	return ctx, span
}

// maxSpanLinks is the SDK's default limit, past which it drops a span's oldest links.
const maxSpanLinks = 128

// linkMessages puts the links that do not fit on span on children of it.
func (s *HandlerMetrics) linkMessages(ctx context.Context, span trace.Span, messages []contracts.Envelope) {
	for start := 0; start < len(messages); start += maxSpanLinks {
		if start > 0 {
			_, span = s.telemetry.tracer.Start(ctx, "batch links")
		}
		for _, m := range messages[start:min(start+maxSpanLinks, len(messages))] {
			span.AddLink(trace.LinkFromContext(s.telemetry.Extract(context.Background(), m)))
		}
		if start > 0 {
			span.End()
		}
	}
}

// End ends a span. It names the kind of a failure, and leaves out its text, which may hold user data.
func End(span trace.Span, errorType string) {
	if errorType != "" {
		span.SetAttributes(attribute.String("error.type", errorType))
		span.SetStatus(codes.Error, errorType)
	}
	span.End()
}

func identify(e contracts.Envelope) []attribute.KeyValue {
	attributes := []attribute.KeyValue{
		attribute.String(keyID, text.Name(e.ID)),
		semconv.MessagingMessageConversationID(text.Name(e.Headers[contracts.HeaderCorrelationID])),
	}
	if tenant := e.Tenant(); tenant != "" {
		attributes = append(attributes, attribute.String("millbus.tenant", text.Name(tenant)))
	}
	return attributes
}

// Extract returns ctx with the trace and the other values that a message carries.
func (t *Telemetry) Extract(ctx context.Context, e contracts.Envelope) context.Context {
	return t.propagator.Extract(ctx, incomingCarrier{propagation.MapCarrier(e.Headers)})
}

// FormatPropagatedFields returns a text that is equal for messages from which the propagator reads the same, apart from their traces.
func (t *Telemetry) FormatPropagatedFields(e contracts.Envelope) string {
	carrier := &recordingCarrier{MapCarrier: propagation.MapCarrier(e.Headers)}
	t.propagator.Extract(context.Background(), carrier) // a propagator's Fields may not list all that it reads
	return string(carrier.read)
}

type recordingCarrier struct {
	propagation.MapCarrier
	read []byte
}

func (c *recordingCarrier) Get(key string) string {
	if key == contracts.HeaderTraceParent || key == contracts.HeaderTraceState {
		return ""
	}
	value := c.MapCarrier.Get(key)
	if value != "" {
		c.read = strconv.AppendQuote(strconv.AppendQuote(c.read, key), value)
	}
	return value
}

// incomingCarrier also finds the trace context where Wolverine puts it.
type incomingCarrier struct{ propagation.MapCarrier }

func (c incomingCarrier) Get(key string) string {
	value := c.MapCarrier.Get(key)
	if value == "" && key == contracts.HeaderTraceParent {
		return c.MapCarrier.Get(contracts.HeaderParentID)
	}
	return value
}
