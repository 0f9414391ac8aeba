package testharness

import (
	"context"

	"github.com/millbus/millbus/bus"
)

// HandleIn registers a handler of the given kind, which calls before for each event, and then records it in the ledger.
func (s *Service) HandleIn(l *Listener, mode Mode, before func(context.Context, Event) error) {
	s.register(l, mode, func(ctx context.Context, events []Event) error {
		for _, e := range events {
			if err := before(ctx, e); err != nil {
				return err
			}
		}
		return nil
	}, RecordAll)
}

// register adds a handler whose call runs in its transaction, after record, or else before its Finish.
func (s *Service) register(l *Listener, mode Mode, call func(context.Context, []Event) error, record func(context.Context, Tx, []Event) error) {
	inTx := func(ctx context.Context, tx Tx, events []Event) error {
		if err := record(ctx, tx, events); err != nil {
			return err
		}
		return call(ctx, events)
	}
	switch mode {
	case InTx, Groups:
		l.Handle(func(ctx context.Context, tx Tx, e Event) error { return inTx(ctx, tx, []Event{e}) })
	case Batches:
		l.HandleBatch(inTx)
	case NoTx:
		bus.HandleNoTx(l, func(ctx context.Context, e Event) error {
			if err := call(ctx, []Event{e}); err != nil {
				return err
			}
			return s.Finish(ctx, func(ctx context.Context, tx Tx) error { return record(ctx, tx, []Event{e}) })
		})
	}
}
