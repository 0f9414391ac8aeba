package tablequeue

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

// The consumers of an ordered queue claim one at a time, under the lock on the queue's row. Each takes rows in the
// queue's order, and skips the keys of which another has a row. So a key belongs to one consumer for as long as that
// has any of its rows, and then to whichever claims next.

// maxScanLength bounds a claim's cost. A key that fills that many rows does not stop others for long, since its consumer
// moves its backlog into the inbox.
const maxScanLength = 8192

// rowState is a row without its message.
type rowState struct {
	seq, key, token int64 // token is 0 unless it is leased
	size            int
	isAvailable     bool
}

// keySelection collects the rows of one claim.
type keySelection struct {
	held      *heldRows
	token     int64
	isForeign map[int64]bool // keys of which another consumer has a row
	isTaken   map[int64]bool
	// These count down.
	rowCount, unitCount, byteCount int

	leasedCount       int
	seqs, expiredSeqs []int64
	result            claimResult
}

// observeLease reports whether a row is leased, and if it is to another consumer, excludes its key.
func (k *keySelection) observeLease(row rowState) bool {
	if row.token == 0 {
		return false
	}
	if row.token != k.token || !k.held.hasRow(row.seq) {
		k.isForeign[row.key] = row.key != 0
		if row.isAvailable {
			k.expiredSeqs = append(k.expiredSeqs, row.seq)
		}
	}
	return true
}

// add takes the queue's next row if it may, and reports whether there is room for another.
func (k *keySelection) add(row rowState) bool {
	if k.observeLease(row) {
		return true
	}
	if k.isForeign[row.key] {
		k.result = keysAreBlocked
		return true
	}
	isNewUnit := row.key == 0 || !k.isTaken[row.key] && !k.held.hasKey(row.key)
	if k.rowCount <= 0 || k.byteCount <= 0 || isNewUnit && k.unitCount <= 0 {
		k.result = queueHasMore
		return false
	}
	if isNewUnit {
		k.unitCount--
	}
	k.isTaken[row.key] = true
	k.seqs, k.rowCount, k.byteCount = append(k.seqs, row.seq), k.rowCount-1, k.byteCount-row.size
	return true
}

func (s *source) claimByKey(ctx context.Context, tx sqldb.Querier, rowCount, unitCount int) ([]leasedRow, claimResult, error) {
	var locked []string
	err := tx.Query(ctx, sqldb.Column(&locked), s.db.SQL("SELECT name FROM {queues} WHERE name = ? {guard_session} {for_update}"), s.queue.Name)
	if err == nil && len(locked) == 0 {
		err = fmt.Errorf("queue %q was removed", s.queue.Name)
	}
	if err != nil {
		return nil, queueIsEmpty, err
	}
	k := &keySelection{
		held: s.held, token: s.token, isForeign: map[int64]bool{}, rowCount: rowCount, unitCount: unitCount, byteCount: rows.BatchBytes,
	}
	if err := s.selectRows(ctx, tx, k); err != nil {
		return nil, queueIsEmpty, err
	}
	if len(k.expiredSeqs) > 0 {
		// An expired row that stays locked is still in a handler, so its key becomes free only by this release.
		release := s.buildUpdate(s.getLayout().release)
		release.SelectSeqs = s.buildSelectSeqs(k.expiredSeqs, "AND "+isAvailable+" {skip_locked}")
		k.result = max(k.result, keysAreBlocked)
		if err := release.Run(ctx, s.db, tx, ignoreRow); err != nil {
			return nil, queueIsEmpty, err
		}
	}
	if len(k.seqs) == 0 {
		return nil, k.result, nil
	}
	leased, _, err := s.lease(ctx, tx, s.buildSelectSeqs(k.seqs, "AND "+isAvailable+" {for_update}"), s.getLayout().leaseKey, s.getLayout().key)
	return leased, k.result, err
}

func (s *source) selectRows(ctx context.Context, tx sqldb.Querier, k *keySelection) error {
	where := s.buildQueueCondition(s.floor.Get())
	selectStates := func(index, rest string, visit func(rowState), args ...any) error {
		return tx.Query(ctx, func(source sqldb.Row) error {
			var row rowState
			err := source.Scan(&row.seq, &row.key, &row.token, &row.size, &row.isAvailable)
			visit(row)
			return err
		}, s.db.SQL("SELECT seq, "+s.getLayout().key+", COALESCE(claim, 0), size, "+isAvailable+" FROM {messages} "+index+" WHERE "+where.Query+" AND "+rest),
			slices.Concat(where.Args, args)...)
	}
	observe := func(row rowState) {
		k.observeLease(row)
		k.leasedCount++
	}
	// These come first, since a row that committed late can precede a leased row of its key.
	if err := selectStates("{index:leased}", s.getLayout().hasKeyLease, observe); err != nil {
		return err
	}
	// A longer scan starts from the beginning again. Under its new snapshot, an earlier row may have committed.
	initial := *k
	for length := min(2*(k.unitCount+k.leasedCount)+16, maxScanLength); ; length = min(4*length, maxScanLength) {
		*k = initial
		k.isForeign, k.isTaken = maps.Clone(initial.isForeign), map[int64]bool{}
		scannedCount, hasRoom := 0, true
		err := selectStates("{index:queue}", "TRUE ORDER BY seq {limit} {integer}{end_limit}", func(row rowState) {
			scannedCount++
			hasRoom = hasRoom && k.add(row)
		}, int64(length))
		switch {
		case err != nil, !hasRoom, scannedCount < length:
			return err
		case length == maxScanLength:
			k.result = keysAreBlocked
			if len(k.seqs) > 0 {
				k.result = queueHasMore
			}
			return nil
		}
	}
}
