package inboxdb

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/wake"
)

// A parked row's due_at is when it may next be claimed: the end of its cooldown, or of its lease.

// failureHeaderReserveBytes leaves room for the headers that a parked message gains if it becomes a dead letter.
const failureHeaderReserveBytes = 32 << 10

// CheckSize returns [sqldb.ErrUnstorable] if e is too large to store.
func (in *Writer) CheckSize(e contracts.Envelope) error {
	return in.db.CheckSize(rows.Size(e) + failureHeaderReserveBytes)
}

// Park stores e to run again after delay, and ends any lease on it. It reports false if the id is meanwhile
// processed or parked elsewhere.
func (in *Writer) Park(ctx context.Context, e *Entry, delay time.Duration) (bool, error) {
	parked, err := in.storeEntry(ctx, e, buildDueIn(delay), 0)
	if parked {
		in.NotifyDue()
	}
	return parked, err
}

// Lease stores e as leased to this process, or extends the lease. It reports false as [Writer.Park] does.
func (in *Writer) Lease(ctx context.Context, e *Entry, duration time.Duration) (bool, error) {
	return in.storeEntry(ctx, e, buildDueIn(duration), cmp.Or(e.leaseToken, rows.NewLeaseToken()))
}

func buildDueIn(delay time.Duration) sqldb.Statement {
	return sqldb.Statement{Query: "{now} + ?", Args: []any{delay.Microseconds()}}
}

func (in *Writer) storeEntry(ctx context.Context, e *Entry, dueAt sqldb.Statement, token int64) (bool, error) {
	state := sqldb.Statement{Query: dueAt.Query, Args: append(dueAt.Args, token, e.Attempts, e.UnfinishedAttempts, e.Reason)}
	var statement sqldb.Statement
	if e.IsLeased() {
		assignments := "due_at = " + dueAt.Query + ", claim = ?, attempts = ?, starts = ?, reason = ?"
		if token == 0 {
			assignments, state.Args = assignments+", headers = ?", append(state.Args, rows.EncodeHeaders(e.getStoredEnvelope().Headers))
		}
		statement.Query = in.db.SQL("UPDATE {inbox} SET " + assignments + " WHERE " + leasedRowCondition)
		statement.Args = in.appendLeasedRowArgs(e, state.Args...)
	} else {
		if err := in.CheckSize(e.Envelope); err != nil {
			return false, err
		}
		release, err := in.reserveTransfer(ctx, len(e.Body))
		if err != nil {
			return false, err
		}
		defer release()
		statement = in.buildParkedInsert(e, state)
	}
	rowCount, err := in.db.Exec(ctx, statement.Query, statement.Args...)
	if rowCount == 1 {
		e.leaseToken = token
	}
	return rowCount == 1, err
}

// buildParkedInsert puts e at the front of its key. state has the expression for due_at, and as arguments that
// expression's, the lease token, both counts and the reason.
func (in *Writer) buildParkedInsert(e *Entry, state sqldb.Statement) sqldb.Statement {
	state.Query += ", ?, ?, ?, ?, 0"
	return in.buildInsert("due_at, claim, attempts, starts, reason, place, line, message_key, message_id, headers, body",
		state, 5, rows.Values([]any{rows.NullIfZero(e.KeyHash), e.getRowKey()}, e.getStoredEnvelope()))
}

// getStoredEnvelope has the retry state as a header, since schema 1 has no column for it.
func (e *Entry) getStoredEnvelope() contracts.Envelope {
	stored := e.Envelope
	if e.RetryState != "" {
		stored.Headers = contracts.Headers{contracts.HeaderRetryState: e.RetryState}
		maps.Copy(stored.Headers, e.Headers)
	}
	return stored
}

func (e *Entry) setStoredEnvelope(stored contracts.Envelope) {
	e.Envelope, e.RetryState = stored, stored.Headers[contracts.HeaderRetryState]
	delete(e.Headers, contracts.HeaderRetryState)
}

// Add stores messages to run now. It skips ids that the inbox already has.
func (in *Writer) Add(ctx context.Context, messages []contracts.Envelope) error {
	chunks, err := rows.ChunkByStatementLimit(in.db, messages, func(m contracts.Envelope) contracts.Envelope { return m })
	if err != nil {
		return err
	}
	for _, chunk := range chunks {
		var values []any
		for _, m := range chunk {
			values = rows.Values(append(values, []byte(m.DedupeKey())), m)
		}
		insert := in.buildInsert("due_at, claim, reason, message_key, message_id, headers, body", sqldb.Statement{Query: "{now}, 0, ''"}, 4, values)
		if _, err := in.db.Exec(ctx, insert.Query, insert.Args...); err != nil {
			return err
		}
	}
	return nil
}

// DueEntry identifies a parked message without loading it.
type DueEntry struct {
	UnfinishedAttempts int
	// LeaseExpired is set if the process that last claimed the message never gave it up, as after a crash.
	LeaseExpired bool

	rowKey string
	dueAt  int64
	dueIn  time.Duration // zero or less once it is due
}

// listDue returns, of the parked messages that meet a condition, the limit that are due soonest.
func (in *Writer) listDue(ctx context.Context, condition string, limit int) (entries []DueEntry, err error) {
	err = in.db.Read(ctx, func(row sqldb.Row) error {
		var entry DueEntry
		var key []byte
		var micros int64
		err := row.Scan(&key, &entry.UnfinishedAttempts, &entry.LeaseExpired, &entry.dueAt, &micros)
		entry.rowKey = string(key)
		if entry.dueAt < firstTypeSlot {
			entry.dueIn = time.Duration(micros) * time.Microsecond
		}
		entries = append(entries, entry)
		return err
	}, in.db.SQL(fmt.Sprintf("SELECT message_key, starts, claim <> 0, due_at, due_at - {now} FROM {inbox} {index:due} WHERE %s "+
		"AND %s ORDER BY due_at {limit} %d{end_limit}", ListenerCondition, condition, limit)), in.service, in.listener)
	return entries, err
}

// Candidate is a due message, with what is known of its failures.
type Candidate struct {
	DueEntry
	Attempts   int
	RetryState string
}

// ListCandidates returns up to limit due messages, first those that have never failed and then those that have waited longest.
func (in *Writer) ListCandidates(ctx context.Context, limit int) (candidates []Candidate, err error) {
	var c Candidate
	var key []byte
	scan := rows.Scanner(&key, &c.UnfinishedAttempts, &c.LeaseExpired, &c.dueAt, &c.Attempts)
	err = in.db.Read(ctx, func(row sqldb.Row) error {
		envelope, err := scan(row)
		c.rowKey, c.RetryState = string(key), envelope.Headers[contracts.HeaderRetryState]
		candidates = append(candidates, c)
		return err
	}, in.db.SQL("SELECT message_key, starts, claim <> 0, due_at, attempts, NULL, headers, NULL FROM {inbox} {index:due} WHERE "+ListenerCondition+
		" AND (due_at <= {now} OR "+in.buildOwnTypesCondition()+") ORDER BY reason <> '', due_at LIMIT ?"), in.service, in.listener, limit)
	return candidates, err
}

// Claim leases a message that is due, and records an unfinished attempt. It returns nil if the message has changed
// since it was listed, or is running elsewhere. If bodyBytes is over maxBodyBytes, it loads and claims nothing.
func (in *Writer) Claim(ctx context.Context, due DueEntry, lease time.Duration, maxBodyBytes int) (claimed *Entry, bodyBytes int, err error) {
	release, err := in.reserveTransfer(ctx, maxBodyBytes)
	if err != nil {
		return nil, 0, err
	}
	defer release()
	err = in.db.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error {
		e := Entry{UnfinishedAttempts: due.UnfinishedAttempts + 1, rowKey: due.rowKey}
		found := false
		err := tx.Query(ctx, func(row sqldb.Row) error {
			found = true
			stored, err := rows.Scanner(&e.leaseToken, &e.Attempts, &e.Reason, &e.KeyHash, &bodyBytes)(row)
			e.setStoredEnvelope(stored)
			return err
		}, in.db.SQL("SELECT claim, attempts, reason, COALESCE(line, 0), LENGTH(body), message_id, headers, CASE WHEN LENGTH(body) <= ? THEN body END "+
			"FROM {inbox} {index:primary} WHERE "+rowCondition+" AND starts = ? AND (due_at + 0 <= {now} OR due_at + 0 = ?) {skip_locked}"), // "+ 0" keeps planners off the due index
			maxBodyBytes, in.service, in.listener, []byte(due.rowKey), due.UnfinishedAttempts, due.getTypeSlot())
		if err != nil || !found || bodyBytes > maxBodyBytes {
			return err
		}
		token := rows.NewLeaseToken()
		_, err = tx.Exec(ctx, in.db.SQL("UPDATE {inbox} SET due_at = {now} + ?, claim = ?, starts = starts + 1 WHERE "+leasedRowCondition),
			in.appendLeasedRowArgs(&e, lease.Microseconds(), token)...)
		e.leaseToken, claimed = token, &e
		return err
	})
	if err != nil {
		return nil, 0, err
	}
	return claimed, bodyBytes, nil
}

// StartRenewal extends e's lease until stop is called. It calls onLost if another attempt has taken the message.
func (in *Writer) StartRenewal(ctx context.Context, e Entry, lease time.Duration, onLost func()) (stop func()) {
	return wake.StartRenewal(ctx, lease, func(ctx context.Context) {
		if held, err := in.Lease(ctx, &e, lease); err == nil && !held {
			onLost()
		}
	})
}
