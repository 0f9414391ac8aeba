package outboxdb

import (
	"cmp"
	"context"
	"slices"

	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

// A keyed row is sent only once every earlier row of its key is confirmed. So whatever is lost or sent
// twice, and by whichever relay, the first copies reach a queue in order.

const (
	// maxRowsPerKey is the most rows of one key that a batch sends. The rest wait.
	maxRowsPerKey = 64
	// A key is hot if the batch has more than hotKeyRowCount of its rows. If there are at most maxHotKeys, a separate
	// goroutine publishes them, so that their many round trips delay no other key.
	hotKeyRowCount = 8
	maxHotKeys     = 16
)

// truncateToSecondSQL rounds a time down by up to a second. Keyed rows are then claimed in the order of seq, in which
// they must be sent, even where statements ran at once.
const truncateToSecondSQL = " >> 20 << 20"

func collectKeyHashes(claimed []*row) (keyHashes []int64) {
	for _, r := range claimed {
		if r.keyHash != 0 {
			keyHashes = append(keyHashes, r.keyHash)
		}
	}
	slices.Sort(keyHashes)
	return slices.Compact(keyHashes)
}

// splitHotKeys moves the rows of hot keys into a batch of their own.
func (b *batch) splitHotKeys() batch {
	rowCounts, hotKeyCount := map[int64]int{}, 0
	for _, r := range b.rows {
		if r.keyHash == 0 {
			continue
		}
		rowCounts[r.keyHash]++
		if rowCounts[r.keyHash] == hotKeyRowCount+1 {
			hotKeyCount++
		}
	}
	hot := batch{leaseToken: b.leaseToken, claimedAt: b.claimedAt, full: b.full}
	if hotKeyCount > 0 && hotKeyCount <= maxHotKeys {
		hot.rows, b.rows = partition(b.rows, func(r *row) bool { return rowCounts[r.keyHash] > hotKeyRowCount })
	}
	return hot
}

// sendInOrder sends what it may of a batch, and returns the rest.
func (r *Relay) sendInOrder(ctx context.Context, b batch, results *batchResults) (unsent []*row, err error) {
	roundCount := maxRowsPerKey
	blocked, free, err := r.splitBlocked(ctx, b, b.rows)
	if len(blocked) > 0 && b.previousDone != nil && err == nil {
		// Later rounds are small, so they wait and share a round trip with the blocked rows.
		free = r.sendRounds(ctx, b, free, 1, results)
		roundCount--
		if results.outage == nil {
			<-b.previousDone // the previous batch most likely has their predecessors
			var unblocked []*row
			blocked, unblocked, err = r.splitBlocked(ctx, b, blocked)
			free = append(free, unblocked...)
		}
	}
	return append(r.sendRounds(ctx, b, free, roundCount, results), blocked...), err
}

// splitBlocked separates the candidates that have a predecessor outside the batch from the others.
func (r *Relay) splitBlocked(ctx context.Context, b batch, candidates []*row) (blocked, free []*row, err error) {
	floor := r.floor.Get()
	where := sqldb.Statement{Query: "AND {seq_below} AND claim <> ?", Args: []any{candidates[len(candidates)-1].seq, b.leaseToken}}.And(floor.BuildBound("seq", floor.Seq))
	query := rows.PerKeyQuery{Number: "seq", Table: "{outbox}", And: where.Query, OrderBy: "line, seq"}
	predecessors, err := query.Run(ctx, r.table.db, collectKeyHashes(candidates), where.Args...)
	if err != nil {
		return candidates, nil, err
	}
	blocked, free = partition(candidates, func(row *row) bool {
		seq, exists := predecessors[row.keyHash]
		return exists && seq < row.seq
	})
	joined, err := r.table.joinUnscopedKeys(ctx, b.leaseToken, free)
	if err != nil {
		return candidates, nil, err
	}
	if len(joined) > 0 {
		blocked, free = append(blocked, joined...), slices.DeleteFunc(free, func(r *row) bool { return slices.Contains(joined, r) })
		slices.SortFunc(blocked, func(x, y *row) int { return cmp.Compare(x.seq, y.seq) })
	}
	return blocked, free, nil
}

// sendRounds sends up to roundCount rounds, each with one row of each key, and returns the rest.
func (r *Relay) sendRounds(ctx context.Context, b batch, remaining []*row, roundCount int, results *batchResults) []*row {
	seenKeys := make(map[int64]bool, len(remaining))
	for ; len(remaining) > 0 && roundCount > 0 && results.outage == nil; roundCount-- {
		var round []*row
		clear(seenKeys)
		round, remaining = partition(remaining, func(row *row) bool {
			if row.keyHash == 0 {
				return true
			}
			isNext := !seenKeys[row.keyHash] && !results.failedKeys[row.keyHash]
			seenKeys[row.keyHash] = true
			return isNext
		})
		if len(round) == 0 {
			break
		}
		r.classifyResults(ctx, b, round, r.send(ctx, round), results)
	}
	return remaining
}

func partition(all []*row, matches func(*row) bool) (matching, others []*row) {
	for _, r := range all {
		if matches(r) {
			matching = append(matching, r)
		} else {
			others = append(others, r)
		}
	}
	return matching, others
}
