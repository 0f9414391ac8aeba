package rabbitmq

// initialPrefetch is a consumer's prefetch until it has seen the size of some bodies.
const initialPrefetch = 8

// prefetchWindow follows the deliveries that the broker regards as unacked, and derives from their sizes a prefetch
// that fits the byte budget.
type prefetchWindow struct {
	maxPrefetch int
	prefetch    int // of the current consumer

	bodyBytes  map[uint64]int // by tag
	totalBytes int
	lastTag    uint64
	// Tags above replacedAtTag belong to the current consumer, which has currentCount of them unacked.
	replacedAtTag uint64
	currentCount  int
}

func (w *prefetchWindow) add(tag uint64, bodyBytes int) {
	w.bodyBytes[tag] = bodyBytes
	w.totalBytes += bodyBytes
	w.lastTag = tag
	w.currentCount++
}

func (w *prefetchWindow) remove(tags []uint64) {
	for _, tag := range tags {
		w.totalBytes -= w.bodyBytes[tag]
		delete(w.bodyBytes, tag)
		if tag > w.replacedAtTag {
			w.currentCount--
		}
	}
}

// choosePrefetch returns the prefetch for a consumer that should replace the current one, or 0. It waits until the
// current one is saturated: a quorum queue requeues, and counts, what is in flight to a cancelled consumer.
func (w *prefetchWindow) choosePrefetch(budgetBytes int) int {
	if w.currentCount < w.prefetch {
		return 0
	}
	meanBytes := max(w.totalBytes/len(w.bodyBytes), 1)
	target := min(max(budgetBytes/meanBytes, 1), w.maxPrefetch)
	shrinks := 2*target <= w.prefetch
	grows := target > w.prefetch && target >= min(2*w.prefetch, w.maxPrefetch) && w.totalBytes <= budgetBytes
	if shrinks || grows {
		return target
	}
	return 0
}

func (w *prefetchWindow) startConsumer(prefetch int) {
	w.prefetch, w.replacedAtTag, w.currentCount = prefetch, w.lastTag, 0
}
