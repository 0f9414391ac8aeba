package executor_test

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/foreign"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store"
)

const timeout = time.Minute

type order struct{ Item string }

var errBoom = errors.New("boom")

// execute runs one attempt on bodies. commitErr is the transaction's result if the handler succeeds.
func execute(ctx context.Context, mode executor.Mode, handle func(context.Context, []order) error, commitErr error, bodies ...string) executor.Result {
	logger := slog.New(slog.DiscardHandler)
	underTest := &executor.Executor{Reader: &foreign.Reader{}, Timeout: timeout, Logger: logger, Telemetry: testenv.NewTelemetry(logger), Owner: "bus"}
	request := executor.Request{
		Handler: &executor.Registration{
			Mode: mode, Metrics: underTest.Telemetry.NewHandlerMetrics("queue", "Order"),
			Invoker: executor.NewInvoker(func(ctx context.Context, _ any, orders []order) error { return handle(ctx, orders) }),
		},
		Transact: func(ctx context.Context, work func(context.Context, any, []bool) error) error {
			isFirstDelivery := make([]bool, len(bodies))
			for i, body := range bodies {
				isFirstDelivery[i] = slices.Index(bodies, body) == i
			}
			return cmp.Or(work(ctx, nil, isFirstDelivery), commitErr)
		},
	}
	for _, body := range bodies {
		request.Envelopes = append(request.Envelopes, contracts.Envelope{Body: []byte(body)})
		request.Attempts = append(request.Attempts, 1)
	}
	return underTest.Execute(ctx, request)
}

func succeed(context.Context, []order) error { return nil }

func TestResultSaysWhatBecameOfTheTransaction(t *testing.T) {
	finish := func(ctx context.Context, _ []order) error {
		_ = executor.Finish(ctx, "bus", func(context.Context, any) error { return nil })
		return nil
	}
	for name, c := range map[string]struct {
		mode      executor.Mode
		handle    func(context.Context, []order) error
		commitErr error
		expected  retry.TxState
	}{
		"success":       {executor.InTransaction, succeed, nil, retry.Committed},
		"failure":       {executor.InTransaction, func(context.Context, []order) error { return errBoom }, nil, retry.RolledBack},
		"panic":         {executor.InTransaction, func(context.Context, []order) error { panic("boom") }, nil, retry.RolledBack},
		"interruption":  {executor.InTransaction, succeed, sqldb.ErrInterrupted, retry.Interrupted},
		"conflict":      {executor.InTransaction, succeed, store.ErrConflict, retry.Conflicted},
		"no Finish":     {executor.WithoutTransaction, succeed, nil, retry.NoTx},
		"Finish":        {executor.WithoutTransaction, finish, nil, retry.Committed},
		"failed Finish": {executor.WithoutTransaction, finish, errBoom, retry.RolledBack},
	} {
		result := execute(t.Context(), c.mode, c.handle, c.commitErr, "{}")
		assert.Equal(t, c.expected, result.TxState, name)
		assert.Equal(t, c.expected == retry.Committed || c.expected == retry.NoTx, result.Err == nil, name)
		assert.True(t, result.HandlerCalled, name)
	}
}

func TestBatchHandlerGetsNoDuplicate(t *testing.T) {
	const first, second = `{"item": "a"}`, `{"item": "b"}`
	result := execute(t.Context(), executor.InBatches, func(ctx context.Context, orders []order) error {
		assert.Equal(t, []order{{"a"}, {"b"}}, orders)
		assert.Len(t, handler.Deliveries(ctx), 2)
		return nil
	}, nil, first, first, second)
	for i, expected := range []retry.TxState{retry.Committed, retry.Deduplicated, retry.Committed} {
		assert.Equal(t, expected, result.GetMessageResult(i).TxState)
	}
}

func TestBodyThatDoesNotDecodeIsUndeliverable(t *testing.T) {
	result := execute(t.Context(), executor.InTransaction, succeed, nil, "{")
	assert.True(t, result.Undeliverable)
	assert.False(t, result.HandlerCalled)
}

func TestTimeoutEndsAnAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		result := execute(t.Context(), executor.InTransaction, func(ctx context.Context, _ []order) error {
			<-ctx.Done()
			return errBoom
		}, nil, "{}")
		assert.Equal(t, timeout, time.Since(start))
		assert.ErrorIs(t, result.Err, handler.ErrTimeout)
		assert.Nil(t, result.Abandoned)
	})
}

func TestHandlerThatIgnoresItsContextIsAbandoned(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		result := execute(t.Context(), executor.WithoutTransaction, func(context.Context, []order) error {
			time.Sleep(time.Hour)
			return nil
		}, nil, "{}")
		assert.Less(t, time.Since(start), timeout+5*time.Second)
		assert.ErrorIs(t, result.Err, handler.ErrTimeout)
		<-result.Abandoned
		assert.Equal(t, time.Hour, time.Since(start))
	})
}
