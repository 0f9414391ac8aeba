package consumer

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/transaction"
)

// inboxStore is the deliveryStore of a listener with a database. A message that must wait moves into the inbox, and the broker's
// delivery is acked.
type inboxStore struct {
	database   *Database
	subscriber message.Subscriber
	limiter    *limiter
	lifecycle  *lifecycle
	monitor    *outage.Monitor
}

// lease waits until the ack is sent. If a crash lost the ack, the broker's copy could outlive the row, and be
// delivered as a new message.
func (s *inboxStore) lease(ctx context.Context, d *delivery) (bool, error) {
	leased, err := s.database.Inbox.Lease(ctx, &d.Entry, s.database.Lease)
	if leased {
		d.releaseBytes = consume.ReserveBytes(s.subscriber, len(d.Body))
		d.settle((*consume.Acknowledger).AckSync)
	}
	return leased, wrapUnstorableError(err)
}

func (s *inboxStore) park(ctx context.Context, d *delivery, delay time.Duration) (bool, error) {
	return storeAndAck(d, func() (bool, error) { return s.database.Inbox.Park(ctx, &d.Entry, delay) })
}

func (s *inboxStore) parkForFlowControl(ctx context.Context, d *delivery, delay time.Duration) (bool, error) {
	return s.park(ctx, d, delay)
}

func (s *inboxStore) parkForType(ctx context.Context, d *delivery) (bool, error) {
	return storeAndAck(d, func() (bool, error) { return s.database.Inbox.ParkForType(ctx, &d.Entry) })
}

func storeAndAck(d *delivery, store func() (bool, error)) (bool, error) {
	d.RetryState = d.retryState.encode()
	stored, err := store()
	if stored {
		d.ack()
	}
	return stored, wrapUnstorableError(err)
}

func (s *inboxStore) notifyGateChanged(flow.State) { s.database.Inbox.NotifyDue() }

func wrapUnstorableError(err error) error {
	if errors.Is(err, sqldb.ErrUnstorable) {
		return fmt.Errorf("%w: %w", errNotStorable, err)
	}
	return err
}

func (s *inboxStore) markProcessed(ctx context.Context, d *delivery) (marked bool, err error) {
	err = s.database.DB.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) error {
		isFirstDelivery, err := s.database.Inbox.RecordProcessed(ctx, q, s.database.Retention, d.Entry)
		marked = err == nil && isFirstDelivery[0]
		return err
	})
	return marked, err
}

func (s *inboxStore) remove(ctx context.Context, d *delivery) (removed bool, err error) {
	err = s.database.DB.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) error {
		removed, err = s.database.Inbox.Remove(ctx, q, d.Entry)
		return err
	})
	return removed, err
}

func (s *inboxStore) deadLetter(ctx context.Context, d *delivery, letter deadletter.Letter) (bool, error) {
	return s.database.DeadLetters.Move(ctx, d.Entry, letter)
}

func (s *inboxStore) isOutage(ctx context.Context, _ error) bool {
	err := s.database.DB.CheckWritable(ctx)
	s.monitor.Observe(ctx, err)
	return err != nil
}

func (s *inboxStore) beginAttempt(ctx context.Context, batch []*delivery) (context.Context, executor.Transactor, func()) {
	entries := collectEntries(batch) // copies, since an abandoned handler outlives the attempt
	acknowledgers := make([]*consume.Acknowledger, len(batch))
	for i, d := range batch {
		acknowledgers[i] = d.acknowledger
	}
	isGroup := formsGroup(batch)
	transact := func(ctx context.Context, work func(context.Context, any, []bool) error) error {
		return s.transact(ctx, entries, acknowledgers, isGroup, work)
	}
	if !entries[0].IsLeased() {
		return ctx, transact, func() {}
	}

	ctx, cancel := context.WithCancel(ctx)
	renewal := &leaseRenewal{ctx: s.lifecycle.recording, database: s.database, entry: entries[0], onLost: cancel}
	renewal.start()
	needsConnection := batch[0].handler.Mode == executor.WithoutTransaction
	transactLeased := func(ctx context.Context, work func(context.Context, any, []bool) error) error {
		if needsConnection {
			release, err := s.limiter.connections.acquire(ctx)
			if err != nil {
				return context.Cause(ctx)
			}
			defer release()
		}
		renewal.pause() // from here the row's lock keeps other replicas out
		err := transact(ctx, work)
		if err != nil && needsConnection {
			renewal.resume() // the handler may go on after a Finish that failed
		}
		return err
	}
	return ctx, transactLeased, func() {
		renewal.end()
		cancel()
	}
}

// transact commits work together with the entries' records, and with their deletion from a queue on the same database.
func (s *inboxStore) transact(ctx context.Context, entries []inboxdb.Entry, acknowledgers []*consume.Acknowledger, isGroup bool, work func(context.Context, any, []bool) error) error {
	deleteRows, markDeleted := consume.BuildRowDelete(s.database.DB, acknowledgers)
	recording := s.database.Inbox.NewRecording(s.database.Retention, deleteRows, entries...)
	return s.database.RunTx(ctx, sqldb.TxOptions{Isolation: s.database.Isolation, First: &recording.Statement}, func(ctx context.Context, tx *transaction.Tx) error {
		isFirstDelivery, err := recording.Run(ctx, tx.Querier)
		if err != nil {
			return fmt.Errorf("%w: inbox: %w", sqldb.ErrInterrupted, err)
		}
		if limitLockWait := s.database.DB.Dialect().LimitLockWait; isGroup && limitLockWait != "" {
			if _, err := tx.Querier.Exec(ctx, limitLockWait); err != nil {
				return fmt.Errorf("%w: %w", sqldb.ErrInterrupted, err)
			}
		}
		if recording.AreRowsDeleted {
			tx.AfterCommit(markDeleted)
		}
		return work(ctx, tx.Value, isFirstDelivery)
	})
}

// leaseRenewal renews one attempt's lease while no transaction of that attempt is open.
type leaseRenewal struct {
	ctx      context.Context
	database *Database
	entry    inboxdb.Entry
	onLost   func()

	mu    sync.Mutex
	stop  func()
	ended bool
}

func (r *leaseRenewal) start() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.ended {
		r.stop = r.database.Inbox.StartRenewal(r.ctx, r.entry, r.database.Lease, r.onLost)
	}
}

func (r *leaseRenewal) pause() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stop()
}

// resume renews at once, since the transaction may have taken most of the lease.
func (r *leaseRenewal) resume() {
	ctx, cancel := context.WithTimeout(r.ctx, time.Second) // the handler is waiting, and the database may be unavailable
	defer cancel()
	entry := r.entry
	_, _ = r.database.Inbox.Lease(ctx, &entry, r.database.Lease) // the next renewal notices a lost lease
	r.start()
}

func (r *leaseRenewal) end() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ended = true
	r.stop()
}
