package executor

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store"
)

// attempt records what happened to its transaction, because middleware and handlers may replace or swallow errors.
type attempt struct {
	executor *Executor
	request  Request

	finishLock sync.Mutex // a handler may call Finish from several goroutines
	mu         sync.Mutex
	result     Result
}

// maxBatchGrowthBytes bounds what decompression adds to a batch, since a listener's byte budget counts compressed bodies.
const maxBatchGrowthBytes = 16 << 20

var (
	errBatchTooLarge = errors.New("the batch is too large once it is decompressed, and is split")
	errLeaseLost     = errors.New("millbus: the message's inbox lease was lost to another attempt")
	// ErrFinished is returned by a second Finish.
	ErrFinished = errors.New("millbus: Finish has already committed")
)

func (a *attempt) getResult() Result {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.result
}

func (a *attempt) updateResult(update func(*Result)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	update(&a.result)
}

// invoke decodes the messages, as middleware left them, and calls the handler.
func (a *attempt) invoke(ctx context.Context, envelopes []contracts.Envelope) error {
	if a.getResult().TxState == retry.Committed {
		return nil // middleware called again after a success
	}
	registration, logger := a.request.Handler, a.executor.Logger
	messages := make([]any, len(envelopes))
	deliveries := make([]handler.Delivery, len(envelopes))
	growthBytes := 0
	for i, envelope := range envelopes {
		msg, bodyBytes, err := registration.Decode(ctx, a.executor.Reader, envelope)
		if err != nil {
			return err
		}
		if growthBytes += bodyBytes - len(envelope.Body); growthBytes > maxBatchGrowthBytes && len(envelopes) > 1 {
			return errBatchTooLarge
		}
		messages[i] = msg
		deliveries[i] = handler.NewDelivery(envelope, a.request.Attempts[i])
	}
	ctx = handler.WithDeliveries(ctx, logger, deliveries...)
	call := func(ctx context.Context, tx any, messages []any) error {
		a.updateResult(func(r *Result) { r.HandlerCalled = true })
		return registration.Call(ctx, tx, messages)
	}

	if registration.Mode == WithoutTransaction {
		err := call(context.WithValue(ctx, finishKey{a.executor.Owner}, a), nil, messages)
		a.finishLock.Lock()
		defer a.finishLock.Unlock()
		return cmp.Or(err, a.getResult().TxErr) // a Finish that failed has recorded nothing, whatever the handler returns
	}
	return a.transact(ctx, func(ctx context.Context, tx any, isFirstDelivery []bool) error {
		newMessages := filterByMask(messages, isFirstDelivery)
		if len(newMessages) == 0 {
			return nil
		}
		if len(newMessages) < len(messages) {
			ctx = handler.WithDeliveries(ctx, logger, filterByMask(deliveries, isFirstDelivery)...)
		}
		return call(ctx, tx, newMessages)
	})
}

type finishKey struct{ owner any }

// Finish runs the transaction that ends a handler of owner's which has none. Programs call the bus's Finish.
func Finish(ctx context.Context, owner any, work func(ctx context.Context, tx any) error) error {
	a, ok := ctx.Value(finishKey{owner}).(*attempt)
	if !ok {
		return errors.New("millbus: Finish needs the context of one of this bus's HandleNoTx handlers")
	}
	a.finishLock.Lock()
	defer a.finishLock.Unlock()
	if a.getResult().TxState == retry.Committed {
		return ErrFinished
	}
	return a.transact(ctx, func(ctx context.Context, tx any, isFirstDelivery []bool) error {
		if !isFirstDelivery[0] {
			return errLeaseLost
		}
		return work(ctx, tx)
	})
}

func (a *attempt) transact(ctx context.Context, work func(ctx context.Context, tx any, isFirstDelivery []bool) error) error {
	var mask []bool
	err := context.Cause(ctx) // a timeout that user code caused is not an interruption
	if err == nil {
		err = a.request.Transact(ctx, func(ctx context.Context, tx any, isFirstDelivery []bool) error {
			mask = isFirstDelivery
			return work(ctx, tx, isFirstDelivery)
		})
	}
	a.updateResult(func(r *Result) { r.TxState, r.TxErr, r.isFirstDelivery = getTxState(err), err, mask })
	return err
}

func getTxState(err error) retry.TxState {
	switch {
	case err == nil:
		return retry.Committed
	case errors.Is(err, store.ErrConflict): // first, since a wait for a lock may end by closing the connection
		return retry.Conflicted
	case errors.Is(err, sqldb.ErrInterrupted):
		return retry.Interrupted
	}
	return retry.RolledBack
}

// filterByMask reuses the memory of items.
func filterByMask[T any](items []T, mask []bool) []T {
	kept := items[:0]
	for i, item := range items {
		if mask[i] {
			kept = append(kept, item)
		}
	}
	return kept
}
