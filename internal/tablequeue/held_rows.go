package tablequeue

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/millbus/millbus/transport"
)

// windowPeriod is about how much work a source holds ahead of its handlers, twice over.
const windowPeriod = 100 * time.Millisecond

// heldRows are the rows that a source has leased. It counts them in units, each of which one handler can work on: a key,
// or a row without one. The window of units grows with the source's rate, so that a slow consumer leaves a burst to
// other replicas, and a fast one makes large claims.
type heldRows struct {
	minWindow, maxWindow int

	mu        sync.Mutex
	rows      map[int64]heldRow
	keyCounts map[int64]int
	unitCount int
	// The units that were finished in the current period, and in the one before.
	finishedCounts [2]int
	periodStart    time.Time
}

type heldRow struct {
	key       int64 // 0 without one
	leasedAt  time.Time
	isDeleted bool
}

func newHeldRows(queue transport.Queue) *heldRows {
	return &heldRows{
		minWindow: min(cmp.Or(2*queue.Concurrency, queue.Prefetch), queue.Prefetch), maxWindow: queue.Prefetch,
		rows: map[int64]heldRow{}, keyCounts: map[int64]int{},
	}
}

func (h *heldRows) getRoom() (unitCount, window int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.rotatePeriod()
	window = min(max(2*max(h.finishedCounts[0], h.finishedCounts[1]), h.minWindow), h.maxWindow)
	return window - h.unitCount, window
}

// getRate returns about how many units are finished in a second.
func (h *heldRows) getRate() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.rotatePeriod()
	return max(h.finishedCounts[0], h.finishedCounts[1]) * int(time.Second/windowPeriod)
}

func (h *heldRows) rotatePeriod() {
	switch elapsed := time.Since(h.periodStart); {
	case elapsed > 2*windowPeriod:
		h.finishedCounts, h.periodStart = [2]int{}, time.Now()
	case elapsed > windowPeriod:
		h.finishedCounts, h.periodStart = [2]int{0, h.finishedCounts[0]}, time.Now()
	}
}

// add reports false if the row is already held, as when its lease had expired.
func (h *heldRows) add(seq, key int64) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if _, isHeld := h.rows[seq]; isHeld {
		return false
	}
	h.rows[seq] = heldRow{key: key, leasedAt: time.Now()}
	h.keyCounts[key]++
	if key == 0 || h.keyCounts[key] == 1 {
		h.unitCount++
	}
	return true
}

func (h *heldRows) remove(tags []uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.rotatePeriod()
	for _, tag := range tags {
		row, isHeld := h.rows[int64(tag)]
		if !isHeld {
			continue
		}
		delete(h.rows, int64(tag))
		h.keyCounts[row.key]--
		if row.key == 0 || h.keyCounts[row.key] == 0 {
			h.unitCount--
			h.finishedCounts[0]++
		}
		if h.keyCounts[row.key] == 0 {
			delete(h.keyCounts, row.key)
		}
	}
}

func (h *heldRows) hasRow(seq int64) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	_, isHeld := h.rows[seq]
	return isHeld
}

func (h *heldRows) hasKey(key int64) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.keyCounts[key] > 0
}

func (h *heldRows) markDeleted(tags []uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, tag := range tags {
		if row, isHeld := h.rows[int64(tag)]; isHeld {
			row.isDeleted = true
			h.rows[int64(tag)] = row
		}
	}
}

func (h *heldRows) listUndeleted(tags []uint64) []int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(toSeqs(tags), func(seq int64) bool { return h.rows[seq].isDeleted })
}

// listOlderThan returns the rows that are not deleted, and were leased longer ago than age.
func (h *heldRows) listOlderThan(age time.Duration) (seqs []int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for seq, row := range h.rows {
		if !row.isDeleted && time.Since(row.leasedAt) > age {
			seqs = append(seqs, seq)
		}
	}
	slices.Sort(seqs)
	return seqs
}
