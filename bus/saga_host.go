package bus

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/sagahost"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// sagaHandle is embedded under an unexported name.
type sagaHandle = sagahost.Handle

func (c *Consumer) newSagaHost() *sagahost.Host {
	bus := c.bus
	return &sagahost.Host{
		DB: bus.storage.db, Service: bus.config.Service, IsMultiTenant: bus.config.MultiTenant, Outbox: bus.storage.outbox, Telemetry: bus.telemetry,
		Register: func(callSite string, register, validate func() error) {
			bus.register(callSite, func() error {
				if validate != nil {
					bus.addBuildStep(callSite, validate)
				}
				return register()
			})
		},
		AddSaga: func(name string, task func(context.Context)) error {
			isDuplicate := slices.Contains(bus.sagaNames, name)
			bus.sagaNames, bus.storage.tasks = append(bus.sagaNames, name), append(bus.storage.tasks, task)
			return errorUnless(!isDuplicate, fmt.Sprintf("the bus already has a saga named %q", name))
		},
		AddHandler: func(r *executor.Registration) { c.registrations = append(c.registrations, r) },
		ScheduleToSelf: func(ctx context.Context, tx sqldb.Querier, msg any, delay time.Duration, timeoutName string) (scheduled contracts.Envelope, err error) {
			options := []PublishOption{WithDelay(max(delay, time.Microsecond)), WithHeader(contracts.HeaderSagaTimeout, timeoutName)}
			err = bus.publishVia(ctx, bus.routeToQueue(c.config.Queue), msg, options, func(messages []transport.Outgoing, due outboxdb.Schedule) error {
				scheduled = messages[0].Envelope
				return bus.storage.write(ctx, tx, messages, due)
			})
			return scheduled, err
		},
	}
}
