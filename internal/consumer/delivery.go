package consumer

import (
	"slices"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/history"
	"github.com/millbus/millbus/internal/inboxdb"
)

// delivery is a message in a consumer. One goroutine at a time owns it.
type delivery struct {
	inboxdb.Entry
	handler     *executor.Registration
	dispatchErr error // why it has no handler

	groupKey        string // equal for deliveries that may share a group, and empty for one that may not
	hasMapFailed    bool
	acknowledger    *consume.Acknowledger // of the broker's delivery, until that is acked
	onAck           func()                // may be nil
	releaseBytes    func()                // set while its body counts against the listener's byte budget, past its ack
	head            *keyHead              // on an ordered listener, until the next message of its key may run
	task            func()                // set if this is not a message, but work for the key scheduler
	attempt         *Attempt              // of its last attempt, if its handler has a role
	retryState      retryState
	lastAttempt     history.Event // has its number and its times, if the bus has a history
	receivedAt      time.Time
	totalRetryDelay time.Duration
	deferralCount   int
}

func (d *delivery) ack() { d.settle((*consume.Acknowledger).Ack) }

func (d *delivery) settle(ack func(*consume.Acknowledger)) {
	if d.acknowledger == nil {
		return
	}
	ack(d.acknowledger)
	d.acknowledger = nil
	if d.onAck != nil {
		d.onAck()
	}
}

// isRevoked reports whether the broker has requeued the message, so that it will be delivered again.
func (d *delivery) isRevoked() bool {
	return d.acknowledger != nil && d.acknowledger.Session.Err() != nil
}

func (d *delivery) isRedelivered() bool { return d.acknowledger != nil && d.acknowledger.Redelivered }

func (d *delivery) isRequeueLimited() bool {
	return d.acknowledger != nil && d.acknowledger.RequeueLimited
}

// isBatchable excludes redelivered messages: one may have crashed the previous process, so it runs in its own transaction.
func (d *delivery) isBatchable() bool {
	return d.handler != nil && (d.handler.Mode == executor.InBatches || d.groupKey != "") && !d.isRedelivered()
}

func (d *delivery) canJoin(batch []*delivery) bool {
	first := batch[0]
	if !d.isBatchable() || !first.isBatchable() || d.Tenant() != first.Tenant() || d.groupKey != first.groupKey {
		return false
	}
	if d.groupKey == "" {
		return d.handler == first.handler
	}
	key := d.Headers[contracts.HeaderGroupID]
	return key == "" || !slices.ContainsFunc(batch, func(other *delivery) bool { return other.Headers[contracts.HeaderGroupID] == key })
}

// undoUnfinishedAttempt follows a claim that led to no attempt, or to one that must not count.
func (d *delivery) undoUnfinishedAttempt() { d.UnfinishedAttempts = max(d.UnfinishedAttempts-1, 0) }

func collectEntries(deliveries []*delivery) []inboxdb.Entry {
	entries := make([]inboxdb.Entry, len(deliveries))
	for i, d := range deliveries {
		entries[i] = d.Entry
	}
	return entries
}

// formsGroup reports whether batch has several messages of plain handlers.
func formsGroup(batch []*delivery) bool { return len(batch) > 1 && batch[0].groupKey != "" }
