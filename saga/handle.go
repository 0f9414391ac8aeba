package saga

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/consumer"
	"github.com/millbus/millbus/internal/errtree"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/gotype"
	"github.com/millbus/millbus/internal/history"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sagadb"
	"github.com/millbus/millbus/internal/sagahost"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/transaction"
)

// parkedRowMargin keeps the row of an instance that has not started for longer than its parked messages wait.
const parkedRowMargin = time.Hour

// execution is one message's attempt, under its instance's lock.
type execution[S, Tx any] struct {
	*Saga[S, Tx]
	step    *step[S, Tx]
	attempt *consumer.Attempt
	tx      *transaction.Tx
	id      string
	row     *sagadb.Row
}

func (s *Saga[S, Tx]) handle(ctx context.Context, tx Tx, step *step[S, Tx], msg any) (err error) {
	e := execution[S, Tx]{Saga: s, step: step, attempt: consumer.GetAttempt(ctx), tx: transaction.FromContext(ctx, s.host.DB)}
	if e.id, err = e.findID(msg); err != nil {
		return executor.Reject("MissingSagaID", err)
	}
	ctx, span := s.host.Telemetry.StartSagaSpan(sagahost.WithSagaID(ctx, e.id), s.table.Saga, e.id)
	defer func() { telemetry.End(span, errtree.GetTypeName(err)) }()
	if e.row, err = s.table.Lock(ctx, e.tx.Querier, e.attempt.Entry.Tenant(), e.id, step.handlers[onStart] != nil); err != nil {
		return err
	}

	timeoutName, isTimeout := e.getTimeoutName()
	if isTimeout && e.row.Timeouts[timeoutName].MessageID != e.attempt.Entry.ID {
		e.attempt.SetOutcome(telemetry.Stale)
		return nil
	}
	slot := e.attempt.GetSagaSlot()
	isFirst := e.row.ParkedKey == 0 || slot.KeyHash == e.row.ParkedKey
	switch {
	case e.row.Status == sagadb.NotStarted && step.handlers[onStart] == nil:
		return e.parkUntilStart(ctx, isFirst)
	case e.row.Status != sagadb.NotStarted && !isFirst:
		return e.parkBehind(ctx)
	case slot == consumer.SagaSlot{KeyHash: e.row.ParkedKey, Position: e.row.LastPosition}:
		e.row.ParkedKey, e.row.LastPosition = 0, 0 // none is left
	}
	when := e.chooseTrigger(isTimeout)
	if step.handlers[when] == nil {
		return e.rejectOrIgnore(ctx, when)
	}
	return e.call(ctx, tx, when, msg)
}

func (e *execution[S, Tx]) getTimeoutName() (name string, isTimeout bool) {
	name = e.attempt.Entry.Headers[contracts.HeaderSagaTimeout]
	return name, name != "" && e.step.handlers[onTimeout] != nil
}

func (e *execution[S, Tx]) findID(msg any) (string, error) {
	id, source := e.attempt.Entry.Headers[contracts.HeaderSagaID], "the saga-id header"
	if _, isTimeout := e.getTimeoutName(); !isTimeout && len(e.step.getIDs) > 0 {
		id, source = e.step.getIDs[0](msg), "the id that the saga's function returned"
		if slices.ContainsFunc(e.step.getIDs[1:], func(getID func(any) string) bool { return getID(msg) != id }) {
			return "", fmt.Errorf("saga %q: the functions for %T return different ids", e.table.Saga, msg)
		}
	}
	if err := contracts.ValidateName(source, id); err != nil {
		return "", fmt.Errorf("saga %q: %w", e.table.Saga, err)
	}
	return id, nil
}

func (e *execution[S, Tx]) parkUntilStart(ctx context.Context, isFirst bool) error {
	remaining := e.settings.startTimeout - e.attempt.GetWaitedTime()
	if remaining <= 0 {
		return executor.Reject("SagaNotStarted", fmt.Errorf("instance %q of saga %q did not start within %v", e.id, e.table.Saga, e.settings.startTimeout))
	}
	e.row.SetStatus(sagadb.NotStarted, min(e.settings.startTimeout, math.MaxInt64-parkedRowMargin)+parkedRowMargin)
	if !isFirst {
		return e.parkBehind(ctx)
	}
	slot := e.attempt.GetSagaSlot()
	if e.row.ParkedKey == 0 {
		e.row.ParkedKey = rows.NewLeaseToken()
		slot = e.takeNextSlot()
	}
	if err := e.attempt.ParkFirst(ctx, e.tx, slot, remaining); err != nil {
		return err
	}
	return e.table.Save(ctx, e.tx.Querier, e.row)
}

// parkBehind does not read whether the earlier messages are still there, since only the locked row is current under a snapshot.
func (e *execution[S, Tx]) parkBehind(ctx context.Context) error {
	if err := e.attempt.ParkBehind(ctx, e.tx, e.takeNextSlot()); err != nil {
		return err
	}
	return e.table.Save(ctx, e.tx.Querier, e.row)
}

func (e *execution[S, Tx]) takeNextSlot() consumer.SagaSlot {
	e.row.LastPosition++
	return consumer.SagaSlot{KeyHash: e.row.ParkedKey, Position: e.row.LastPosition}
}

func (e *execution[S, Tx]) chooseTrigger(isTimeout bool) trigger {
	hasStartedOnType := slices.ContainsFunc(e.step.registration.Names, func(name string) bool { return slices.Contains(e.row.StartTypes, name) })
	switch {
	case isTimeout:
		return onTimeout
	case e.row.Status == sagadb.Completed:
		return onCompleted
	case e.step.handlers[onStart] != nil && !hasStartedOnType:
		return onStart
	}
	return onMessage
}

func (e *execution[S, Tx]) rejectOrIgnore(ctx context.Context, when trigger) error {
	kind, situation := "SagaCompleted", "has completed"
	switch {
	case when == onMessage && e.step.handlers[onStart] == nil:
		return executor.Reject("NoHandler", fmt.Errorf("instance %q of saga %q is running, and has no On handler for the type", e.id, e.table.Saga))
	case when == onMessage:
		kind, situation = "SagaStarted", "was already started by a message of this type"
	}
	if !e.step.ignoresLate {
		return executor.Reject(kind, fmt.Errorf("instance %q of saga %q %s; register %s or IgnoreLate for the type", e.id, e.table.Saga, situation, triggerNames[when]))
	}
	handler.Logger(ctx).InfoContext(ctx, "late message ignored", "saga", e.table.Saga, "saga_id", e.id)
	e.attempt.SetOutcome(telemetry.Ignored)
	return nil
}

// call runs the user's handler, and stores the instance.
func (e *execution[S, Tx]) call(ctx context.Context, tx Tx, when trigger, msg any) error {
	row, instance := e.row, &Instance[S]{ID: e.id, isCompleted: when == onCompleted}
	encode, err := e.settings.decodeState(row, &instance.State)
	if err != nil {
		return err
	}
	if err := e.step.handlers[when](ctx, tx, instance, msg); err != nil {
		return err
	}
	if row.State, err = encode(); err != nil {
		return err
	}
	row.Version, row.UpdatedAt = e.settings.version, row.Now
	switch when {
	case onStart:
		err = e.recordStart(ctx)
	case onTimeout:
		name, _ := e.getTimeoutName()
		delete(row.Timeouts, name)
		e.countAfterCommit(ctx, telemetry.SagaTimedOut)
	default:
	}
	obsoleteIDs := e.removeTimeouts(instance)
	if err == nil {
		err = e.addTimeouts(ctx, instance)
	}
	if err != nil {
		return err
	}
	if instance.isCompleted && row.Status != sagadb.Completed {
		row.SetStatus(sagadb.Completed, e.settings.retention)
		e.countAfterCommit(ctx, telemetry.SagaCompleted)
	}
	e.attempt.SetSagaStep(history.SagaStep{Name: e.table.Saga, ID: e.id, Step: describeStep(when, instance.isCompleted), CancelledIDs: obsoleteIDs})
	// The save comes first, since it shows that the transaction is still open. A message that is not deleted is stale on arrival.
	err = e.table.Save(ctx, e.tx.Querier, row)
	for i := 0; i < len(obsoleteIDs) && err == nil; i++ {
		err = e.host.Outbox.Unschedule(ctx, e.tx.Querier, e.attempt.Entry.Tenant(), obsoleteIDs[i])
	}
	return err
}

func describeStep(when trigger, isCompleted bool) string {
	step := map[trigger]string{onStart: "started", onMessage: "continued", onTimeout: "timed out", onCompleted: "had already completed"}[when]
	switch {
	case !isCompleted || when == onCompleted:
		return step
	case when == onMessage:
		return "completed"
	}
	return step + " and completed"
}

func (e *execution[S, Tx]) recordStart(ctx context.Context) error {
	e.row.StartTypes = append(e.row.StartTypes, e.step.registration.Names[0])
	if e.row.Status != sagadb.NotStarted {
		return nil
	}
	e.row.SetStatus(sagadb.Running, 0)
	e.countAfterCommit(ctx, telemetry.SagaStarted)
	if e.row.ParkedKey == 0 {
		return nil
	}
	return e.attempt.ReleaseParked(ctx, e.tx, e.row.ParkedKey)
}

func (e *execution[S, Tx]) countAfterCommit(ctx context.Context, event telemetry.Event) {
	e.tx.AfterCommit(func() { e.host.Telemetry.CountEvent(ctx, event, e.table.Saga, 1) })
}

// removeTimeouts returns the message ids of the timeouts that no longer apply.
func (e *execution[S, Tx]) removeTimeouts(instance *Instance[S]) (messageIDs []string) {
	for name, pending := range e.row.Timeouts {
		if _, isChanged := instance.timeouts[name]; isChanged || instance.isCompleted {
			delete(e.row.Timeouts, name)
			messageIDs = append(messageIDs, pending.MessageID)
		}
	}
	return messageIDs
}

func (e *execution[S, Tx]) addTimeouts(ctx context.Context, instance *Instance[S]) error {
	for _, name := range slices.Sorted(maps.Keys(instance.timeouts)) {
		change := instance.timeouts[name]
		if change.isCancelled || instance.isCompleted && e.row.Status != sagadb.Completed {
			continue
		}
		if err := e.scheduleTimeout(ctx, name, change); err != nil {
			return fmt.Errorf("saga %q: SetTimeout %.255q: %w", e.table.Saga, name, err)
		}
	}
	return nil
}

func (e *execution[S, Tx]) scheduleTimeout(ctx context.Context, name string, change timeoutChange) error {
	contract, typeErr := gotype.Base(reflect.TypeOf(change.msg))
	if err := cmp.Or(contracts.ValidateName("its name", name), typeErr); err != nil {
		return err
	}
	if e.row.Status == sagadb.Completed {
		return errors.New("the instance has completed")
	}
	if step := e.steps[contract]; step == nil || step.handlers[onTimeout] == nil {
		return fmt.Errorf("the saga has no OnTimeout handler for %v", contract)
	}
	scheduled, err := e.host.ScheduleToSelf(ctx, e.tx.Querier, change.msg, change.delay, name)
	if e.row.Timeouts == nil {
		e.row.Timeouts = map[string]sagadb.Timeout{}
	}
	e.row.Timeouts[name] = sagadb.Timeout{MessageID: scheduled.ID, Type: scheduled.Type(), DueAt: e.row.Now.Add(max(change.delay, 0))}
	return err
}
