package bus

import (
	"cmp"
	"context"
	"reflect"
	"slices"
	"time"

	"go.opentelemetry.io/otel/propagation"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/testhook"
	"github.com/millbus/millbus/transport"
)

// newTestView returns what bustest may see of the bus.
func (c *core) newTestView(t *tasks) testhook.Bus {
	return testhook.Bus{
		Service: c.admin, Reader: c.newReader(), NameOf: c.names.Of,
		NewEnvelope: c.newTestEnvelope,
		Request: func(ctx context.Context, queue string, msg, options any, decoder executor.Decoder) (any, error) {
			return c.request(ctx, c.routeToQueue(queue), msg, options.([]PublishOption), &decoder)
		},
		ListDestinations: func(msg, options any) []transport.Destination {
			r, routeErr := c.findRoute(msg)
			resolved, optionErr := resolveOptions(options.([]PublishOption))
			if routeErr != nil || optionErr != nil {
				return nil
			}
			destinations, _ := r.getDestinations(resolved.routingKey) // nil for a key that the route cannot take
			return destinations
		},
		Refresh: func(ctx context.Context) error {
			if c.storage == nil || c.state.Load() != stateRunning {
				return nil
			}
			for delay := time.Duration(0); delay == 0 && c.storage.schedules != nil; {
				var err error
				if delay, err = c.storage.schedules.SendDue(ctx); err != nil {
					return err
				}
			}
			c.storage.relay.NotifyScheduled(outboxdb.Schedule{})
			c.storage.relay.NotifyCommitted()
			if t.poller == nil {
				return nil
			}
			return t.poller.Poll(ctx)
		},
		RenewHeartbeat: func(ctx context.Context) error {
			if c.storage == nil || c.state.Load() != stateRunning {
				return nil
			}
			return c.storage.replica.Renew(ctx)
		},
		IsRunning: func() bool { return c.state.Load() == stateRunning },
		HasHandler: func(queue, messageType string) bool {
			return c.state.Load() == stateRunning &&
				slices.ContainsFunc(c.consumers, func(l *Consumer) bool { return l.config.Queue == queue && !l.registry.IsUnknown(messageType) })
		},
		ListActivities: t.consumers.ListActivities,
	}
}

// toVirtualSchedule turns a time into a delay under bustest, whose clock does not move while the test runs.
func (c *core) toVirtualSchedule(schedule outboxdb.Schedule) outboxdb.Schedule {
	if c.testHooks == nil || schedule.At.IsZero() {
		return schedule
	}
	return outboxdb.Schedule{After: time.Until(schedule.At.Add(-c.testHooks.GetAdvance())), TimerName: schedule.TimerName}
}

func (c *core) newTestEnvelope(ctx context.Context, msg, options any) (envelope contracts.Envelope, queues []string, err error) {
	name, nameErr := c.names.Of(reflect.TypeOf(msg))
	resolved, optionErr := resolveOptions(options.([]PublishOption))
	if err := cmp.Or(nameErr, optionErr); err != nil {
		return envelope, nil, err
	}
	envelope, err = c.newEnvelope(ctx, name, msg, resolved)
	c.config.Propagator.Inject(ctx, propagation.MapCarrier(envelope.Headers))
	for _, consumer := range c.consumers {
		if !consumer.registry.IsUnknown(name) {
			queues = append(queues, consumer.config.Queue)
		}
	}
	return envelope, queues, err
}
