package outboxdb

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

// A row's due_at is its position in the claim order, and is NULL while it is held or waiting. A relay may take it once that
// time and its lease_end have both passed.

// batch is the rows of one claim, in the order in which they were published.
type batch struct {
	leaseToken int64
	claimedAt  time.Time
	rows       []*row
	full       bool
	last       claimCursor // the latest among them
	// previousDone is closed once the batch that this relay claimed before is finished. It may be nil.
	previousDone <-chan struct{}
}

// claimCursor is a row's position in the claim order.
type claimCursor struct{ dueAt, seq int64 }

// buildBound returns the predicate for the rows after c.
func (c claimCursor) buildBound() sqldb.Statement {
	if c == (claimCursor{}) {
		// PostgreSQL would start its scan at a row comparison, however much higher the floor is.
		return sqldb.Statement{Query: "due_at >= 0"}
	}
	// MySQL starts its scan by the first bound alone. Keyed rows share a due_at, so the second matters.
	return sqldb.Statement{Query: "due_at >= ? AND (due_at, seq) > (?, ?)", Args: []any{c.dueAt, c.dueAt, c.seq}}
}

type row struct {
	contracts.Envelope
	seq         int64
	createdAt   int64
	keyHash     int64 // 0 without a key
	destination string
	wasHeld     bool
	age         time.Duration
}

const claimedColumns = "seq, due_at, COALESCE(line, 0), destination, hold IS NOT NULL, created_at, {now} - created_at, size, message_id, headers, body"

// selectWriter returns the way to change rows. Guarding the query plans costs round trips, which only a backlog
// repays.
func (o *Table) selectWriter(hasBacklog bool) func(context.Context, func(context.Context, sqldb.Querier) error) error {
	if hasBacklog {
		return o.db.TransactWithIndexHints
	}
	return o.db.RunStatements
}

// claim leases up to limit rows that are due, and that come after from.
func (r *Relay) claim(ctx context.Context, limit int, hasBacklog bool, from claimCursor) (batch, error) {
	o, lease := r.table, r.config.Lease
	b := batch{leaseToken: rows.NewLeaseToken(), claimedAt: time.Now()}
	bytes := 0
	var next row
	var dueAt, micros int64
	var size int
	scan := rows.Scanner(&next.seq, &dueAt, &next.keyHash, &next.destination, &next.wasHeld, &next.createdAt, &micros, &size)
	collect := func(source sqldb.Row) (err error) {
		next.Envelope, err = scan(source)
		rows.RestoreID(&next.Envelope)
		next.age = time.Duration(micros) * time.Microsecond
		b.rows, bytes = append(b.rows, new(next)), bytes+size
		if dueAt > b.last.dueAt || dueAt == b.last.dueAt && next.seq > b.last.seq {
			b.last = claimCursor{dueAt, next.seq}
		}
		return err
	}
	where := sqldb.Statement{Query: "service = ?", Args: []any{o.service}}.And(from.buildBound()).And(buildDueBound(r.floor.Get()))
	update := rows.Update{
		Table: "{outbox}", Columns: claimedColumns, Where: sqldb.Statement{Query: "TRUE"},
		Set: sqldb.Statement{Query: "lease_end = {now} + ?, claim = ?", Args: []any{lease.Microseconds(), b.leaseToken}},
		SelectSeqs: sqldb.Statement{Args: where.Args, Query: rows.LimitByBytes(fmt.Sprintf("SELECT seq, due_at, size FROM {outbox} {index:due} WHERE %s "+
			"AND due_at <= {now} AND lease_end <= {now} ORDER BY due_at, seq {limit} %d{end_limit} {skip_locked}", where.Query, limit), "due_at, seq", rows.BatchBytes)},
	}
	err := o.selectWriter(hasBacklog)(ctx, func(ctx context.Context, q sqldb.Querier) error { return update.Run(ctx, o.db, q, collect) })
	r.floor.RecordScan(ctx, time.Since(b.claimedAt))
	if err != nil {
		return batch{}, err
	}
	slices.SortFunc(b.rows, func(x, y *row) int { return cmp.Compare(x.seq, y.seq) })
	b.full = len(b.rows) == limit || bytes >= rows.BatchBytes
	return b, nil
}

// dueMarginMicros covers a keyed row's due_at, which is rounded down, and statements that take their seq late.
const dueMarginMicros = 2_000_000

// buildDueBound lets a scan of the due index start near the floor, and skip the entries below it.
func buildDueBound(floor rows.Floor) sqldb.Statement {
	return floor.BuildBound("due_at", floor.CreatedAt-dueMarginMicros).And(floor.BuildBound("seq", floor.Seq))
}

// selectDelays returns how long it is until a row is due, and until a scheduled one is; each at most maxDelay.
func (r *Relay) selectDelays(ctx context.Context, maxDelay time.Duration) (untilRow, untilScheduled time.Duration, err error) {
	o, startTime := r.table, time.Now()
	where := sqldb.Statement{Query: "service = ? AND due_at IS NOT NULL AND lease_end <= {now}", Args: []any{o.service}}.And(buildDueBound(r.floor.GetForPoll()))
	var now, rowDueAt, scheduledDueAt, seq int64
	err = o.db.Read(ctx, sqldb.Into(&now, &rowDueAt, &seq, &scheduledDueAt), o.db.SQL("SELECT {now}, COALESCE(MAX(due_at), 9223372036854775807), COALESCE(MAX(seq), 0), "+
		"COALESCE((SELECT due_at FROM {scheduled} {index:due} WHERE service = ? ORDER BY due_at LIMIT 1), 9223372036854775807) "+
		"FROM (SELECT due_at, seq FROM {outbox} {index:due} WHERE "+where.Query+" ORDER BY due_at LIMIT 1) AS first_row"), append([]any{o.service}, where.Args...)...)
	r.floor.Verify(func(floor rows.Floor) bool {
		return seq != 0 && (seq <= floor.Seq || rowDueAt <= floor.CreatedAt-dueMarginMicros)
	})
	r.floor.RecordPoll(ctx, time.Since(startTime))
	getDelay := func(dueAt int64) time.Duration {
		return time.Duration(min(dueAt-now, maxDelay.Microseconds())) * time.Microsecond // min first, as a date centuries away would overflow
	}
	return getDelay(rowDueAt), getDelay(scheduledDueAt), err
}

// deleteConfirmed deletes rows that the broker has confirmed. After a failover or a restore their seqs may belong to other
// rows, so a row must also have this lease token or, if its lease has passed to another relay, the same id and creation time.
func (o *Table) deleteConfirmed(ctx context.Context, q sqldb.Querier, leaseToken int64, confirmed []*row) error {
	seqs := make([]int64, len(confirmed))
	for i, r := range confirmed {
		seqs[i] = r.seq
	}
	deletedCount, err := o.db.Delete(ctx, q, "{outbox}", seqs, "claim = ?", leaseToken)
	if err != nil || int(deletedCount) == len(seqs) {
		return err
	}
	type identity struct {
		seq, createdAt int64
		id             string
	}
	isConfirmed := make(map[identity]bool, len(confirmed))
	for _, r := range confirmed {
		isConfirmed[identity{r.seq, r.createdAt, r.ID}] = true
	}
	var reclaimed []int64
	inList, args := o.db.Dialect().InList(seqs)
	latest := int64(0)
	err = q.Query(ctx, func(source sqldb.Row) error {
		var found identity
		var id []byte
		err := source.Scan(&found.seq, &found.createdAt, &id)
		found.id = string(id)
		if isConfirmed[found] {
			reclaimed, latest = append(reclaimed, found.seq), max(latest, found.createdAt)
		}
		return err
	}, o.db.SQL("SELECT seq, created_at, message_id FROM {outbox} {index:primary} WHERE seq "+inList), args...)
	if err != nil {
		return err
	}
	_, err = o.db.Delete(ctx, q, "{outbox}", reclaimed, "created_at <= ?", latest)
	return err
}

// releaseRows ends the lease on rows. They keep their position, unless one of them may cause the failure.
func (o *Table) releaseRows(ctx context.Context, q sqldb.Querier, leaseToken int64, seqs []int64, mayBeCause bool) error {
	newPosition := ""
	if mayBeCause {
		newPosition = ", due_at = {now}"
	}
	return o.updateRows(ctx, q, "UPDATE {outbox} {index:primary} SET lease_end = 0, claim = 0"+newPosition+" WHERE claim = ? AND seq ", seqs, leaseToken)
}

// updateRows runs a statement that ends in "seq " on the given rows.
func (o *Table) updateRows(ctx context.Context, q sqldb.Querier, statement string, seqs []int64, args ...any) error {
	if len(seqs) == 0 {
		return nil
	}
	inList, more := o.db.Dialect().InList(seqs)
	_, err := q.Exec(ctx, o.db.SQL(statement+inList), append(args, more...)...)
	return err
}
