package telemetry

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

// Gauge is the name of a statistic that is read when metrics are collected.
type Gauge string

// The gauges.
const (
	Pending      Gauge = "millbus.outbox.pending"
	Held         Gauge = "millbus.outbox.held"
	Scheduled    Gauge = "millbus.outbox.scheduled"
	Waiting      Gauge = "millbus.inbox.waiting"
	OldestAge    Gauge = "millbus.outbox.oldest_age"
	Parked       Gauge = "millbus.inbox.parked"
	DeadLetters  Gauge = "millbus.dead_letters.depth"
	ServerUp     Gauge = "millbus.connection.up"
	ListenerUp   Gauge = "millbus.listener.up"
	Paused       Gauge = "millbus.listener.paused"
	BreakerOpen  Gauge = "millbus.listener.breaker_open"
	SagasRunning Gauge = "millbus.saga.running"
	ScheduleLag  Gauge = "millbus.schedule.overdue"
)

var gauges = map[Gauge]struct{ unit, label, description string }{
	Pending:      {"{message}", "", "Messages that the broker has not yet confirmed."},
	Held:         {"{message}", "", "Messages that the relay holds."},
	Scheduled:    {"{message}", "", "Messages that are not due yet."},
	Waiting:      {"{message}", keyDestination, "Messages that wait in the inbox for an earlier one of their key."},
	OldestAge:    {"s", "", "Age of the oldest message in the outbox."},
	Parked:       {"{message}", keyDestination, "Messages that wait in the inbox for their next attempt."},
	DeadLetters:  {"{message}", keyDestination, "A listener's dead letters."},
	ServerUp:     {"", "millbus.server", "1 if the server answers."},
	ListenerUp:   {"", keyDestination, "1 unless the listener has lost its queue."},
	Paused:       {"", keyDestination, "1 while the listener is paused."},
	BreakerOpen:  {"", keyDestination, "1 while the listener's circuit breaker is open in this process."},
	SagasRunning: {"{instance}", keySaga, "Saga instances that have started and are not completed."},
	ScheduleLag:  {"s", keySchedule, "How long a schedule's next occurrence has been due."},
}

// Report sets a gauge. For one that has a label, labelValue is the listener, the server, the saga or the schedule.
type Report func(gauge Gauge, labelValue string, value float64, more ...attribute.KeyValue)

// Observe has read called at each collection, until the registration is undone.
func (t *Telemetry) Observe(read func(context.Context, Report)) (metric.Registration, error) {
	made := map[Gauge]metric.Float64Observable{}
	var all []metric.Observable
	for name, g := range gauges {
		instrument, err := t.meter.Float64ObservableGauge(string(name), metric.WithUnit(g.unit), metric.WithDescription(g.description))
		if err != nil {
			return nil, err
		}
		made[name], all = instrument, append(all, instrument)
	}
	return t.meter.RegisterCallback(func(ctx context.Context, observer metric.Observer) error {
		read(ctx, func(gauge Gauge, of string, value float64, more ...attribute.KeyValue) {
			labels := append([]attribute.KeyValue{t.service}, more...)
			if key := gauges[gauge].label; key != "" {
				labels = append(labels, attribute.String(key, of))
			}
			observer.ObserveFloat64(made[gauge], value, metric.WithAttributes(labels...))
		})
		return nil
	}, all...)
}
