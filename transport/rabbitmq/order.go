package rabbitmq

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"regexp"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

const (
	// standbyInterval is how often a replica requests a queue that another consumes.
	standbyInterval = 500 * time.Millisecond
	// orderedPrefetch is that of every single active consumer, and must never be lowered. A quorum queue delivers
	// requeued messages in the order of their requeue, so each consumer must take all that the previous one held.
	orderedPrefetch = 1024
)

// ensureListener ensures a queue, and its order if queue.Ordered is set. It reports whether the order requires an
// exclusive consumer.
func (t *topology) ensureListener(conn *connection, queue transport.Queue) (exclusive bool, err error) {
	if err := t.ensureQueue(conn, queue, consumerRole); err != nil || !queue.Ordered {
		return false, err
	}
	actualType, err := probeQueueType(conn, queue.Name)
	if err != nil {
		return false, classifyTopologyError("queue", queue.Name, err)
	}
	single, err := probeSingleActiveConsumer(conn, queue.Name)
	switch {
	case single:
		return false, nil
	case err != nil && !hasCode(err, amqp.AccessRefused, amqp.PreconditionFailed):
		return false, classifyTopologyError("queue", queue.Name, err)
	case actualType == classicType:
		return true, nil
	case err != nil:
		return false, fmt.Errorf("%w: order on queue %q requires %s, which cannot be checked without the configure permission, "+
			"or if the broker truncates its reply over a long name: %w", transport.ErrRefused, queue.Name, argumentSingleActiveConsumer, err)
	}
	// The broker would accept an exclusive consumer here, and ignore the flag.
	return false, fmt.Errorf("%w: queue %q cannot keep order: it is not a classic queue, and was declared without %s",
		transport.ErrRefused, queue.Name, argumentSingleActiveConsumer)
}

var currentValue = regexp.MustCompile(` but current is (?:none|(?:the value )?'([^']*)'(?: of type '\w+')?)$`)

// probeSingleActiveConsumer reads that argument of an existing queue by declaring the queue again. Each refusal names
// the first argument that differs and, unless it is truncated, the current value.
func probeSingleActiveConsumer(conn *connection, name string) (_ bool, err error) {
	const maxArgumentCount = 20
	arguments := amqp.Table{argumentSingleActiveConsumer: true}
	for range maxArgumentCount {
		err = declareQueue(conn, name, arguments)
		argument := getInequivalentArgument(err)
		if argument == "" {
			return err == nil, err
		}
		if argument == argumentSingleActiveConsumer {
			return false, nil
		}
		// If only the opposite value makes the broker name our argument, it has compared and accepted true.
		opposite := maps.Clone(arguments)
		opposite[argumentSingleActiveConsumer] = false
		oppositeErr := declareQueue(conn, name, opposite)
		if getInequivalentArgument(oppositeErr) == argumentSingleActiveConsumer {
			return true, nil
		}
		match := currentValue.FindStringSubmatch(getReplyText(err))
		if match == nil {
			return false, err
		}
		arguments[argument] = match[1]
		if number, parseErr := strconv.ParseInt(match[1], 10, 64); parseErr == nil {
			arguments[argument] = number
		}
	}
	return false, err
}

// startExclusively stays on standby until the queue has no other consumer, and then consumes it exclusively.
func (s *source) startExclusively(ctx context.Context, log *slog.Logger) error {
	const maxUnexplainedRefusals = 3
	conn, name := s.consumer.conn, s.consumer.queue.Name
	for attempt, unexplainedRefusals := 0, 0; ; attempt++ {
		err := s.start(ctx, true)
		if !isExclusiveUse(err) {
			return classifyTopologyError("queue", name, err)
		}
		if attempt == 0 {
			log.Info("standing by, as another replica consumes the ordered queue", "listener", name)
		}
		state, err := wake.CallWithContext(ctx, func() (amqp.Queue, error) { return inspectQueue(conn, name) })
		switch {
		case hasCode(err, amqp.AccessRefused), state.Consumers > 0:
			unexplainedRefusals = 0
		case err != nil:
			return classifyTopologyError("queue", name, err)
		case unexplainedRefusals == maxUnexplainedRefusals:
			return fmt.Errorf("queue %q has no consumer, yet refuses an exclusive one; if it has %s, checking that requires "+
				"the configure permission and a reply that the broker does not truncate", name, argumentSingleActiveConsumer)
		default:
			unexplainedRefusals++
		}
		if !wake.Sleep(ctx, standbyInterval) {
			return ctx.Err()
		}
	}
}

// isExclusiveUse matches "queue '…' in vhost '…' in exclusive use" by its start, which survives truncation. A missing
// permission has the same code and another start.
func isExclusiveUse(err error) bool {
	return hasCode(err, amqp.AccessRefused) && strings.HasPrefix(getReplyText(err), "queue '")
}
