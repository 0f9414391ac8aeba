// Package saga runs a process that spans several messages, with state that commits together with each handler.
//
//	checkout := saga.New[Checkout](l, "checkout")
//	checkout.StartOn(func(e OrderPlaced) string { return e.OrderID }, reserveStock)
//	checkout.On(func(e PaymentCaptured) string { return e.OrderID }, confirmOrder)
//	checkout.OnTimeout(releaseStock)
//	checkout.OnCompleted(nil, refundLatePayment)
//
// An instance runs one handler at a time, over all replicas. A message that comes before its instance waits for the start.
package saga

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/gotype"
	"github.com/millbus/millbus/internal/sagadb"
	"github.com/millbus/millbus/internal/sagahost"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/retry"
)

// Saga is a definition whose instances have the state S, on a bus whose transactions have the type Tx.
type Saga[S, Tx any] struct {
	host     *sagahost.Host
	table    sagadb.Table
	settings settings
	steps    map[reflect.Type]*step[S, Tx]
}

// Handler is a step of a saga. Its changes to the instance, its writes and what it publishes commit together.
type Handler[S, Tx, T any] = func(ctx context.Context, tx Tx, instance *Instance[S], msg T) error

// trigger is the situation in which a handler is called.
type trigger int

const (
	onStart trigger = iota
	onMessage
	onTimeout
	onCompleted
	triggerCount
)

var triggerNames = [triggerCount]string{"StartOn", "On", "OnTimeout", "OnCompleted"}

// step is all that a saga does with one contract.
type step[S, Tx any] struct {
	registration *executor.Registration
	getIDs       []func(msg any) string
	handlers     [triggerCount]Handler[S, Tx, any]
	ignoresLate  bool
}

// New defines a saga on a listener. S is stored as JSON. The name identifies its instances within the service, so it must not change.
func New[S, Tx any](l *bus.TxConsumer[Tx], name string, options ...Option) *Saga[S, Tx] {
	host := sagahost.Unwrap(l)
	s := &Saga[S, Tx]{
		host: host, table: sagadb.Table{DB: host.DB, Service: host.Service, Saga: name, IsMultiTenant: host.IsMultiTenant},
		settings: newSettings(options), steps: map[reflect.Type]*step[S, Tx]{},
	}
	host.Register(text.GetCallSite(1), func() error {
		return errors.Join(contracts.ValidateName("the saga's name", name), s.settings.validate(), validateStateType(reflect.TypeFor[S]()), host.AddSaga(name, s.run))
	}, s.validateSteps)
	return s
}

func (s *Saga[S, Tx]) run(ctx context.Context) {
	for _, event := range []telemetry.Event{telemetry.SagaStarted, telemetry.SagaCompleted, telemetry.SagaTimedOut} {
		s.host.Telemetry.CountEvent(ctx, event, s.table.Saga, 0) // or its first increase would not show in a rate
	}
	s.table.Prune(ctx, s.host.Telemetry.Database)
}

func (s *Saga[S, Tx]) validateSteps() error {
	for _, step := range s.steps {
		if step.handlers[onStart] != nil {
			return nil
		}
	}
	return fmt.Errorf("saga %q has no StartOn handler", s.table.Saga)
}

// StartOn starts an instance for a message of type T, under the id that getID returns. A saga may start on several types, and each
// of their handlers runs once for an instance. A second message of one type goes to its [Saga.On] handler, or else is late.
// Any rules given apply to the type, before the listener's.
func (s *Saga[S, Tx]) StartOn[T any](getID func(T) string, handle Handler[S, Tx, T], rules ...retry.Rule) {
	s.addHandler(onStart, getID, handle, rules)
}

// On handles a message for a running instance. If getID is nil, the instance is that of the message's saga-id header,
// which a reply to the saga's own message has.
func (s *Saga[S, Tx]) On[T any](getID func(T) string, handle Handler[S, Tx, T], rules ...retry.Rule) {
	s.addHandler(onMessage, getID, handle, rules)
}

// OnTimeout handles the message of an [Instance.SetTimeout].
func (s *Saga[S, Tx]) OnTimeout[T any](handle Handler[S, Tx, T], rules ...retry.Rule) {
	s.addHandler(onTimeout, nil, handle, rules)
}

// OnCompleted handles a message for an instance that has completed, as to refund a late payment. If getID is nil, the id is
// found as for the type's other handlers.
func (s *Saga[S, Tx]) OnCompleted[T any](getID func(T) string, handle Handler[S, Tx, T], rules ...retry.Rule) {
	s.addHandler(onCompleted, getID, handle, rules)
}

// IgnoreLate drops and counts a message of type T that comes after its instance has completed, or that would start it a
// second time. By default such a message is dead-lettered.
func (s *Saga[S, Tx]) IgnoreLate[T any]() {
	callSite := text.GetCallSite(1)
	s.host.Register(callSite, func() error {
		s.getStep[T](callSite).ignoresLate = true
		return nil
	}, nil)
}

func (s *Saga[S, Tx]) addHandler[T any](when trigger, getID func(T) string, handle Handler[S, Tx, T], rules retry.Policy) {
	callSite, contract := text.GetCallSite(2), reflect.TypeFor[T]()
	s.host.Register(callSite, func() error {
		step := s.getStep[T](callSite)
		switch {
		case handle == nil:
			return errors.New("the handler is nil")
		case getID == nil && when == onStart:
			return errors.New("StartOn requires a function that returns the instance's id")
		case step.handlers[when] != nil:
			return fmt.Errorf("saga %q already has an %s handler for %v", s.table.Saga, triggerNames[when], contract)
		}
		if getID != nil {
			step.getIDs = append(step.getIDs, func(msg any) string { return getID(gotype.Convert(msg, contract).(T)) })
		}
		step.handlers[when] = func(ctx context.Context, tx Tx, instance *Instance[S], msg any) error {
			return handle(ctx, tx, instance, gotype.Convert(msg, contract).(T))
		}
		step.registration.Policy = append(step.registration.Policy, rules...)
		return rules.Check()
	}, nil)
}

// getStep registers T with the listener on its first use.
func (s *Saga[S, Tx]) getStep[T any](callSite string) *step[S, Tx] {
	contract, _ := gotype.Base(reflect.TypeFor[T]()) // the listener reports the error
	if s.steps[contract] == nil {
		added := &step[S, Tx]{}
		added.registration = &executor.Registration{
			CallSite: callSite, Mode: executor.InTransaction, Role: executor.RunsSaga,
			Invoker: executor.NewInvoker(func(ctx context.Context, tx Tx, messages []T) error { return s.handle(ctx, tx, added, messages[0]) }),
		}
		s.host.AddHandler(added.registration)
		s.steps[contract] = added
	}
	return s.steps[contract]
}
