// Package sagahost is what package saga needs of a listener, and users may not have.
package sagahost

import (
	"context"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/telemetry"
)

// Host is one listener of a bus with a database.
type Host struct {
	DB            *sqldb.DB
	Service       string
	IsMultiTenant bool
	Outbox        *outboxdb.Writer
	Telemetry     *telemetry.Telemetry

	// Register runs a registration under the bus's lock, and keeps its error for Start. validate, unless it is nil, runs
	// once every registration is made.
	Register func(callSite string, register, validate func() error)
	// AddSaga and AddHandler must be called from a registration. task runs from Start to Stop.
	AddSaga    func(name string, task func(context.Context)) error
	AddHandler func(*executor.Registration)
	// ScheduleToSelf publishes a message for later in tx, to the listener's own queue, and returns it.
	ScheduleToSelf func(ctx context.Context, tx sqldb.Querier, msg any, delay time.Duration, timeoutName string) (contracts.Envelope, error)
}

// Handle carries a Host inside a public type, and adds no exported field or method to that type.
type Handle struct{ host *Host }

// NewHandle is the inverse of [Unwrap].
func NewHandle(host *Host) Handle { return Handle{host} }

func (h Handle) unwrap() *Host { return h.host }

// Unwrap returns the Host of a value that embeds a [Handle].
func Unwrap(public interface{ unwrap() *Host }) *Host { return public.unwrap() }

type sagaIDKey struct{}

// WithSagaID returns a context whose messages carry an instance's id.
func WithSagaID(ctx context.Context, id string) context.Context {
	return context.WithValue(ctx, sagaIDKey{}, id)
}

// GetSagaID returns "" outside a saga's handler.
func GetSagaID(ctx context.Context) string {
	id, _ := ctx.Value(sagaIDKey{}).(string)
	return id
}
