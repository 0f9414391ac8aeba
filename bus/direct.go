package bus

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/transport"
)

// Direct is the bus of a service that has no database. It has no outbox and no inbox, so its handlers
// may see a message more than once.
type Direct struct{ *core }

// NewWithoutDB returns a bus, or every error in its settings. It does no I/O.
func NewWithoutDB(t transport.Transport, config Config) (*Direct, error) {
	c, err := newCore(t, config, errorUnless(config.History == 0, "Config.History needs a bus with a database"))
	if err != nil {
		return nil, err
	}
	return &Direct{c}, nil
}

// confirmTimeout bounds a direct send whose context does not.
const confirmTimeout = 30 * time.Second

// Publish sends msg to the broker, and returns nil once the broker has confirmed that a queue holds it.
// After an error the message may still have arrived; [WithID] makes it safe to try again.
func (d *Direct) Publish(ctx context.Context, msg any, options ...PublishOption) error {
	return d.publish(ctx, msg, options, func(messages []transport.Outgoing, schedule outboxdb.Schedule) error {
		if !schedule.IsZero() {
			return errors.New("WithDelay and WithDueTime require a bus with a database")
		}
		ctx, cancel := context.WithTimeout(ctx, confirmTimeout) // for all of the sends together
		defer cancel()
		// A key's next message is sent only once the one before is confirmed.
		start, keys := 0, map[string]bool{}
		for i, m := range messages {
			key := m.Headers[contracts.HeaderGroupID]
			if key != "" && keys[key] {
				if err := d.send(ctx, messages[start:i]...); err != nil {
					return err
				}
				start, keys = i, map[string]bool{}
			}
			keys[key] = true
		}
		return d.send(ctx, messages[start:]...)
	})
}

func (c *core) send(ctx context.Context, messages ...transport.Outgoing) error {
	ctx, cancel := context.WithTimeout(ctx, confirmTimeout)
	defer cancel()
	return cmp.Or(c.telemetry.Instrument(c.client).Send(ctx, messages)...)
}
