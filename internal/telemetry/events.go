package telemetry

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/millbus/millbus/internal/text"
)

// Event is the name of a counter for sagas, schedules or requests.
type Event string

// The events that are counted.
const (
	SagaStarted   Event = "millbus.saga.started"
	SagaCompleted Event = "millbus.saga.completed"
	SagaTimedOut  Event = "millbus.saga.timeouts"
	ScheduleSent  Event = "millbus.schedule.sent"
	ReplyDropped  Event = "millbus.replies.dropped"
)

const keySaga, keySchedule = "millbus.saga", "millbus.schedule"

var events = map[Event]struct{ label, description string }{
	SagaStarted:   {keySaga, "Saga instances that were started."},
	SagaCompleted: {keySaga, "Saga instances that were completed."},
	SagaTimedOut:  {keySaga, "Saga timeouts that were handled."},
	ScheduleSent:  {keySchedule, "Occurrences of a schedule that were published."},
	ReplyDropped:  {"", "Replies for which no caller was waiting."},
}

func (t *Telemetry) createEventCounters() (err error) {
	t.events = map[Event]metric.Int64Counter{}
	for event, e := range events {
		if t.events[event], err = t.meter.Int64Counter(string(event), metric.WithDescription(e.description)); err != nil {
			return err
		}
	}
	return nil
}

// CountEvent adds to a counter. name is the saga's or the schedule's.
func (t *Telemetry) CountEvent(ctx context.Context, event Event, name string, count int) {
	labels := []attribute.KeyValue{t.service}
	if key := events[event].label; key != "" {
		labels = append(labels, attribute.String(key, name))
	}
	t.events[event].Add(ctx, int64(count), metric.WithAttributes(labels...))
}

// StartSagaSpan starts the span of one step of an instance.
func (t *Telemetry) StartSagaSpan(ctx context.Context, saga, id string) (context.Context, trace.Span) {
	ctx, span := t.tracer.Start(ctx, "saga "+saga)
	if span.IsRecording() {
		span.SetAttributes(attribute.String(keySaga, saga), attribute.String("millbus.saga.id", text.Name(id)))
	}
	return ctx, span
}

// StartScheduleSpan starts the trace of one occurrence.
func (t *Telemetry) StartScheduleSpan(ctx context.Context, schedule string, dueAt time.Time) (context.Context, trace.Span) {
	return t.tracer.Start(ctx, "schedule "+schedule, trace.WithNewRoot(),
		trace.WithAttributes(attribute.String(keySchedule, schedule), attribute.String("millbus.schedule.due_at", dueAt.Format(time.RFC3339))))
}

// StartRequest starts the span of a request. end takes the type of its error, or "", and records its duration.
func (t *Telemetry) StartRequest(ctx context.Context, messageType string) (_ context.Context, end func(errorType string)) {
	typed, startTime := attribute.String(keyType, messageType), time.Now()
	ctx, span := t.tracer.Start(ctx, "request "+messageType, trace.WithSpanKind(trace.SpanKindClient), trace.WithAttributes(t.system, t.getSpanSystem(), typed))
	return ctx, func(errorType string) {
		End(span, errorType)
		t.requestDuration.Record(ctx, time.Since(startTime).Seconds(), metric.WithAttributes(t.service, typed, attribute.Bool("millbus.failed", errorType != "")))
	}
}
