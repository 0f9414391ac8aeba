// Package produce is the part of sending that every transport, and every caller of one, shares.
package produce

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/transport"
)

// ErrRejectedByQueue is wrapped in the [transport.ErrNotTaken] result of a publish that the broker nacked. Other
// queues behind the same exchange may have received a copy, and receive another on each resend.
var ErrRejectedByQueue = errors.New("a queue is full or down")

// Each sends the message that address makes of each item, and returns one result for each. An item
// that cannot be addressed is refused, and blocks no other.
func Each[T any](ctx context.Context, client transport.Client, items []T, address func(T) (transport.Outgoing, error)) []error {
	results := make([]error, len(items))
	messages := make([]transport.Outgoing, 0, len(items))
	for i, item := range items {
		if m, err := address(item); err != nil {
			results[i] = fmt.Errorf("%w: %w", transport.ErrRefused, err)
		} else {
			messages = append(messages, m)
		}
	}
	sent := client.Send(ctx, messages)
	for i := range results {
		if results[i] == nil {
			results[i], sent = sent[0], sent[1:]
		}
	}
	return results
}

// Publish is Watermill's Publish for a client: it sends messages to an exchange, and returns the first
// failure.
func Publish(client transport.Client, exchange string, messages []*message.Message) error {
	if len(messages) == 0 {
		return nil
	}
	return cmp.Or(Each(messages[0].Context(), client, messages, func(m *message.Message) (transport.Outgoing, error) {
		to := transport.Destination{Exchange: exchange}
		return transport.Outgoing{Envelope: contracts.FromMessage(m), To: to}, to.Check()
	})...)
}

// NoQueue returns the [transport.ErrNotTaken] for a destination that leads to no queue.
func NoQueue(to transport.Destination) error {
	if to.Queue != "" {
		return fmt.Errorf("%w: queue %q does not exist", transport.ErrNotTaken, to.Queue)
	}
	if to.Kind != transport.Fanout {
		return fmt.Errorf("%w: none is bound to exchange %q for the key %q", transport.ErrNotTaken, to.Exchange, to.Key)
	}
	return fmt.Errorf("%w: none is bound to exchange %q", transport.ErrNotTaken, to.Exchange)
}
