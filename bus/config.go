package bus

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transform"
)

// Config holds a bus's settings. Only Service is required; a zero field means its default.
type Config struct {
	// Service names the service in its messages and its rows. Its replicas share the name. Stored rows
	// stay with the name that wrote them; after a change, "millbus status" lists them and says how to move them.
	Service string

	// MultiTenant scopes message ids, ordering keys, timer names and saga ids by tenant, and allows [WithTenant].
	MultiTenant bool

	// Retry is tried after the rules of the handler and of the listener.
	Retry retry.Policy
	// Middleware wraps each attempt, the first outermost, around the listener's own. It is
	// outside the transaction and inside the retry rules. It gets a copy of the message, so its acks
	// and the messages that it returns have no effect.
	Middleware []message.HandlerMiddleware

	// Codecs encode the contracts that they support. Any other is JSON.
	Codecs contracts.Codecs

	// Transforms compress or encrypt each body that is published, and reverse that for handlers.
	Transforms transform.Chain
	// Relay tunes the sending of the outbox.
	Relay outbox.RelayConfig
	// MaxBodyBytes bounds what is published and what is handled. Default 16 MiB.
	MaxBodyBytes int
	// DedupeRetention is how long a handled id is remembered. Default 7 days.
	DedupeRetention time.Duration
	// ReplyRetention is how long a reply is kept for a caller that sends its request again. Default 1 hour.
	ReplyRetention time.Duration
	// History, if set, is how long each publish, attempt and outcome is kept for operators. It needs a database.
	History time.Duration
	// HistoryBodies also keeps headers and bodies, for bodies of up to 256 KiB.
	HistoryBodies bool
	// InboxLease is how long a message that was running in a process that died waits for another.
	// Default 10 s.
	InboxLease time.Duration
	// DrainTimeout is how long Stop lets handlers finish. Default 25 s.
	DrainTimeout time.Duration

	// Logger defaults to slog.Default().
	Logger *slog.Logger
	// RedactError, if set, rewrites the text of a handler's error, and its stack, before they are stored,
	// logged or put in a dead letter. Retry rules see the error itself.
	RedactError func(text string) string
	// Propagator carries context values from publisher to handler. Default: W3C trace context and baggage.
	Propagator propagation.TextMapPropagator
	// TracerProvider and MeterProvider default to OpenTelemetry's global ones.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

func (c Config) withDefaults() Config {
	c.Retry, c.Middleware, c.Codecs = slices.Clone(c.Retry), slices.Clone(c.Middleware), slices.Clone(c.Codecs)
	c.Transforms = slices.Clone(c.Transforms)
	c.MaxBodyBytes = cmp.Or(c.MaxBodyBytes, contracts.DefaultMaxBodyBytes)
	c.DedupeRetention = cmp.Or(c.DedupeRetention, 7*24*time.Hour)
	c.ReplyRetention = cmp.Or(c.ReplyRetention, time.Hour)
	c.InboxLease = cmp.Or(c.InboxLease, 10*time.Second)
	c.DrainTimeout = cmp.Or(c.DrainTimeout, 25*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default()).With("service", c.Service)
	if c.Propagator == nil {
		c.Propagator = propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})
	}
	if c.TracerProvider == nil {
		c.TracerProvider = otel.GetTracerProvider()
	}
	if c.MeterProvider == nil {
		c.MeterProvider = otel.GetMeterProvider()
	}
	return c
}

func (c Config) validate() error {
	return errors.Join(
		contracts.ValidateName("Config.Service", c.Service),
		c.Retry.Check(),
		validateMiddleware("Config.Middleware", c.Middleware),
		checkNoNil("Config.Codecs", slices.Index(c.Codecs, nil)),
		checkNoNil("Config.Transforms", slices.Index(c.Transforms, nil)),
		outboxdb.ValidateConfig(c.Relay),
		checkMinimum("Config.MaxBodyBytes", c.MaxBodyBytes, 1),
		checkMinimum("Config.DedupeRetention", c.DedupeRetention, time.Second),
		checkMinimum("Config.ReplyRetention", c.ReplyRetention, time.Second),
		checkMinimum("Config.History", cmp.Or(c.History, time.Second), time.Second),
		errorUnless(c.History != 0 || !c.HistoryBodies, "Config.HistoryBodies requires Config.History"),
		checkMinimum("Config.InboxLease", c.InboxLease, 100*time.Millisecond),
		checkMinimum("Config.DrainTimeout", c.DrainTimeout, time.Millisecond),
	)
}

func checkMinimum[N int | time.Duration](setting string, value, minimum N) error {
	if value < minimum {
		return fmt.Errorf("%s is %v, and must be at least %v", setting, value, minimum)
	}
	return nil
}

func checkMaximum(setting string, value, maximum int) error {
	return errorUnless(value <= maximum, fmt.Sprintf("%s is %d, and must be at most %d", setting, value, maximum))
}

// checkNoNil takes the index of a slice's first nil element, or -1.
func checkNoNil(setting string, nilIndex int) error {
	return errorUnless(nilIndex < 0, fmt.Sprintf("%s[%d] is nil", setting, nilIndex))
}

func errorUnless(condition bool, text string) error {
	if condition {
		return nil
	}
	return errors.New(text)
}

func validateMiddleware(setting string, middleware []message.HandlerMiddleware) error {
	return checkNoNil(setting, slices.IndexFunc(middleware, func(m message.HandlerMiddleware) bool { return m == nil }))
}
