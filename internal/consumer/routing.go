package consumer

import (
	"context"
	"uuid"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/foreign"
	"github.com/millbus/millbus/internal/gotype"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/rows"
)

// accept queues a broker's message for the workers.
func (c *Consumer) accept(m *message.Message) {
	envelope := contracts.FromMessage(m)
	mapErr := c.config.Executor.Reader.Identify(&envelope)
	d := c.newDelivery(inboxdb.Entry{Envelope: envelope})
	if mapErr != nil {
		d.handler, d.hasMapFailed, d.dispatchErr = nil, true, &executor.UndeliverableError{Kind: "MapFailed", Cause: mapErr}
	}
	d.acknowledger = consume.GetAcknowledger(m)
	if d.ID == "" {
		d.ID = uuid.NewV7().String() // so that it is never a duplicate of another
	}
	delete(d.Headers, contracts.HeaderRetryState) // a sender cannot set it
	c.addContractKey(d)
	if c.config.GroupSize > 0 && d.handler != nil && d.handler.Mode == executor.InTransaction && d.handler.Role == executor.Plain {
		d.groupKey = "group" + c.config.Telemetry.FormatPropagatedFields(d.Envelope)
	}
	c.getMetrics(d).CountConsumed(c.lifecycle.recording)
	c.requeueLimited.add(d)
	if c.unrouted == nil {
		c.route(d)
		return
	}
	select {
	case c.unrouted <- d:
	case <-c.lifecycle.recording.Done():
	}
}

// addContractKey gives another producer's message its contract's ordering key, since few of them send one.
func (c *Consumer) addContractKey(d *delivery) {
	needsKey := c.keys != nil || c.flow.KeyRate.Count > 0
	if !needsKey || d.handler == nil || d.Headers[contracts.HeaderGroupID] != "" || foreign.IsFromMillbus(d.Envelope) || !d.handler.IsKeyed() {
		return
	}
	_ = executor.CallWithRecover(func() error { // the attempt reports a body that does not decode
		msg, err := c.decodeOutsideAttempt(d.handler.Decoder, d)
		if err == nil {
			d.Headers[contracts.HeaderGroupID] = gotype.Pointer(msg).(contracts.Keyed).MessageKey()
		}
		return err
	})
}

func (c *Consumer) decodeOutsideAttempt(decoder executor.Decoder, d *delivery) (any, error) {
	ctx, cancel := context.WithTimeout(c.lifecycle.handling, c.config.Executor.Timeout)
	defer cancel()
	msg, _, err := decoder.Decode(ctx, c.config.Executor.Reader, d.Envelope)
	return msg, err
}

// maxRoutingBatchSize keeps a lookup within every database's limit on arguments.
const maxRoutingBatchSize = 1000

// runRouting routes deliveries in order. Those that arrive during one query share the next.
func (c *Consumer) runRouting() {
	for {
		select {
		case first := <-c.unrouted:
			deliveries := []*delivery{first}
			for range min(len(c.unrouted), maxRoutingBatchSize-1) {
				deliveries = append(deliveries, <-c.unrouted)
			}
			if c.scopeByTenant(deliveries) != nil {
				return
			}
			for _, d := range deliveries {
				c.route(d)
			}
		case <-c.lifecycle.recording.Done():
			return
		}
	}
}

// scopeByTenant fails only during shutdown.
func (c *Consumer) scopeByTenant(deliveries []*delivery) error {
	if !c.config.IsMultiTenant {
		return nil
	}
	entries := make([]*inboxdb.Entry, len(deliveries))
	for i, d := range deliveries {
		entries[i] = &d.Entry
	}
	return c.retryUntilAvailable(func(ctx context.Context) error { return c.config.Database.Inbox.ScopeByTenant(ctx, entries) })
}

// getScopedKey returns d's ordering key as it is compared with others.
func (c *Consumer) getScopedKey(d *delivery) string {
	if c.config.IsMultiTenant {
		return rows.ScopeKey(d.Envelope)
	}
	return d.Headers[contracts.HeaderGroupID]
}

func (c *Consumer) route(d *delivery) {
	if c.ackIfIgnored(d) { // before it can be stored, since a stored message is never ignored
		return
	}
	key := d.Headers[contracts.HeaderGroupID]
	switch {
	case key != "" && c.keys != nil:
		d.KeyHash = c.config.Database.Inbox.HashKey(c.getScopedKey(d))
		if c.config.IsMultiTenant {
			d.UnscopedKeyHash = c.config.Database.Inbox.HashKey(key)
		}
		c.keys.add(d)
	case d.isRequeueLimited() && c.config.Database != nil && c.config.Database.Inbox.CheckSize(d.Envelope) == nil:
		go c.parkRequeueLimited(d)
	default:
		c.enqueue(d)
	}
}

func (c *Consumer) enqueue(d *delivery) {
	session := d.acknowledger.Session
	select {
	case c.ready <- d:
	case <-c.lifecycle.intake.Done():
	case <-session.Done():
	}
}
