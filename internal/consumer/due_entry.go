package consumer

import (
	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/inboxdb"
)

// A parked message with a body over smallBodyBytes is loaded only within maxLoadedBytes. That is half of the
// listener's byte budget, so neither retries nor new deliveries can starve the other.
const (
	smallBodyBytes = 256 << 10
	maxLoadedBytes = 32 << 20
)

// processDueEntry claims a parked message only once it can run, so that no unfinished attempt is recorded for one
// that waits. It reports whether it claimed it.
func (c *Consumer) processDueEntry(entry inboxdb.DueEntry, isTrial bool) bool {
	c.flow.activationCount.Add(1)
	defer c.flow.deactivationCount.Add(1)
	writer := c.config.Database.Inbox
	processed, bodyBytes := c.claimAndProcess(entry, smallBodyBytes, isTrial)
	if !processed && bodyBytes > smallBodyBytes {
		weight := int64(min(bodyBytes, maxLoadedBytes))
		if c.loadedBytes.Acquire(c.lifecycle.intake, weight) == nil {
			processed, _ = c.claimAndProcess(entry, bodyBytes, isTrial)
			c.loadedBytes.Release(weight)
		}
	}
	writer.EndDispatch(entry)
	if processed {
		writer.NotifyDue()
	}
	return processed
}

func (c *Consumer) claimAndProcess(due inboxdb.DueEntry, maxBodyBytes int, isTrial bool) (processed bool, bodyBytes int) {
	a := admission{isTrial: isTrial}
	c.flow.admit(c.lifecycle.intake, &a, maxDueWait)
	var permit *permit
	var entry *inboxdb.Entry
	if c.flow.isAllowed(&a) {
		permit, entry, bodyBytes = c.claim(due, maxBodyBytes)
	}
	if entry == nil {
		c.flow.release(&a, nil)
		return false, bodyBytes
	}
	d := c.newDelivery(*entry)
	d.releaseBytes = consume.ReserveBytes(c.config.Subscriber, bodyBytes)
	c.process(permit, &a, []*delivery{d})
	return true, bodyBytes
}

// claim returns a permit only with an entry.
func (c *Consumer) claim(due inboxdb.DueEntry, maxBodyBytes int) (_ *permit, entry *inboxdb.Entry, bodyBytes int) {
	acquire := c.limiter.acquire
	if due.LeaseExpired && due.UnfinishedAttempts >= exclusiveAfterAttempts && due.UnfinishedAttempts < maxUnfinishedAttempts {
		acquire = c.limiter.acquireExclusive
	}
	permit, err := acquire(c.lifecycle.intake)
	if err != nil {
		return nil, nil, 0
	}
	database := c.config.Database
	_ = c.config.Telemetry.Database.Retry(c.lifecycle.intake, func() (err error) {
		entry, bodyBytes, err = database.Inbox.Claim(c.lifecycle.recording, due, database.Lease, maxBodyBytes)
		return err
	})
	if entry == nil {
		permit.release()
		return nil, nil, bodyBytes
	}
	return permit, entry, bodyBytes
}
