package outboxdb

import (
	"context"
	"fmt"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/outbox"
)

// holdRows takes claimed rows out of the claim order.
func (o *Table) holdRows(ctx context.Context, q sqldb.Querier, leaseToken int64, reason holdReason, seqs []int64) error {
	leaseEnd := "?"
	if reason.resendDelay > 0 {
		leaseEnd = "{now} + ?"
	}
	return o.updateRows(ctx, q, "UPDATE {outbox} {index:primary} SET due_at = NULL, lease_end = "+leaseEnd+", claim = 0, hold = ?, reason = ? WHERE claim = ? AND seq ",
		seqs, reason.resendDelay.Microseconds(), string(reason.state), reason.text, leaseToken)
}

const fromNotTaken = "FROM {outbox} WHERE service = ? AND hold = '" + string(outbox.NotTaken) + "'"

// buildSelectInState selects a column of some of a service's rows in a state. The order keeps planners on the index.
func buildSelectInState(state outbox.State, column string, limit int) string {
	return fmt.Sprintf("SELECT %s FROM {outbox} WHERE service = ? AND hold = '%s' ORDER BY destination {limit} %d{end_limit}", column, state, limit)
}

func buildExistsInState(state outbox.State) string {
	return "(" + buildSelectInState(state, "1", 1) + ") IS NOT NULL"
}

// retryHeldRows recovers blocked keys, tries each destination that took nothing, and reports whether it may have made
// a row due.
func (o *Table) retryHeldRows(ctx context.Context) (found bool, err error) {
	var hasNotTaken, hasWaiting bool
	err = o.db.Read(ctx, sqldb.Into(&hasNotTaken, &hasWaiting),
		o.db.SQL("SELECT "+buildExistsInState(outbox.NotTaken)+", "+buildExistsInState(outbox.Waiting)), o.service, o.service)
	if err == nil && hasWaiting {
		found, err = orderedTable.RecoverBlockedKeys(ctx, o.db, o.service, o.makeHeadRowsDue)
	}
	if err == nil && hasNotTaken {
		return true, o.retryDestinations(ctx)
	}
	return found, err
}

// retryDestinations makes one row due for each destination that took nothing, so that the cost does not grow with the
// number of held rows.
func (o *Table) retryDestinations(ctx context.Context) error {
	for last := ""; ; {
		var next []string
		err := o.db.Read(ctx, sqldb.Column(&next),
			o.db.SQL("SELECT destination "+fromNotTaken+" AND destination > ? ORDER BY destination LIMIT 1"), o.service, last)
		if err != nil || len(next) == 0 {
			return err
		}
		last = next[0]
		err = o.db.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) error { return o.releaseHeldRows(ctx, q, last, 1, false) })
		if err != nil {
			return err
		}
	}
}

// releaseHeldRows makes the oldest rows due that are held for a destination, and unless ignoreBackoff is set, only
// those whose resend delay has passed. They keep their hold, so that each confirmed batch of them releases the next.
func (o *Table) releaseHeldRows(ctx context.Context, q sqldb.Querier, destination string, limit int, ignoreBackoff bool) error {
	var seqs []int64
	err := q.Query(ctx, func(row sqldb.Row) error {
		var seq int64
		var isResendDue bool
		err := row.Scan(&seq, &isResendDue)
		if isResendDue || ignoreBackoff {
			seqs = append(seqs, seq)
		}
		return err
	}, o.db.SQL(fmt.Sprintf("SELECT seq, lease_end <= {now} %s AND destination = ? AND due_at IS NULL ORDER BY seq LIMIT %d", fromNotTaken, limit)),
		o.service, destination)
	if err != nil {
		return err
	}
	return o.updateRows(ctx, q, "UPDATE {outbox} {index:primary} SET due_at = created_at, lease_end = 0 WHERE due_at IS NULL AND seq ", seqs)
}
