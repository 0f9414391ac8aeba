package consumer

import (
	"context"
	"errors"

	"github.com/millbus/millbus/internal/telemetry"
)

// In a rolling deploy, a replica gets messages of types that only newer replicas handle. It parks those for them.

// ackIfIgnored reports whether it acked d.
func (c *Consumer) ackIfIgnored(d *delivery) bool {
	if d.hasMapFailed {
		return false
	}
	registry := c.config.Registry
	isIgnored := registry.IsIgnored(d.Type())
	if !isIgnored && registry.IgnoreUnknown && registry.IsUnknown(d.Type()) {
		isHandledElsewhere, err := c.readIsHandledElsewhere(d)
		isIgnored = err == nil && !isHandledElsewhere
	}
	if isIgnored {
		c.ack(d, telemetry.Ignored, nil)
		c.sendFailure(d, "millbus.Ignored", "the listener ignores messages of the type")
	}
	return isIgnored
}

// readIsHandledElsewhere reads heartbeats that are newer than d, and so than the start of any replica that caused d.
// It fails only during shutdown.
func (c *Consumer) readIsHandledElsewhere(d *delivery) (isHandled bool, err error) {
	if c.config.Database == nil || d.hasMapFailed || !c.config.Registry.IsUnknown(d.Type()) {
		return false, nil
	}
	err = c.retryUntilAvailable(func(ctx context.Context) error {
		types, err := c.config.Database.Inbox.HandledTypes.Read(ctx, d.receivedAt)
		_, isHandled = types[d.Type()]
		return err
	})
	return isHandled, err
}

// completeUndeliverable parks a message for the replicas that handle its type, or else dead-letters it.
func (c *Consumer) completeUndeliverable(d *delivery) {
	isHandledElsewhere, err := c.readIsHandledElsewhere(d)
	if err != nil {
		return
	}
	if !isHandledElsewhere {
		c.deadLetter(d, d.dispatchErr)
		return
	}
	d.undoUnfinishedAttempt()
	d.Reason = "it waits for a replica that has a handler for its type"
	parked, err := c.storeOrCompleteDuplicate(d, c.store.(*inboxStore).parkForType)
	if parked {
		c.getLogger(d, d.Attempts+1).Info("message parked for a replica that handles its type")
	}
	if errors.Is(err, errNotStorable) {
		c.deadLetter(d, newUnstorableError(err))
	}
}
