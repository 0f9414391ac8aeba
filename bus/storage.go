package bus

import (
	"context"
	"time"

	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/heartbeat"
	"github.com/millbus/millbus/internal/history"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/schedule"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/transaction"
	"github.com/millbus/millbus/transport"
)

// storage is the part of a bus that needs a database, with the transaction type erased.
type storage struct {
	db        *sqldb.DB
	outbox    *outboxdb.Writer
	relay     *outboxdb.Relay
	runTx     transaction.Runner
	pauses    *flow.PauseTable
	schedules *schedule.Runner  // nil if the bus has none
	history   *history.Recorder // nil unless Config.History is set
	telemetry *telemetry.Telemetry
	// tasks run from Start to Stop.
	tasks    []func(context.Context)
	replica  *heartbeat.Replica // set once the registrations have ended
	txSender txSender           // nil unless the transport's queues are in db
}

// txSender is a client whose queues are tables.
type txSender interface {
	IsStoredIn(db *sqldb.DB) bool
	// SendInTx writes messages to their queues, except those that no queue takes and those of a blocked key, which it
	// returns. wake tells listeners of the others, and whether tx is known to have committed.
	SendInTx(ctx context.Context, db *sqldb.DB, tx sqldb.Querier, messages []transport.Outgoing, isBlocked map[string]bool) (unsent []transport.Outgoing, wake func(isCommitted bool), err error)
}

func (s *storage) write(ctx context.Context, q sqldb.Querier, messages []transport.Outgoing, due outboxdb.Schedule) error {
	guarded, err := s.db.RequireTx(ctx, q)
	if err != nil {
		return err
	}
	if s.history == nil {
		return s.writeGuarded(ctx, q, guarded, messages, due)
	}
	event := history.Event{Kind: history.Published, StartedAt: time.Now().UTC(), DueAt: due.At.UTC()}
	if due.After > 0 {
		event.DueAt = event.StartedAt.Add(due.After)
	}
	return s.history.AddWith(ctx, guarded, history.NewPublishRecords(event, messages), func(guarded sqldb.Querier) error {
		return s.writeGuarded(ctx, q, guarded, messages, due)
	})
}

func (s *storage) writeGuarded(ctx context.Context, q, guarded sqldb.Querier, messages []transport.Outgoing, due outboxdb.Schedule) (err error) {
	if s.txSender != nil && due.IsZero() {
		if messages, err = s.sendInTx(ctx, q, guarded, messages); err != nil || len(messages) == 0 {
			return err
		}
	}
	if due.IsZero() {
		err = s.outbox.Add(ctx, guarded, messages...)
	} else {
		err = s.outbox.AddScheduled(ctx, guarded, due, messages...)
		s.relay.NotifyScheduled(due)
	}
	if err == nil {
		s.notifyOfCommit(ctx, q, s.relay.NotifyCommitted, s.relay.NotifyPending)
	}
	return err
}

// sendInTx returns the messages that must go through the outbox.
func (s *storage) sendInTx(ctx context.Context, q, guarded sqldb.Querier, messages []transport.Outgoing) ([]transport.Outgoing, error) {
	isBlocked, err := s.outbox.FindBlockedKeys(ctx, guarded, messages)
	if err != nil {
		return nil, err
	}
	unsent, wake, err := s.txSender.SendInTx(ctx, s.db, guarded, messages, isBlocked)
	if err == nil {
		s.telemetry.CountSentInTx(ctx, messages, unsent)
		s.notifyOfCommit(ctx, q, func() { wake(true) }, func() { wake(false) })
	}
	return unsent, err
}

// notifyOfCommit calls onCommit after q's commit if Millbus will make that, and otherwise onPending now.
func (s *storage) notifyOfCommit(ctx context.Context, q sqldb.Querier, onCommit, onPending func()) {
	if open := transaction.FromContext(ctx, s.db); open != nil && sqldb.IsSameTx(open.Querier, q) {
		open.AfterCommit(onCommit)
	} else {
		onPending()
	}
}
