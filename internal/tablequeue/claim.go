package tablequeue

import (
	"cmp"
	"context"
	"slices"

	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

// layout is the SQL that differs between the two forms of the table of messages.
type layout struct {
	// key is a row's key, or 0, and hasKeyLease selects at least the rows with one that an ordered listener has leased.
	key, hasKeyLease string
	// leaseKey follows the assignments of an ordered lease, and release is the assignments that end any lease.
	leaseKey, release string
}

func (s *source) getLayout() layout {
	if s.broker.config.IsLocalFile {
		return layout{key: "1", hasKeyLease: "seq IN (SELECT seq FROM {messages} WHERE claim IS NOT NULL)", release: "due_at = 0, claim = NULL"}
	}
	return layout{"COALESCE(key_hash, 0)", "leased_key IS NOT NULL", ", leased_key = key_hash", "due_at = 0, claim = NULL, leased_key = NULL"}
}

// claim leases as many messages as there is room for, and returns them in order.
func (s *source) claim(ctx context.Context) ([]consume.Delivery, claimResult, error) {
	rowCount, unitCount, _ := s.getRoom()
	var leased []leasedRow
	var result claimResult
	var err error
	if s.queue.Ordered {
		err = s.db.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) (err error) {
			leased, result, err = s.claimByKey(ctx, tx, rowCount, unitCount)
			return err
		})
	} else {
		err = s.db.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) (err error) {
			leased, result, err = s.claimFirst(ctx, q, max(min(rowCount, unitCount), 1))
			return err
		})
	}
	if err != nil {
		return nil, result, err
	}
	slices.SortFunc(leased, func(a, b leasedRow) int { return cmp.Compare(a.Tag, b.Tag) })
	deliveries := make([]consume.Delivery, 0, len(leased))
	for _, row := range leased {
		if s.held.add(int64(row.Tag), row.key) {
			deliveries = append(deliveries, row.Delivery)
		}
	}
	return deliveries, result, nil
}

func (s *source) claimFirst(ctx context.Context, q sqldb.Querier, limit int) ([]leasedRow, claimResult, error) {
	where := s.buildQueueCondition(s.floor.Get())
	selectSeqs := sqldb.Statement{Args: append(where.Args, int64(limit)), Query: rows.LimitByBytes("SELECT seq, size FROM {messages} {index:queue} WHERE "+
		where.Query+" AND "+isAvailable+" ORDER BY seq {limit} {integer}{end_limit} {skip_locked}", "seq", rows.BatchBytes)}
	leased, byteCount, err := s.lease(ctx, q, selectSeqs, "", "0")
	if len(leased) == limit || byteCount >= rows.BatchBytes {
		return leased, queueHasMore, err
	}
	return leased, queueIsEmpty, err
}

type leasedRow struct {
	consume.Delivery
	key int64
}

func (s *source) lease(ctx context.Context, q sqldb.Querier, selectSeqs sqldb.Statement, moreAssignments, keyColumn string) (leased []leasedRow, byteCount int, err error) {
	update := s.buildUpdate("due_at = {now} + ?, claim = ?, deliveries = deliveries + 1"+moreAssignments, leaseDuration.Microseconds(), s.token)
	update.SelectSeqs, update.Columns = selectSeqs, "seq, "+keyColumn+", size, deliveries > 1, message_id, headers, body"
	var next leasedRow
	var seq int64
	var size int
	scan := rows.Scanner(&seq, &next.key, &size, &next.Redelivered)
	err = update.Run(ctx, s.db, q, func(row sqldb.Row) error {
		envelope, err := scan(row)
		next.Tag, next.Message = uint64(seq), envelope.Message()
		leased, byteCount = append(leased, next), byteCount+size
		return err
	})
	return leased, byteCount, err
}

func (s *source) buildUpdate(assignments string, args ...any) rows.Update {
	return rows.Update{Table: "{messages}", Set: sqldb.Statement{Query: assignments, Args: args}, Where: s.buildQueueCondition(rows.Floor{}), Columns: "seq"}
}

func (s *source) buildQueueCondition(floor rows.Floor) sqldb.Statement {
	return sqldb.Statement{Query: "queue = ?", Args: []any{s.queue.Name}}.And(floor.BuildBound("seq", floor.Seq))
}

// buildSelectSeqs selects those of the queue's rows with the given seqs that meet the rest of a WHERE clause.
func (s *source) buildSelectSeqs(seqs []int64, rest string, args ...any) sqldb.Statement {
	inList, listArgs := s.db.Dialect().InList(seqs)
	return sqldb.Statement{
		Query: "SELECT seq FROM {messages} {index:primary} WHERE queue = ? AND seq " + inList + " " + rest, Args: slices.Concat([]any{s.queue.Name}, listArgs, args),
	}
}
