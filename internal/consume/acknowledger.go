package consume

import (
	"context"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Acknowledger settles one delivery.
type Acknowledger struct {
	// Session ends when the broker requeues the message, and at the same moment for all that came with it.
	Session context.Context
	// Redelivered is set if the broker says that it has delivered the message before.
	Redelivered bool
	// RequeueLimited is set if the broker counts this message's requeues against a delivery limit, and has counted at least
	// one. The broker deletes a message that exceeds the limit.
	RequeueLimited bool

	message *message.Message
	batcher *ackBatcher // nil if the subscriber is from another package
	tag     uint64
	settled atomic.Bool
}

type acknowledgerKey struct{}

// GetAcknowledger also supports a message from another package's subscriber.
func GetAcknowledger(m *message.Message) *Acknowledger {
	if a, ok := m.Context().Value(acknowledgerKey{}).(*Acknowledger); ok {
		return a
	}
	return &Acknowledger{Session: m.Context(), message: m}
}

// Ack lets the ack wait a moment for others.
func (a *Acknowledger) Ack() {
	a.settle(true, nil)
	a.message.Ack()
}

// Nack has the broker requeue the message.
func (a *Acknowledger) Nack() {
	a.settle(false, nil)
	a.message.Nack()
}

// AckSync returns once the ack has been sent or failed to, or the session has ended. It cannot wait for a subscriber
// from another package.
func (a *Acknowledger) AckSync() {
	if flushed := make(chan struct{}); a.settle(true, flushed) {
		select {
		case <-flushed:
		case <-a.Session.Done():
		}
	}
	a.message.Ack()
}

// settle passes on only a delivery's first settlement, and reports whether it did.
func (a *Acknowledger) settle(acked bool, flushed chan<- struct{}) bool {
	first := a.batcher != nil && !a.settled.Swap(true)
	if first {
		a.batcher.add(a.tag, acked, flushed)
	}
	return first
}

// newAckWatcher returns a task that passes on the message's own ack or nack, and then ends its context.
func (a *Acknowledger) newAckWatcher() func() {
	ctx, end := context.WithCancel(a.message.Context())
	a.message.SetContext(ctx)
	return func() {
		defer end()
		if acked := waitForAck(ctx, a.message); acked || ctx.Err() == nil { // otherwise closing the source requeues it
			a.settle(acked, nil)
		}
	}
}

// waitForAck reports false if m is nacked, or ctx ends with it unsettled.
func waitForAck(ctx context.Context, m *message.Message) bool {
	select {
	case <-m.Acked():
	case <-m.Nacked():
	case <-ctx.Done():
	}
	select {
	case <-m.Acked():
		return true
	default:
		return false
	}
}
