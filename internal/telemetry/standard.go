package telemetry

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/semconv/v1.45.0/messagingconv"
	"go.opentelemetry.io/otel/trace"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/transport"
)

// standardMetrics are those of OpenTelemetry's messaging conventions.
type standardMetrics struct {
	sent              messagingconv.ClientSentMessages
	consumed          messagingconv.ClientConsumedMessages
	operationDuration messagingconv.ClientOperationDuration
	processDuration   messagingconv.ProcessDuration
}

func (t *Telemetry) createStandardMetrics() error {
	buckets := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10) // the conventions' advice
	var errs [4]error
	t.standard.sent, errs[0] = messagingconv.NewClientSentMessages(t.meter)
	t.standard.consumed, errs[1] = messagingconv.NewClientConsumedMessages(t.meter)
	t.standard.operationDuration, errs[2] = messagingconv.NewClientOperationDuration(t.meter, buckets)
	t.standard.processDuration, errs[3] = messagingconv.NewProcessDuration(t.meter, buckets)
	return errors.Join(errs[:]...)
}

func (t *Telemetry) listOperationAttributes(operation string, more ...attribute.KeyValue) []attribute.KeyValue {
	return append(more, t.system, semconv.MessagingOperationName(operation), semconv.MessagingOperationTypeKey.String(operation))
}

func addErrorType(set attribute.Set, errorType string) attribute.Set {
	if errorType == "" {
		return set
	}
	return attribute.NewSet(append(set.ToSlice(), semconv.ErrorTypeKey.String(errorType))...)
}

// CountConsumed counts a delivery from the broker.
func (s *HandlerMetrics) CountConsumed(ctx context.Context) {
	s.telemetry.standard.consumed.AddSet(ctx, 1, s.consumed)
}

func (s *HandlerMetrics) recordProcessDuration(ctx context.Context, d time.Duration, errorType string) {
	s.telemetry.standard.processDuration.RecordSet(ctx, d.Seconds(), addErrorType(s.processed, errorType))
}

// Instrument returns a client whose sends are counted, timed and traced.
func (t *Telemetry) Instrument(client transport.Client) transport.Client {
	return instrumentedClient{client, t}
}

type instrumentedClient struct {
	transport.Client
	telemetry *Telemetry
}

func (c instrumentedClient) Send(ctx context.Context, messages []transport.Outgoing) []error {
	t, startTime := c.telemetry, time.Now()
	results := c.Client.Send(ctx, messages)
	t.RecordSends(ctx, messages, results, startTime)
	return results
}

// sendSeries identifies the attributes of a send.
type sendSeries struct{ destination, errorType string }

func newSendSeries(to transport.Destination, result error) (series sendSeries) {
	if to.Exchange != "" || !to.AllowNoSubscriber { // each caller's reply queue would add a series
		series.destination = cmp.Or(to.Exchange, to.Queue)
	}
	switch {
	case errors.Is(result, transport.ErrNotTaken):
		series.errorType = "millbus.NotTaken"
	case errors.Is(result, transport.ErrRefused):
		series.errorType = "millbus.Refused"
	case result != nil:
		series.errorType = "millbus.Unavailable"
	}
	return series
}

func (t *Telemetry) getSendAttributes(series sendSeries) attribute.Set {
	attributes := t.listOperationAttributes("send", t.service)
	if series.destination != "" {
		attributes = append(attributes, attribute.String(keyDestination, series.destination))
	}
	return addErrorType(attribute.NewSet(attributes...), series.errorType)
}

// RecordSends records one call that sent messages, with a span for each that is part of a trace.
func (t *Telemetry) RecordSends(ctx context.Context, messages []transport.Outgoing, results []error, startTime time.Time) {
	counts, isMeasured := map[sendSeries]int64{}, t.standard.sent.Enabled(ctx) || t.standard.operationDuration.Enabled(ctx)
	for i, m := range messages {
		isTraced := m.Headers[contracts.HeaderTraceParent] != ""
		if !isMeasured && !isTraced {
			continue
		}
		series := newSendSeries(m.To, results[i])
		counts[series]++
		if isTraced {
			name := cmp.Or(m.To.Exchange, m.To.Queue)
			options := t.spanOptions(trace.SpanKindClient, "send", append(identify(m.Envelope), attribute.String(keyDestination, name))...)
			_, span := t.tracer.Start(t.Extract(ctx, m.Envelope), strings.TrimSpace("send "+series.destination), append(options, trace.WithTimestamp(startTime))...)
			End(span, series.errorType)
		}
	}
	for series, count := range counts {
		attributes := t.getSendAttributes(series)
		t.standard.sent.AddSet(ctx, count, attributes)
		t.standard.operationDuration.RecordSet(ctx, time.Since(startTime).Seconds(), attributes)
	}
}

// CountSentInTx counts the messages that were written to their queues. unsent has the others, in order.
func (t *Telemetry) CountSentInTx(ctx context.Context, messages, unsent []transport.Outgoing) {
	if !t.standard.sent.Enabled(ctx) {
		return
	}
	for _, m := range messages {
		if len(unsent) > 0 && unsent[0].ID == m.ID && unsent[0].To.Equal(m.To) {
			unsent = unsent[1:]
		} else {
			t.standard.sent.AddSet(ctx, 1, t.getSendAttributes(newSendSeries(m.To, nil)))
		}
	}
}
