package deadletter

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/millbus/millbus/internal/produce"
	"github.com/millbus/millbus/transport"
)

// NewBrokerQueue returns the dead letters in one of a broker's queues. Replays and discards are logged to log.
func NewBrokerQueue(client transport.Client, queue string, log *slog.Logger) *Queue {
	return &Queue{backend: brokerQueue{client, queue}, log: log.With("dead_letter_queue", queue)}
}

type brokerQueue struct {
	client transport.Client
	name   string
}

func (b brokerQueue) newUnsupportedError() error {
	if b.client == nil {
		return fmt.Errorf("they are in the queue %s, and no broker was given: %w", b.name, errors.ErrUnsupported)
	}
	return fmt.Errorf("this transport cannot look into a queue: %w", errors.ErrUnsupported)
}

func (b brokerQueue) count(ctx context.Context) (int, error) {
	if counter, ok := b.client.(transport.ConsumerCounter); ok {
		depth, consumerCount, err := counter.CountConsumers(ctx, b.name)
		if err == nil && consumerCount > 0 {
			err = ErrOtherReader
		}
		return depth, err
	}
	if browser, ok := b.client.(transport.Browser); ok {
		return browser.Depth(ctx, b.name)
	}
	return 0, b.newUnsupportedError()
}

func (b brokerQueue) browse(ctx context.Context, _ string, visit transport.Visitor) (int, error) {
	if browser, ok := b.client.(transport.Browser); ok {
		return browser.Browse(ctx, b.name, visit)
	}
	return 0, b.newUnsupportedError()
}

func (b brokerQueue) requeue(ctx context.Context, letters []Letter) []error {
	return produce.Each(ctx, b.client, letters, func(letter Letter) (transport.Outgoing, error) {
		to := transport.Destination{Queue: letter.Queue()}
		if to.Queue == "" {
			return transport.Outgoing{}, errors.New("its headers do not say which queue it came from")
		}
		message := letter.Original()
		if letter.isWrittenByWolverine() {
			message = withNewID(message)
		}
		return transport.Outgoing{Envelope: message, To: to}, to.Check()
	})
}
