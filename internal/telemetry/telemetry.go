// Package telemetry is how one bus reports: its logs, outages, traces and metrics.
package telemetry

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0" // later versions rename messaging.system
	"go.opentelemetry.io/otel/trace"

	"github.com/millbus/millbus/internal/outage"
)

const scope = "github.com/millbus/millbus"

// Outcome is what became of a message. Each has a counter named millbus.messages.<outcome>.
type Outcome string

// The outcomes that are counted.
const (
	Handled       Outcome = "handled"
	Duplicate     Outcome = "repeated"
	Stale         Outcome = "stale"
	Retried       Outcome = "retried"
	Snoozed       Outcome = "snoozed"
	Discarded     Outcome = "discarded"
	Ignored       Outcome = "ignored"
	Expired       Outcome = "expired"
	DeadLettered  Outcome = "dead_lettered"
	ParkedForSaga Outcome = "parked_for_saga"
)

var outcomes = map[Outcome]string{
	Handled:       "Messages whose handler succeeded.",
	Duplicate:     "Deliveries that the inbox stopped as duplicates.",
	Stale:         "Writes that a version check stopped, and saga timeouts that were no longer pending.",
	Retried:       "Failed attempts that were given a cooldown.",
	Snoozed:       "Attempts whose handler asked for a later one.",
	Discarded:     "Messages that a retry rule dropped.",
	Ignored:       "Messages of a type that the listener ignores.",
	Expired:       "Messages that came after their deliver-by time.",
	DeadLettered:  "Messages that became dead letters.",
	ParkedForSaga: "Deliveries that had to wait for their saga instance.",
}

// Telemetry belongs to one bus.
type Telemetry struct {
	Log      *slog.Logger
	Database *outage.Monitor
	Broker   *outage.Monitor

	system          attribute.KeyValue
	service         attribute.KeyValue
	propagator      propagation.TextMapPropagator
	tracer          trace.Tracer
	meter           metric.Meter
	counters        map[Outcome]metric.Int64Counter
	duration        metric.Float64Histogram
	lag             metric.Float64Histogram
	requestDuration metric.Float64Histogram
	events          map[Event]metric.Int64Counter
	standard        standardMetrics
	ofService       []metric.RecordOption
}

// Config holds what the user chose, with defaults filled in.
type Config struct {
	Service    string
	Broker     string
	Log        *slog.Logger
	Propagator propagation.TextMapPropagator
	Tracers    trace.TracerProvider
	Meters     metric.MeterProvider
}

// New makes a bus's instruments.
func New(config Config) (*Telemetry, error) {
	t := &Telemetry{
		Log:        config.Log,
		Database:   outage.NewMonitor(config.Log, "database"),
		Broker:     outage.NewMonitor(config.Log, "broker"),
		system:     semconv.MessagingSystemNameKey.String(config.Broker),
		service:    attribute.String("millbus.service", config.Service),
		propagator: config.Propagator,
		tracer:     config.Tracers.Tracer(scope),
		meter:      config.Meters.Meter(scope),
		counters:   map[Outcome]metric.Int64Counter{},
	}
	t.ofService = []metric.RecordOption{metric.WithAttributes(t.service)}
	var errs []error
	for outcome, description := range outcomes {
		counter, err := t.meter.Int64Counter("millbus.messages."+string(outcome),
			metric.WithUnit("{message}"), metric.WithDescription(description))
		t.counters[outcome], errs = counter, append(errs, err)
	}
	seconds := func(name, description string) metric.Float64Histogram {
		histogram, err := t.meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description),
			metric.WithExplicitBucketBoundaries(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300))
		errs = append(errs, err)
		return histogram
	}
	t.duration = seconds("millbus.handler.duration", "Time of one run of a handler, with its transaction.")
	t.lag = seconds("millbus.outbox.lag", "Time from Publish to the broker's confirm.")
	t.requestDuration = seconds("millbus.request.duration", "Time from a request to its reply or its error.")
	return t, errors.Join(append(errs, t.createEventCounters(), t.createStandardMetrics())...)
}

// CountConfirmed records the time that a message took from Publish to the broker's confirm.
func (t *Telemetry) CountConfirmed(ctx context.Context, lag time.Duration) {
	t.lag.Record(ctx, lag.Seconds(), t.ofService...)
}

// HandlerMetrics counts the messages of one type on one listener.
type HandlerMetrics struct {
	telemetry *Telemetry
	adding    []metric.AddOption
	recording []metric.RecordOption
	spanName  string
	spanStart []trace.SpanStartOption
	// consumed and processed are the attributes of the standard metrics.
	consumed, processed attribute.Set
	// HandledCount is for the listener's rate.
	HandledCount atomic.Int64
}

// NewHandlerMetrics returns the counters for a type that the program has named, never for one read off the wire.
func (t *Telemetry) NewHandlerMetrics(queue, messageType string) *HandlerMetrics {
	destination, typed := attribute.String(keyDestination, queue), attribute.String(keyType, messageType)
	labels := metric.WithAttributes(t.service, destination, typed)
	return &HandlerMetrics{
		telemetry: t, adding: []metric.AddOption{labels}, recording: []metric.RecordOption{labels},
		spanName: "process " + queue, spanStart: t.spanOptions(trace.SpanKindConsumer, "process", destination, typed),
		consumed:  attribute.NewSet(t.listOperationAttributes("receive", t.service, destination)...),
		processed: attribute.NewSet(t.listOperationAttributes("process", t.service, destination)...),
	}
}

// InitCounters makes each counter exist, or its first increase would not show in a rate.
func (s *HandlerMetrics) InitCounters(ctx context.Context) {
	for _, counter := range s.telemetry.counters {
		counter.Add(ctx, 0, s.adding...)
	}
}

// Count adds one message to an outcome.
func (s *HandlerMetrics) Count(ctx context.Context, outcome Outcome) {
	if outcome == Handled {
		s.HandledCount.Add(1)
	}
	s.telemetry.counters[outcome].Add(ctx, 1, s.adding...)
}

// RecordDuration records the time of one attempt, and the type of its error, or "".
func (s *HandlerMetrics) RecordDuration(ctx context.Context, d time.Duration, errorType string) {
	s.recordProcessDuration(ctx, d, errorType)
	s.telemetry.duration.Record(ctx, d.Seconds(), s.recording...)
}

type handlerMetricsKey struct{}

// WithHandlerMetrics lets code inside a handler count towards its stream.
func WithHandlerMetrics(ctx context.Context, s *HandlerMetrics) context.Context {
	return context.WithValue(ctx, handlerMetricsKey{}, s)
}

// Count adds to an outcome of the handler that ctx belongs to, if it belongs to one.
func Count(ctx context.Context, outcome Outcome) {
	if s, ok := ctx.Value(handlerMetricsKey{}).(*HandlerMetrics); ok {
		s.Count(ctx, outcome)
	}
}
