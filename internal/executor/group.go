package executor

import (
	"context"
	"errors"
	"sync/atomic"

	"go.opentelemetry.io/otel/trace"

	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/retry"
)

var errNotGroupable = errors.New("middleware skipped a handler, or hid its error, so the group is split")

// runGroup calls each message's middleware and handler inside the group's transaction. Any failure rolls back all of them.
func (a *attempt) runGroup(ctx context.Context) error {
	request := &a.request
	deliveries := make([]handler.Delivery, len(request.Envelopes))
	for i, envelope := range request.Envelopes {
		deliveries[i] = handler.NewDelivery(envelope, request.Attempts[i])
	}
	// The store's Wrap gets what the messages have in common, which is all that they propagate except their traces.
	ctx = trace.ContextWithSpanContext(a.executor.Telemetry.Extract(ctx, request.Envelopes[0]), trace.SpanContext{})
	return a.transact(handler.WithDeliveries(ctx, a.executor.Logger, deliveries...), func(ctx context.Context, tx any, isFirstDelivery []bool) error {
		for i := range request.Envelopes {
			if !isFirstDelivery[i] {
				continue
			}
			if err := a.runMember(ctx, tx, i); err != nil {
				return err
			}
		}
		return nil
	})
}

func (a *attempt) runMember(ctx context.Context, tx any, index int) error {
	var hasFailed atomic.Bool // middleware may retry, and only a rollback undoes the writes of a call that failed
	member := &attempt{executor: a.executor, request: Request{
		Handler: a.request.Group[index], Envelopes: a.request.Envelopes[index : index+1], Attempts: a.request.Attempts[index : index+1],
		Transact: func(ctx context.Context, work func(context.Context, any, []bool) error) error {
			err := work(ctx, tx, []bool{true})
			hasFailed.CompareAndSwap(false, err != nil)
			return err
		},
	}}
	if err := member.run(ctx, CallWithRecover); err != nil {
		return err
	}
	if hasFailed.Load() || member.getResult().TxState != retry.Committed {
		return errNotGroupable
	}
	return nil
}
