// Package executor selects the handler for a message's type and runs one attempt of it: timeout, span, middleware,
// decoding, transaction and panic recovery.
package executor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/errtree"
	"github.com/millbus/millbus/internal/foreign"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transform"
)

// Executor runs one listener's attempts: timeout, span, middleware, decoding, the call and recovery from a panic.
type Executor struct {
	Timeout    time.Duration
	Reader     *foreign.Reader
	Logger     *slog.Logger
	Middleware Middleware
	Telemetry  *telemetry.Telemetry
	// Owner identifies the bus to [Finish].
	Owner      any
	Goroutines GoroutinePool
}

const transformRetryDelay = 2 * time.Second

// Request is one attempt at one message, at a batch for one handler, or at a group.
type Request struct {
	Handler   *Registration
	Envelopes []contracts.Envelope
	// Group, unless it is nil, has a plain handler for each envelope. They run in turn, in one transaction.
	Group []*Registration
	// Attempts has the number of this attempt for each envelope.
	Attempts []int
	// Transact is nil on a bus without a database.
	Transact Transactor
}

// Transactor records a request's messages as processed, and commits that together with work. isFirstDelivery is
// false for each message that was processed before.
type Transactor func(ctx context.Context, work func(ctx context.Context, tx any, isFirstDelivery []bool) error) error

// Result describes an attempt at a [Request].
type Result struct {
	retry.Result
	isFirstDelivery []bool
	// Abandoned is set if the handler ignored the end of its context. It is closed when the handler returns.
	Abandoned <-chan struct{}
}

// GetMessageResult returns the result for the request's message at index.
func (r Result) GetMessageResult(index int) retry.Result {
	if r.TxState == retry.Committed && !r.isFirstDelivery[index] {
		r.TxState = retry.Deduplicated
	}
	return r.Result
}

// Execute runs an attempt. Cancelling ctx means that the bus is stopping, or has lost the message's lease.
func (e *Executor) Execute(ctx context.Context, request Request) Result {
	ctx, cancel := context.WithTimeoutCause(ctx, e.Timeout, handler.ErrTimeout)
	defer cancel()
	a := &attempt{executor: e, request: request}
	var abandoned <-chan struct{}
	isolate := func(call func() error) (err error) {
		abandoned, err = e.Goroutines.callOrAbandon(ctx, call)
		return err
	}
	var err error
	if request.Group == nil {
		err = a.run(ctx, isolate)
	} else {
		err = isolate(func() error { return a.runGroup(ctx) })
	}
	result := a.getResult()
	_, isUndeliverable := errors.AsType[*UndeliverableError](err)
	result.Err, result.Abandoned = err, abandoned
	_, isRejected := errors.AsType[rejection](err)
	result.Undeliverable = isUndeliverable && !result.HandlerCalled || isRejected
	return result
}

// run passes the rest of the attempt to isolate, inside its span, and records its duration.
func (a *attempt) run(ctx context.Context, isolate func(call func() error) error) error {
	request, metrics, start := &a.request, a.request.Handler.Metrics, time.Now()
	ctx, span := metrics.Process(telemetry.WithHandlerMetrics(ctx, metrics), request.Attempts[0], request.Envelopes)
	err := isolate(func() error { return a.callMiddleware(ctx, slices.Clone(request.Envelopes), 0) })
	if err != nil && errors.Is(context.Cause(ctx), handler.ErrTimeout) && !errors.Is(err, handler.ErrTimeout) {
		err = fmt.Errorf("%w after %v: %w", handler.ErrTimeout, a.executor.Timeout, err)
	}
	if errors.Is(err, transform.ErrUnavailable) {
		err = retry.Snooze(transformRetryDelay, err)
	}
	errorType := errtree.GetTypeName(err)
	metrics.RecordDuration(ctx, time.Since(start), errorType)
	telemetry.End(span, errorType)
	return err
}

// ExecuteHook calls a dead-letter hook's transaction with the context and the timeout of a handler. abandoned is as
// in [Result].
func (e *Executor) ExecuteHook(ctx context.Context, envelope contracts.Envelope, attempt int, transact func(context.Context) error) (abandoned <-chan struct{}, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, e.Timeout, handler.ErrTimeout)
	defer cancel()
	ctx = handler.WithDeliveries(e.Telemetry.Extract(ctx, envelope), e.Logger, handler.NewDelivery(envelope, attempt))
	return e.Goroutines.callOrAbandon(ctx, func() error { return transact(ctx) })
}
