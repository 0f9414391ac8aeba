package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/internal/bisect"
	"github.com/millbus/millbus/transport"
)

// maxChannels bounds the sends in progress.
const maxChannels = 64

// sender publishes on one connection.
type sender struct {
	*connection
	topology *topology
	slots    chan struct{}
	idle     chan *channel
	declared sync.Map // by declaration
	blocked  atomic.Pointer[string]
}

func newSender(conn *connection, topology *topology) *sender {
	s := &sender{connection: conn, topology: topology, slots: make(chan struct{}, maxChannels), idle: make(chan *channel, maxChannels)}
	alarms := conn.NotifyBlocked(make(chan amqp.Blocking, 1))
	go func() {
		for alarm := range alarms {
			if alarm.Active {
				s.blocked.Store(&alarm.Reason)
			} else {
				s.blocked.Store(nil)
			}
		}
	}()
	return s
}

func (s *sender) getAlarm() error {
	if reason := s.blocked.Load(); reason != nil {
		return fmt.Errorf("it blocks publishers: %s", *reason)
	}
	return nil
}

// pendingPublish is a message and the slot for its result.
type pendingPublish struct {
	*transport.Outgoing
	result *error
}

func (s *sender) send(ctx context.Context, messages []transport.Outgoing) []error {
	results := make([]error, len(messages))
	publishes := make([]pendingPublish, 0, len(messages))
	var destinationErr error
	failed := map[string]error{}
	for i, m := range messages {
		if i == 0 || !m.To.Equal(messages[i-1].To) {
			destinationErr = s.declare(m.To, failed)
		}
		results[i] = destinationErr
		if destinationErr == nil {
			publishes = append(publishes, pendingPublish{&messages[i], &results[i]})
		}
	}
	for chunk := range slices.Chunk(publishes, maxUnconfirmed) {
		s.publish(ctx, chunk)
	}
	for i, m := range messages {
		if errors.Is(results[i], transport.ErrNotTaken) {
			s.declared.Delete(getDeclarationKey(m.To)) // someone may have deleted what we declared
		}
	}
	return results
}

// getDeclarationKey names what a destination needs declared. Routing keys are unbounded, and most need nothing.
func getDeclarationKey(to transport.Destination) string {
	if len(to.Declare) == 0 {
		to.Key = ""
	}
	return to.String()
}

// declare ensures a destination once for each connection. It remembers failures in failed.
func (s *sender) declare(to transport.Destination, failed map[string]error) error {
	if to.Exchange == "" && len(to.Declare) == 0 {
		return nil // reply queues are unbounded, and need nothing
	}
	key := getDeclarationKey(to)
	if _, done := s.declared.Load(key); done || failed[key] != nil {
		return failed[key]
	}
	err := s.topology.ensureDestination(s.connection, to)
	switch {
	case err == nil:
		s.declared.Store(key, true)
	case errors.Is(err, errMissing), errors.Is(err, errDown): // as an outage, it would block other destinations
		_, cause, _ := strings.Cut(err.Error(), ": ")
		err = fmt.Errorf("%w: %s", transport.ErrNotTaken, cause)
	}
	failed[key] = err
	return err
}

// publish sets each message's result. When the broker closes the channel over one message, it leaves the
// others in doubt and does not say which; those are sent again in halves until the failing message is isolated.
func (s *sender) publish(ctx context.Context, publishes []pendingPublish) {
	_ = bisect.Run(publishes, func(part []pendingPublish) ([]pendingPublish, error) { return s.publishOnce(ctx, part), nil })
}

// publishOnce returns the messages that are in doubt because one of them closed the channel, and sets the others' results.
func (s *sender) publishOnce(ctx context.Context, publishes []pendingPublish) (unresolved []pendingPublish) {
	inDoubt, cause := publishes, ctx.Err()
	var ch *channel
	if cause == nil {
		ch, cause = s.takeChannel()
	}
	if cause == nil {
		inDoubt, cause = ch.publish(ctx, publishes)
		if cause == nil && !ch.nacked {
			s.idle <- ch
			return nil
		}
		_ = ch.Close() // its late confirms and returns must not be mistaken for another batch's
	}
	if cause == nil {
		return nil
	}
	resultErr := newUnavailableError(cause)
	switch {
	case !hasCode(cause, amqp.NotFound, amqp.AccessRefused, amqp.PreconditionFailed):
	case len(publishes) > 1:
		return inDoubt
	case hasCode(cause, amqp.NotFound):
		resultErr = fmt.Errorf("%w: %w", transport.ErrNotTaken, cause)
	default:
		resultErr = fmt.Errorf("%w: %w", transport.ErrRefused, cause)
	}
	for _, p := range inDoubt {
		*p.result = resultErr
	}
	return nil
}

func (s *sender) takeChannel() (*channel, error) {
	for {
		select {
		case ch := <-s.idle:
			if !ch.IsClosed() {
				return ch, nil
			}
		default:
			return openChannel(s.connection)
		}
	}
}
