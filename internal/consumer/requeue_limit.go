package consumer

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

// A quorum queue deletes a message that was requeued more often than its delivery limit, and each stop requeues the
// whole prefetch. So a delivery whose requeues are being counted is never requeued again: it moves into the inbox on
// receipt or, without a database, is published again when the consumer stops.

const (
	maxConcurrentParks = 8
	// saveTimeout is how long a stop waits for the next requeue-limited delivery to be saved.
	saveTimeout      = 2 * time.Second
	savePollInterval = 20 * time.Millisecond
)

// requeueLimitedSet holds the requeue-limited deliveries that are not acked yet.
type requeueLimitedSet struct {
	parkSlots *semaphore.Weighted
	envelopes sync.Map // by *consume.Acknowledger
	ackCount  atomic.Int64
}

func (s *requeueLimitedSet) add(d *delivery) {
	if !d.isRequeueLimited() {
		return
	}
	acknowledger := d.acknowledger
	s.envelopes.Store(acknowledger, d.Envelope)
	stop := context.AfterFunc(acknowledger.Session, func() { s.envelopes.Delete(acknowledger) })
	d.onAck = func() {
		stop()
		s.envelopes.Delete(acknowledger)
		s.ackCount.Add(1)
	}
}

func (s *requeueLimitedSet) isEmpty() bool {
	for range s.envelopes.Range {
		return false
	}
	return true
}

func (c *Consumer) parkRequeueLimited(d *delivery) {
	if c.requeueLimited.parkSlots.Acquire(c.lifecycle.recording, 1) != nil {
		return
	}
	defer c.requeueLimited.parkSlots.Release(1)
	if d.isRevoked() {
		return
	}
	_, err := c.storeOrCompleteDuplicate(d, func(ctx context.Context, d *delivery) (bool, error) { return c.store.park(ctx, d, 0) })
	if errors.Is(err, errNotStorable) {
		c.enqueue(d)
	}
}

// saveRequeueLimited returns once no requeue-limited delivery would be requeued, or no more can be saved.
func (c *Consumer) saveRequeueLimited() {
	ctx := c.lifecycle.recording
	if c.config.Database == nil {
		c.republishRequeueLimited(ctx)
		return
	}
	ackCount, deadline := c.requeueLimited.ackCount.Load(), time.Now().Add(saveTimeout)
	for !c.requeueLimited.isEmpty() && time.Now().Before(deadline) && wake.Sleep(ctx, savePollInterval) {
		if latest := c.requeueLimited.ackCount.Load(); latest > ackCount {
			ackCount, deadline = latest, time.Now().Add(saveTimeout)
		}
	}
}

func (c *Consumer) republishRequeueLimited(ctx context.Context) {
	var acknowledgers []*consume.Acknowledger
	var copies []transport.Outgoing
	for acknowledger, envelope := range c.requeueLimited.envelopes.Range {
		acknowledgers = append(acknowledgers, acknowledger.(*consume.Acknowledger))
		copies = append(copies, transport.Outgoing{Envelope: envelope.(contracts.Envelope), To: transport.Destination{Queue: c.config.Queue.Name}})
	}
	if len(copies) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, saveTimeout)
	defer cancel()
	if err := c.config.Send(ctx, copies...); err != nil {
		c.config.Logger.Warn("redelivered messages could not be published again, and count toward the queue's delivery limit", "error", text.FormatError(err))
		return
	}
	for _, acknowledger := range acknowledgers {
		acknowledger.Ack()
	}
}
