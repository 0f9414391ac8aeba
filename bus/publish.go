package bus

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"reflect"

	"go.opentelemetry.io/otel/trace"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/errtree"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/sagahost"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/transport"
)

// Messages are several messages for one Publish. Their types may differ.
type Messages []any

// Many lets one Publish take all of a slice, and write it in one statement.
func Many[T any](messages []T) Messages {
	all := make(Messages, len(messages))
	for i, msg := range messages {
		all[i] = msg
	}
	return all
}

func wrapPublishError(err error) error { return fmt.Errorf("millbus: publish: %w", err) }

// writeFunc stores or sends the copies of some messages.
type writeFunc func([]transport.Outgoing, outboxdb.Schedule) error

// publish sends messages by their routes.
func (c *core) publish(ctx context.Context, msg any, options []PublishOption, write writeFunc) error {
	if err := c.publishVia(ctx, c.findRoute, msg, options, write); err != nil {
		return wrapPublishError(err)
	}
	return nil
}

// publishVia passes the addressed messages to write, unless one of them is invalid.
func (c *core) publishVia(ctx context.Context, findRoute func(msg any) (*route, error), msg any, options []PublishOption, write writeFunc) (err error) {
	var spans []trace.Span
	defer func() {
		errorType := errtree.GetTypeName(err)
		for _, span := range spans {
			telemetry.End(span, errorType)
		}
	}()
	resolved, optionErr := resolveOptions(options)
	if err := cmp.Or(c.build(), optionErr, c.validateTenant(ctx)); err != nil {
		return err
	}
	messages, isMany := msg.(Messages)
	if !isMany {
		messages = Messages{msg}
	}
	switch {
	case len(messages) > 1 && resolved.id != "":
		return fmt.Errorf("WithID requires exactly one message, got %d", len(messages))
	case len(messages) != 1 && resolved.schedule.TimerName != "":
		return fmt.Errorf("WithTimerName requires exactly one message, got %d", len(messages))
	}

	outgoing := make([]transport.Outgoing, 0, len(messages))
	for _, msg := range messages {
		r, err := findRoute(msg)
		if err != nil {
			return err
		}
		envelope, encodeErr := c.newEnvelope(ctx, r.name, msg, resolved)
		spans = append(spans, r.tracer.Create(ctx, envelope))
		destinations, routeErr := r.getDestinations(resolved.routingKey)
		if err := cmp.Or(encodeErr, envelope.Validate(c.config.MaxBodyBytes), routeErr); err != nil {
			return fmt.Errorf("%s: %w", r.name, err)
		}
		r.publishedCount.Add(1)
		for i, to := range destinations {
			encoded, err := c.encodeForWire(ctx, envelope, r.formats[i])
			if err != nil {
				return fmt.Errorf("%s: %w", r.name, err)
			}
			outgoing = append(outgoing, transport.Outgoing{Envelope: encoded, To: to})
		}
	}
	if len(outgoing) == 0 {
		return nil
	}
	return write(outgoing, c.toVirtualSchedule(resolved.schedule))
}

// encodeForWire applies a route's format, which may be nil, and then the transforms.
func (c *core) encodeForWire(ctx context.Context, e contracts.Envelope, format formatFunc) (_ contracts.Envelope, err error) {
	if format == nil && len(c.config.Transforms) == 0 {
		return e, nil
	}
	e.Headers = maps.Clone(e.Headers)
	if format != nil {
		e, err = format(e)
	}
	if err = cmp.Or(err, e.ValidateBody(c.config.MaxBodyBytes)); err == nil {
		e, err = c.config.Transforms.Encode(ctx, e)
	}
	return e, cmp.Or(err, e.Validate(c.config.MaxBodyBytes))
}

// routeToQueue returns a function for publishVia that needs no declared route.
func (c *core) routeToQueue(queue string) func(msg any) (*route, error) {
	return func(msg any) (*route, error) {
		name, err := c.names.Of(reflect.TypeOf(msg))
		return &route{name: name, destinations: []transport.Destination{{Queue: queue}}, formats: []formatFunc{nil}, tracer: c.telemetry.NewPublishTracer(queue, name)}, err
	}
}

// newEnvelope returns an envelope that lacks only its trace context.
func (c *core) newEnvelope(ctx context.Context, name string, msg any, options publishOptions) (contracts.Envelope, error) {
	cause := handler.DeliveryOf(ctx)
	return c.config.Codecs.NewEnvelope(msg, contracts.Metadata{
		ID: options.id, Type: name, Source: c.config.Service, CorrelationID: options.correlationID, Headers: options.headers,
		Cause: contracts.Cause{
			ID: cause.ID, CorrelationID: cause.CorrelationID, ConversationID: cause.Header(contracts.HeaderConversationID),
			Tenant: TenantOf(ctx), SagaID: cmp.Or(sagahost.GetSagaID(ctx), cause.Header(contracts.HeaderSagaID)),
			IsRecorded: c.config.History > 0,
		},
	})
}
