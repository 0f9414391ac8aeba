// Package handler gives a handler the details of its delivery, and defines the errors that Millbus reports for it.
//
// Programs register handlers with the bus package, and use this one inside them:
//
//	func charge(ctx context.Context, order OrderPlaced) error {
//		delivery := handler.DeliveryOf(ctx)
//		return gateway.Charge(ctx, delivery.ID, order.Total)
//	}
package handler

import (
	"context"
	"log/slog"
	"maps"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/text"
)

// Delivery describes the message that a handler was given.
type Delivery struct {
	ID            string
	Type          string
	CorrelationID string
	Key           string // empty if the message has none
	Tenant        string // likewise
	// Attempt is 1 on the first attempt. One that was interrupted, that snoozed, or that was a circuit breaker's trial is not counted.
	Attempt int

	headers contracts.Headers
}

// NewDelivery describes one attempt of a message.
func NewDelivery(e contracts.Envelope, attempt int) Delivery {
	return Delivery{e.ID, e.Type(), e.Headers[contracts.HeaderCorrelationID], e.Headers[contracts.HeaderGroupID], e.Tenant(), attempt, e.Headers}
}

// Header returns one header's value, or "".
func (d Delivery) Header(key string) string { return d.headers[key] }

// Exchange returns the exchange that the message was first published to, or "" if it was sent straight to its queue.
func (d Delivery) Exchange() string { return d.headers[contracts.HeaderExchange] }

// RoutingKey returns the key that the message was first published with, or "".
func (d Delivery) RoutingKey() string { return d.headers[contracts.HeaderRoutingKey] }

// ReplyTo returns AMQP's reply_to property, or "".
func (d Delivery) ReplyTo() string { return d.headers[contracts.HeaderReplyTo] }

// ContentEncoding returns that of the body on the wire, such as "gzip", or "".
func (d Delivery) ContentEncoding() string { return d.headers[contracts.HeaderContentEncoding] }

// Headers returns a copy of all the headers.
func (d Delivery) Headers() contracts.Headers { return maps.Clone(d.headers) }

// Logger returns log with the message's id, type, correlation id, attempt and tenant.
func (d Delivery) Logger(log *slog.Logger) *slog.Logger {
	return d.addTenant(log.With("message_id", text.Name(d.ID),
		"message_type", text.Name(d.Type), "attempt", d.Attempt, "correlation_id", text.Name(d.CorrelationID)))
}

func (d Delivery) addTenant(log *slog.Logger) *slog.Logger {
	if d.Tenant == "" {
		return log
	}
	return log.With("tenant", text.Name(d.Tenant))
}

type scopeKey struct{}

type scope struct {
	log        *slog.Logger
	deliveries []Delivery
}

// WithDeliveries returns the context for a handler. Tests that call a handler directly can use it too.
func WithDeliveries(ctx context.Context, log *slog.Logger, deliveries ...Delivery) context.Context {
	return context.WithValue(ctx, scopeKey{}, &scope{log, deliveries})
}

// Deliveries describes the messages that a batch handler was given, in the same order.
func Deliveries(ctx context.Context) []Delivery {
	if s, ok := ctx.Value(scopeKey{}).(*scope); ok {
		return s.deliveries
	}
	return nil
}

// DeliveryOf describes the message being handled. It is zero outside a handler, and in a batch of several.
func DeliveryOf(ctx context.Context) Delivery {
	if deliveries := Deliveries(ctx); len(deliveries) == 1 {
		return deliveries[0]
	}
	return Delivery{}
}

// Logger returns the bus's logger with the listener and the message's id, type, correlation id, attempt and tenant.
// Outside a handler it returns the default logger.
func Logger(ctx context.Context) *slog.Logger {
	s, ok := ctx.Value(scopeKey{}).(*scope)
	switch {
	case !ok || s.log == nil || len(s.deliveries) == 0:
		return slog.Default()
	case len(s.deliveries) > 1:
		return s.deliveries[0].addTenant(s.log.With("message_type", s.deliveries[0].Type, "batch_size", len(s.deliveries)))
	}
	return s.deliveries[0].Logger(s.log)
}
