// Package inboxdb changes the table that gives a message one effect on a listener, and runs its poller. A row is either
// a deduplication record, which says that an id was processed, or a parked message, which waits for its next attempt.
// Every change is conditional on the state last read, so replicas need no other coordination.
// Package inbox has the operator's view of the same table.
package inboxdb

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/heartbeat"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/wake"
)

// Writer changes one listener's part of the inbox.
type Writer struct {
	db       *sqldb.DB
	service  string
	listener string

	// Types are the wire names that this process handles.
	Types        []string
	HandledTypes *heartbeat.HandledTypes

	hasTypeParked atomic.Bool // as of the last poll
	dueSignal     wake.Signal
	dispatched    sync.Map // keys of the due entries that workers have
	transferBytes *semaphore.Weighted
}

// NewWriter returns the writer of a service's listener, which is identified by its queue's name.
func NewWriter(db *sqldb.DB, service, listener string) *Writer {
	return &Writer{
		db: db, service: service, listener: listener,
		HandledTypes: &heartbeat.HandledTypes{Listener: flow.Listener{DB: db, Service: service, Name: listener}},
		dueSignal:    wake.New(), transferBytes: semaphore.NewWeighted(maxTransferBytes),
	}
}

// A driver makes two or three copies of a body while a statement carries it. So statements with bodies over
// smallTransferBytes share maxTransferBytes.
const smallTransferBytes, maxTransferBytes = 1 << 20, 8 << 20

// reserveTransfer waits until a statement may carry a body of bodyBytes.
func (in *Writer) reserveTransfer(ctx context.Context, bodyBytes int) (release func(), err error) {
	if bodyBytes <= smallTransferBytes {
		return func() {}, nil
	}
	weight := int64(min(bodyBytes, maxTransferBytes))
	if err := in.transferBytes.Acquire(ctx, weight); err != nil {
		return nil, err
	}
	return func() { in.transferBytes.Release(weight) }, nil
}

// Entry is a message, and what the inbox knows of it.
type Entry struct {
	contracts.Envelope
	Attempts           int    // attempts that failed and were counted
	UnfinishedAttempts int    // consecutive attempts that began and were not seen to end
	Reason             string // why the last attempt failed
	KeyHash            int64  // stands for its ordering key on an ordered listener, and is otherwise 0
	UnscopedKeyHash    int64  // the KeyHash that it had before MultiTenant was set, or 0
	RetryState         string // is stored by Park and loaded by Claim, which do not interpret it

	leaseToken int64
	rowKey     string // if set, replaces the key that the id gives
}

// The values of [Entry.Reason] for a wait that is not a cooldown.
const (
	ReasonKeyRateLimit = "it waits for its key's rate limit"
	ReasonSaga         = "it waits for its saga instance to start, or for that instance's earlier messages"
)

// IsLeased reports whether the message is in the table under this process's lease.
func (e *Entry) IsLeased() bool { return e.leaseToken != 0 }

// GetRowKey returns what identifies the message among its listener's.
func (e *Entry) GetRowKey() string { return cmp.Or(e.rowKey, e.DedupeKey()) }

func (e *Entry) getRowKey() []byte { return []byte(e.GetRowKey()) }

const (
	// ListenerCondition selects one listener's rows.
	ListenerCondition  = "service = ? AND listener = ?"
	rowCondition       = ListenerCondition + " AND message_key = ?"
	leasedRowCondition = rowCondition + " AND claim = ?"
)

// appendLeasedRowArgs appends the arguments of leasedRowCondition.
func (in *Writer) appendLeasedRowArgs(e *Entry, args ...any) []any {
	return append(args, in.service, in.listener, e.getRowKey(), e.leaseToken)
}

// buildInsert returns a statement that skips rows whose key exists. columns name the expressions in shared, which
// follow the service and the listener, and then the columnCount columns of values.
func (in *Writer) buildInsert(columns string, shared sqldb.Statement, columnCount int, values []any) sqldb.Statement {
	insert := in.buildUnexpandedInsert(columns, shared, columnCount, values)
	return sqldb.Statement{Query: in.db.SQL(insert.Query), Args: insert.Args}
}

func (in *Writer) buildUnexpandedInsert(columns string, shared sqldb.Statement, columnCount int, values []any) sqldb.Statement {
	shared = sqldb.Statement{Query: "?, ?, " + shared.Query, Args: append([]any{in.service, in.listener}, shared.Args...)}
	source := in.db.BuildValues(shared, columnCount, values)
	return sqldb.Statement{Query: "{insert_ignore} {inbox} (service, listener, " + columns + ") " + source.Query + " {on_conflict_do_nothing}", Args: source.Args}
}
