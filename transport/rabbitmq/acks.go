package rabbitmq

import (
	"slices"

	amqp "github.com/rabbitmq/amqp091-go"
)

// ackTracker lets one multiple ack cover a contiguous range of settled deliveries, and no more.
type ackTracker struct {
	contiguousTag uint64          // every tag up to this one is settled
	above         map[uint64]bool // settled tags beyond a gap
}

// settle returns the tag for a multiple ack, or 0, and the tags to ack one by one.
func (t *ackTracker) settle(acked, nacked []uint64) (multipleTag uint64, individualTags []uint64) {
	if t.above == nil {
		t.above = map[uint64]bool{}
	}
	for _, tag := range slices.Concat(acked, nacked) {
		t.above[tag] = true
	}
	for t.above[t.contiguousTag+1] {
		t.contiguousTag++
		delete(t.above, t.contiguousTag)
	}
	for _, tag := range acked {
		if tag > t.contiguousTag {
			individualTags = append(individualTags, tag)
		} else {
			multipleTag = max(multipleTag, tag) // the broker refuses a tag that it has already seen settled
		}
	}
	return multipleTag, individualTags
}

// forget removes tags beyond a gap that were not acked after all.
func (t *ackTracker) forget(tags []uint64) {
	for _, tag := range tags {
		delete(t.above, tag)
	}
}

// sendAcks sends what [ackTracker.settle] returned.
func sendAcks(ch *amqp.Channel, multipleTag uint64, individualTags []uint64) (err error) {
	if multipleTag > 0 {
		err = ch.Ack(multipleTag, true)
	}
	for i := 0; i < len(individualTags) && err == nil; i++ {
		err = ch.Ack(individualTags[i], false)
	}
	return err
}
