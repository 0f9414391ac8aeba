package consumer

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/history"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/transaction"
	"github.com/millbus/millbus/internal/wake"
)

// Attempt is what the handlers of sagas and requests need of the message that they are called for.
type Attempt struct {
	// Entry is a copy, since an abandoned handler outlives its attempt.
	Entry inboxdb.Entry

	retryState retryState
	database   *Database // nil if the bus has none
	clock      wake.Clock
	sagaStep   atomic.Pointer[history.SagaStep]
	outcome    atomic.Pointer[telemetry.Outcome]
}

type attemptKey struct{}

func (c *Consumer) withAttempt(ctx context.Context, d *delivery) context.Context {
	d.attempt = &Attempt{Entry: d.Entry, retryState: d.retryState, database: c.config.Database, clock: c.flow.Clock}
	return context.WithValue(ctx, attemptKey{}, d.attempt)
}

// GetAttempt needs the context of a handler that has an [executor.Role].
func GetAttempt(ctx context.Context) *Attempt { return ctx.Value(attemptKey{}).(*Attempt) }

// SetOutcome changes how the message is counted if the handler's transaction commits.
func (a *Attempt) SetOutcome(outcome telemetry.Outcome) { a.outcome.Store(&outcome) }

// getOutcome supports a nil attempt.
func (a *Attempt) getOutcome() telemetry.Outcome {
	if a == nil || a.outcome.Load() == nil {
		return telemetry.Handled
	}
	return *a.outcome.Load()
}

// SetSagaStep adds to what the history records if the handler's transaction commits.
func (a *Attempt) SetSagaStep(step history.SagaStep) { a.sagaStep.Store(&step) }

// getSagaStep supports a nil attempt.
func (a *Attempt) getSagaStep() *history.SagaStep {
	if a == nil {
		return nil
	}
	return a.sagaStep.Load()
}

// SagaSlot is a message's position among those that are parked for a saga instance.
type SagaSlot struct {
	KeyHash, Position int64
}

// GetSagaSlot returns the zero slot unless the message was parked for its instance.
func (a *Attempt) GetSagaSlot() SagaSlot {
	if a.retryState.SagaPosition == 0 {
		return SagaSlot{}
	}
	return SagaSlot{a.Entry.KeyHash, a.retryState.SagaPosition}
}

// GetWaitedTime returns the time since the message was first parked for its saga instance, or 0.
func (a *Attempt) GetWaitedTime() time.Duration {
	if a.retryState.SagaParkedAt.IsZero() {
		return 0
	}
	return a.clock.Now().Sub(a.retryState.SagaParkedAt)
}

// ParkBehind parks the message in tx until any others before its slot have left.
func (a *Attempt) ParkBehind(ctx context.Context, tx *transaction.Tx, slot SagaSlot) error {
	tx.AfterCommit(func() { _ = a.database.Inbox.UnblockKey(ctx, slot.KeyHash) }) // or else the poller recovers the key
	return rejectIfUnstorable(a.database.Inbox.ParkBehindInTx(ctx, tx.Querier, a.beginParking(slot), slot.KeyHash, slot.Position))
}

// ParkFirst parks a message that has no predecessor in tx, for delay or until [Attempt.ReleaseParked].
func (a *Attempt) ParkFirst(ctx context.Context, tx *transaction.Tx, slot SagaSlot, delay time.Duration) error {
	tx.AfterCommit(a.database.Inbox.NotifyDue)
	return rejectIfUnstorable(a.database.Inbox.ParkFirstInTx(ctx, tx.Querier, a.beginParking(slot), slot.KeyHash, slot.Position, delay))
}

// ReleaseParked lets the messages under keyHash run once tx has committed.
func (a *Attempt) ReleaseParked(ctx context.Context, tx *transaction.Tx, keyHash int64) error {
	tx.AfterCommit(func() {
		// On MySQL, tx's snapshot may have hidden the first message. After a failure here it runs at its deadline.
		_ = a.database.DB.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) error {
			return a.database.Inbox.MakeFirstDue(ctx, q, keyHash)
		})
		a.database.Inbox.NotifyDue()
	})
	return a.database.Inbox.MakeFirstDue(ctx, tx.Querier, keyHash)
}

func (a *Attempt) beginParking(slot SagaSlot) *inboxdb.Entry {
	a.SetOutcome(telemetry.ParkedForSaga)
	entry, state := a.Entry, a.retryState
	if state.SagaParkedAt.IsZero() {
		state.SagaParkedAt = a.clock.Now()
	}
	state.SagaPosition = slot.Position
	entry.RetryState = state.encode()
	return &entry
}

func rejectIfUnstorable(err error) error {
	if errors.Is(err, sqldb.ErrUnstorable) {
		return executor.Reject("Unstorable", err)
	}
	return err
}
