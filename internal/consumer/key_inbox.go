package consumer

import (
	"context"
	"slices"

	"github.com/millbus/millbus/internal/inboxdb"
)

// keyInbox is the [keyStore] on a consumer's inbox.
type keyInbox struct{ consumer *Consumer }

func (k *keyInbox) getWriter() *inboxdb.Writer { return k.consumer.config.Database.Inbox }

func (k *keyInbox) findStoredKeys(keyHashes []int64) (positions map[int64]int64, err error) {
	err = k.consumer.retryUntilAvailable(func(ctx context.Context) (err error) {
		positions, err = k.getWriter().GetLastPositions(ctx, keyHashes...)
		return err
	})
	return positions, err
}

func (k *keyInbox) checkSize(d *delivery) error { return k.getWriter().CheckSize(d.Envelope) }

func (k *keyInbox) store(deliveries []*delivery) error {
	keyHashes := deliveries[0].ListKeyHashes()
	var isFirstDelivery []bool
	err := k.consumer.retryUntilAvailable(func(ctx context.Context) (err error) {
		deliveries = slices.DeleteFunc(deliveries, (*delivery).isRevoked)
		isFirstDelivery, err = k.getWriter().Append(ctx, collectEntries(deliveries))
		return err
	})
	if err != nil {
		return err
	}
	for _, keyHash := range keyHashes {
		_ = k.getWriter().UnblockKey(k.consumer.lifecycle.recording, keyHash) // or else the poller recovers the key
	}
	for i, d := range deliveries {
		if isFirstDelivery[i] {
			d.ack()
		} else {
			k.consumer.completeDuplicate(d)
		}
	}
	clear(deliveries) // the key's queue shares this array, and would keep the bodies in memory
	return nil
}

func (k *keyInbox) setFence(entry inboxdb.Entry) keyFence {
	ctx := k.consumer.lifecycle.recording
	fence, err := k.getWriter().SetFence(ctx, entry, k.consumer.config.Database.Lease)
	k.consumer.config.Telemetry.Database.Observe(ctx, err)
	if fence == nil {
		return nil
	}
	return fence
}
