package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/consumer"
	"github.com/millbus/millbus/internal/errtree"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/history"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/reply"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/transaction"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transport"
)

// defaultRequestTimeout bounds a request whose context has no deadline.
const defaultRequestTimeout = 30 * time.Second

// requestRecordTimeout is how long past its deadline a request may take to reach the history.
const requestRecordTimeout = 200 * time.Millisecond

// RequestError says that a request reached its listener, and that no reply will come, as when it was dead-lettered.
type RequestError struct {
	// Type and Text describe the handler's error, as in its dead letter. Wolverine gives no Type.
	Type, Text string
}

func (e *RequestError) Error() string { return "the request failed: " + e.Text }

// Is makes the error match [ErrReplyExpired] where that applies.
func (e *RequestError) Is(target error) bool {
	return target == ErrReplyExpired && e.Type == reply.ExpiredType
}

// ErrReplyExpired is in the error of a request whose id was handled more than [Config.ReplyRetention] ago.
var ErrReplyExpired = errors.New("millbus: the request was handled before, and its reply is no longer stored")

// Request sends msg by its route, straight to the broker, and waits for a reply of type R until ctx's deadline, or else
// for 30 s. A request that has not begun by then is not run. A [*RequestError] means that no reply will come. After any other
// error the request may still take effect; [WithID] makes it safe to send again.
//
// It cannot be called in a transaction that Millbus has opened, whose locks the other handler may need.
func (c *core) Request[R any](ctx context.Context, msg any, options ...PublishOption) (R, error) {
	answer, err := c.request(ctx, c.findRoute, msg, options, new(executor.NewDecoder[R]()))
	typed, _ := answer.(R) // nil after an error
	return typed, err
}

// Invoke is [Bus.Request] for a command with no reply. It returns nil once the handler has succeeded, which may be any handler.
func (c *core) Invoke(ctx context.Context, msg any, options ...PublishOption) error {
	_, err := c.request(ctx, c.findRoute, msg, options, nil)
	return err
}

// request asks for an acknowledgement if decoder is nil.
func (c *core) request(ctx context.Context, findRoute func(any) (*route, error), msg any, options []PublishOption, decoder *executor.Decoder) (answer any, err error) {
	defer func() {
		if err != nil {
			answer, err = nil, fmt.Errorf("millbus: request: %w", err)
		}
	}()
	if transaction.IsOpen(ctx) {
		return nil, errors.New("a transaction is open in this context; make the request before it, or from a HandleNoTx handler")
	}
	if err := c.build(); err != nil {
		return nil, err
	}
	r, err := findRoute(msg)
	replyNames := []string{reply.AcknowledgementType}
	if err == nil && decoder != nil {
		replyNames, err = c.addUpcasts(decoder, nil)
	}
	if err != nil {
		return nil, err
	}
	if _, hasDeadline := ctx.Deadline(); !hasDeadline {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, defaultRequestTimeout)
		defer cancel()
	}
	ctx, end := c.telemetry.StartRequest(ctx, r.name)
	defer func() { end(errtree.GetTypeName(err)) }()
	envelope, err := c.sendRequest(ctx, findRoute, msg, options, replyNames[0])
	if err != nil {
		return nil, err
	}
	return c.decodeAnswer(ctx, envelope, replyNames, decoder)
}

func (c *core) decodeAnswer(ctx context.Context, envelope contracts.Envelope, replyNames []string, decoder *executor.Decoder) (any, error) {
	if errorType, errorText, isFailure := reply.ParseFailure(envelope); isFailure {
		return nil, &RequestError{errorType, errorText}
	}
	if !slices.Contains(replyNames, envelope.Type()) {
		return nil, fmt.Errorf("the reply has the type %.255q, expected %q", envelope.Type(), replyNames[0])
	}
	if decoder == nil {
		return nil, nil
	}
	if err := envelope.ValidateBody(c.config.MaxBodyBytes); err != nil {
		return nil, fmt.Errorf("the reply's %w", err)
	}
	answer, _, err := decoder.Decode(ctx, c.newReader(), envelope)
	return answer, err
}

// sendRequest needs a context with a deadline.
func (c *core) sendRequest(ctx context.Context, findRoute func(any) (*route, error), msg any, options []PublishOption, replyType string) (contracts.Envelope, error) {
	deadline, _ := ctx.Deadline()
	if c.testHooks != nil {
		deadline = deadline.Add(c.testHooks.GetAdvance())
	}
	var copies []transport.Outgoing
	err := c.publishVia(ctx, findRoute, msg, append([]PublishOption{WithDeliverBy(deadline)}, options...), func(messages []transport.Outgoing, due outboxdb.Schedule) error {
		copies = messages
		return errorUnless(due.IsZero(), "a request cannot have WithDelay or WithDueTime")
	})
	if err != nil {
		return contracts.Envelope{}, err
	}
	startTime := time.Now().UTC()
	answer, err := c.replies.Request(ctx, copies, replyType)
	if c.storage != nil && c.storage.history != nil {
		event := history.Event{Kind: history.Requested, StartedAt: startTime, EndedAt: time.Now().UTC(), Error: text.FormatError(err)}
		recordCtx, cancel := wake.WithGracePeriod(ctx, requestRecordTimeout)
		defer cancel()
		c.storage.history.AddOrLog(recordCtx, history.NewPublishRecords(event, copies)...)
	}
	return answer, err
}

// HandleRequest is [Handle] for a request. The reply commits with the handler's effects. A request that is sent again
// under its id has no second effect, and gets the same reply.
func HandleRequest[Tx, T, R any](l *TxConsumer[Tx], handle func(ctx context.Context, tx Tx, request T) (R, error), rules ...retry.Rule) {
	l.addRequestHandler(handle == nil, reflect.TypeFor[R](), &executor.Registration{CallSite: getCallSite(), Mode: executor.InTransaction, Policy: rules,
		Invoker: executor.NewInvoker(func(ctx context.Context, tx Tx, requests []T) error {
			answer, err := handle(ctx, tx, requests[0])
			if err != nil {
				return err
			}
			return l.reply(ctx, answer)
		})})
}

// HandleRequestNoTx is [HandleNoTx] for a request, also on a bus without a database.
func HandleRequestNoTx[T, R any](l AnyConsumer, handle func(ctx context.Context, request T) (R, error), rules ...retry.Rule) {
	c := l.getConsumer()
	c.addRequestHandler(handle == nil, reflect.TypeFor[R](), &executor.Registration{CallSite: getCallSite(), Mode: executor.WithoutTransaction, Policy: rules,
		Invoker: executor.NewInvoker(func(ctx context.Context, _ any, requests []T) error {
			answer, err := handle(ctx, requests[0])
			if err != nil {
				return err
			}
			return c.finishWithReply(ctx, answer)
		})})
}

func (c *Consumer) addRequestHandler(isNil bool, replyType reflect.Type, registration *executor.Registration) {
	registration.Role = executor.Replies
	c.addHandler(isNil, registration)
	c.bus.register(registration.CallSite, func() error {
		c.bus.addBuildStep(registration.CallSite, func() error {
			_, err := c.bus.names.Of(replyType)
			return cmp.Or(err, c.bus.config.Codecs.Validate(replyType))
		})
		return nil
	})
}

// finishWithReply needs a transaction of its own if the handler has called Finish.
func (c *Consumer) finishWithReply(ctx context.Context, answer any) error {
	if c.bus.storage == nil {
		return c.reply(ctx, answer)
	}
	err := executor.Finish(ctx, c.bus, func(ctx context.Context, _ any) error { return c.reply(ctx, answer) })
	if errors.Is(err, executor.ErrFinished) {
		return c.bus.storage.runTx(ctx, sqldb.TxOptions{}, func(ctx context.Context, _ *transaction.Tx) error { return c.reply(ctx, answer) })
	}
	return err
}

// reply uses the transaction in ctx if the bus has a database.
func (c *Consumer) reply(ctx context.Context, answer any) error {
	var tx sqldb.Querier
	if storage := c.bus.storage; storage != nil {
		tx = transaction.FromContext(ctx, storage.db).Querier
	}
	findRoute := func(answer any) (*route, error) {
		r, err := c.bus.routeToQueue("reply")(answer)
		names, _ := c.bus.names.All(reflect.TypeOf(answer)) // err has its error
		if requested := consumer.GetAttempt(ctx).Entry.Headers[contracts.HeaderReplyRequested]; slices.Contains(names, requested) {
			r.name = requested // which may be an alias
		}
		return r, err
	}
	return c.bus.publishVia(ctx, findRoute, answer, nil, func(messages []transport.Outgoing, _ outboxdb.Schedule) error {
		return c.responder.Reply(ctx, tx, &consumer.GetAttempt(ctx).Entry, messages[0].Envelope)
	})
}

func (c *Consumer) newResponder() *reply.Responder {
	bus := c.bus
	responder := &reply.Responder{Service: bus.config.Service, Listener: c.config.Queue, Logger: c.executor.Logger, Send: bus.send}
	if bus.storage != nil {
		responder.DB, responder.Write, responder.Retention = bus.storage.db, bus.storage.write, bus.config.ReplyRetention
	}
	return responder
}
