package rabbitmq

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"strings"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	wmamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/transport"
)

// deliveryLimit keeps a quorum queue from deleting messages. The value that disables the limit on RabbitMQ 4
// means zero on 3.
const deliveryLimit = int32(2_000_000_000)

const (
	argumentQueueType            = "x-queue-type"
	argumentSingleActiveConsumer = "x-single-active-consumer"
)

// What can be wrong with one exchange or queue while the broker is up.
var (
	errMissing = errors.New("does not exist")
	errDown    = errors.New("is on a node that is down")
)

// role is how the client uses a queue or an exchange.
type role int

const (
	producerRole role = iota
	consumerRole
)

// topology declares or verifies exchanges, queues and bindings. It refuses an existing one that would lose or misroute
// messages, and logs any other difference.
type topology struct {
	settings
	log               *slog.Logger
	loggedDifferences sync.Map
}

func (s settings) buildQueueArguments(declaredType queueType, queue transport.Queue) amqp.Table {
	overrides := s.queueArguments[queue.Name]
	if name, isSet := overrides[argumentQueueType].(string); isSet {
		declaredType = queueType(name)
	}
	arguments := amqp.Table{argumentQueueType: string(classicType)}
	if declaredType == quorumType {
		arguments = amqp.Table{argumentQueueType: string(quorumType), "x-delivery-limit": deliveryLimit}
		if queue.Ordered {
			arguments[argumentSingleActiveConsumer] = true
		}
	}
	if queue.Temporary {
		arguments["x-expires"] = int32(transport.TemporaryQueueLifetime.Milliseconds())
	}
	maps.Copy(arguments, overrides)
	maps.DeleteFunc(arguments, func(_ string, value any) bool { return value == nil })
	return arguments
}

func toExchangeType(kind transport.Kind) string { return cmp.Or(string(kind), amqp.ExchangeFanout) }

// newDurableConfig returns the settings from which watermill-amqp's builder declares.
func newDurableConfig() wmamqp.Config {
	return wmamqp.NewDurablePubSubConfig("", wmamqp.GenerateQueueNameTopicName)
}

func (t *topology) ensureDestination(conn *connection, to transport.Destination) error {
	if to.Exchange != "" {
		if err := t.ensureExchange(conn, to.Exchange, to.Kind, producerRole); err != nil {
			return err
		}
	}
	for _, queue := range to.Queues() {
		if err := t.ensureQueue(conn, queue, producerRole); err != nil {
			return err
		}
	}
	return nil
}

func (t *topology) ensureExchange(conn *connection, name string, kind transport.Kind, use role) error {
	config := newDurableConfig()
	config.Exchange.Type = toExchangeType(kind)
	if t.verifyOnly {
		err := conn.withChannel(func(ch *amqp.Channel) error {
			return ch.ExchangeDeclarePassive(name, config.Exchange.Type, true, false, false, false, nil)
		})
		if err != nil {
			return classifyTopologyError("exchange", name, t.ignoreUnverifiable(err))
		}
	}
	// Declaring an existing exchange changes nothing, and is the only way to compare its type.
	err := conn.withChannel(func(ch *amqp.Channel) error { return config.TopologyBuilder.ExchangeDeclare(ch, name, config) })
	switch argument := getInequivalentArgument(err); {
	case argument == "":
		return classifyTopologyError("exchange", name, t.ignoreUnverifiable(err))
	case argument == "type":
		return fmt.Errorf("%w: exchange %q exists with another type than %s, so it would route differently: %w",
			transport.ErrRefused, name, config.Exchange.Type, err)
	case argument == "internal" && use == producerRole:
		return fmt.Errorf("%w: exchange %q is internal, so clients cannot publish to it", transport.ErrRefused, name)
	}
	t.logDifference("exchange", name, err)
	return nil
}

func (t *topology) ensureQueue(conn *connection, queue transport.Queue, use role) error {
	var deadLetterErr error
	if queue.DeadLetter != "" {
		deadLetterErr = t.ensureQueue(conn, transport.Queue{Name: queue.DeadLetter}, use)
	}
	err := t.declareOrVerifyQueue(conn, queue, use)
	for _, binding := range queue.Bind {
		if err == nil {
			err = t.ensureExchange(conn, binding.Exchange, binding.Kind, consumerRole)
		}
		if err == nil && !t.verifyOnly {
			err = classifyTopologyError("binding of queue", queue.Name, conn.withChannel(func(ch *amqp.Channel) error {
				return ch.QueueBind(queue.Name, binding.Key, binding.Exchange, false, nil)
			}))
		}
	}
	return errors.Join(err, deadLetterErr)
}

func (t *topology) declareOrVerifyQueue(conn *connection, queue transport.Queue, use role) error {
	if queue.Temporary { // no other account could have declared it
		return classifyTopologyError("queue", queue.Name, declareQueue(conn, queue.Name, t.buildQueueArguments(t.queueType, queue)))
	}
	var err error
	if t.verifyOnly || t.queueType == unknownType {
		_, err = inspectQueue(conn, queue.Name)
	}
	switch {
	case !isNotFound(err) || t.verifyOnly:
	case t.queueArguments[queue.Name] != nil: // the probe below depends on Millbus's own arguments
		err = nil
	default:
		err = t.declareIfDefaultIsQuorum(conn, queue)
	}
	if err == nil {
		err = declareQueue(conn, queue.Name, t.buildQueueArguments(t.queueType, queue))
	}
	switch argument := getInequivalentArgument(err); {
	case argument == "durable":
		return fmt.Errorf("%w: queue %q is not durable, so a restart of the broker deletes its messages", transport.ErrRefused, queue.Name)
	case argument == "auto_delete":
		return fmt.Errorf("%w: queue %q is auto-delete, so the broker deletes its messages when its last consumer stops", transport.ErrRefused, queue.Name)
	case argument == "" && (err == nil || t.ignoreUnverifiable(err) != nil):
		return classifyTopologyError("queue", queue.Name, err)
	}
	return t.verifyForeignQueue(conn, queue, use, err)
}

// declareIfDefaultIsQuorum creates a quorum queue if that is the virtual host's default type. It names no type, and
// every other type refuses a quorum queue's arguments.
func (t *topology) declareIfDefaultIsQuorum(conn *connection, queue transport.Queue) error {
	arguments := t.buildQueueArguments(quorumType, queue)
	delete(arguments, argumentQueueType)
	err := declareQueue(conn, queue.Name, arguments)
	if hasCode(err, amqp.PreconditionFailed) {
		return nil
	}
	return err
}

// verifyForeignQueue checks a queue whose declaration failed with declareErr: it differs, or the account may not compare it.
func (t *topology) verifyForeignQueue(conn *connection, queue transport.Queue, use role, declareErr error) error {
	actualType, err := probeQueueType(conn, queue.Name)
	if use == producerRole && hasCode(err, amqp.AccessRefused) {
		err = nil // a producer needs no read permission
	}
	switch {
	case err != nil:
		return classifyTopologyError("queue", queue.Name, err)
	case actualType == streamType && use == consumerRole:
		return newStreamError(queue.Name)
	case actualType == quorumType && t.queueType == unknownType && !hasCode(declareErr, amqp.AccessRefused):
		declareErr = declareQueue(conn, queue.Name, t.buildQueueArguments(quorumType, queue))
	}
	if hasCode(declareErr, amqp.PreconditionFailed) {
		t.logDifference("queue", queue.Name, declareErr)
	}
	return nil
}

func newStreamError(name string) error {
	return fmt.Errorf("%w: queue %q is a stream, which skips the messages that arrive while no consumer runs, and removes none; "+
		"use a classic or quorum queue", transport.ErrRefused, name)
}

// ignoreUnverifiable drops a missing permission under VerifyOnly. From RabbitMQ 4.2.6 even a passive declaration needs one.
func (t *topology) ignoreUnverifiable(err error) error {
	if t.verifyOnly && hasCode(err, amqp.AccessRefused) {
		return nil
	}
	return err
}

func (t *topology) logDifference(kind, name string, difference error) {
	_, logged := t.loggedDifferences.LoadOrStore(kind+" "+name, true)
	if !logged {
		t.log.Warn("existing topology differs and is used as it is", "kind", kind, "name", name, "difference", difference.Error())
	}
}

func declareQueue(conn *connection, name string, arguments amqp.Table) error {
	config := newDurableConfig()
	config.Queue.Arguments = arguments
	return conn.withChannel(func(ch *amqp.Channel) error {
		return config.TopologyBuilder.BuildTopology(ch, name, "", config, watermill.NopLogger{})
	})
}

func inspectQueue(conn *connection, name string) (state amqp.Queue, err error) {
	err = conn.withChannel(func(ch *amqp.Channel) error {
		state, err = ch.QueueDeclarePassive(name, true, false, false, false, nil)
		return err
	})
	return state, err
}

// classifyTopologyError turns the broker's reply about one exchange or queue into a refusal or an outage.
func classifyTopologyError(kind, name string, err error) error {
	switch {
	case err == nil:
		return nil
	case isNotFound(err):
		return fmt.Errorf("%w: %s %q %w", transport.ErrRefused, kind, name, errMissing)
	case hasCode(err, amqp.NotFound):
		return fmt.Errorf("%w: %s %q %w", transport.ErrUnavailable, kind, name, errDown)
	case hasCode(err, amqp.AccessRefused):
		return fmt.Errorf("%w: %s %q: %w (for an account that may not declare, see rabbitmq.VerifyOnly)", transport.ErrRefused, kind, name, err)
	case hasCode(err, amqp.PreconditionFailed, amqp.ResourceLocked):
		return fmt.Errorf("%w: %s %q: %w", transport.ErrRefused, kind, name, err)
	}
	return newUnavailableError(fmt.Errorf("%s %q: %w", kind, name, err))
}

// isNotFound distinguishes "no queue 'x'" from the same reply code for a queue whose node is down.
func isNotFound(err error) bool {
	return hasCode(err, amqp.NotFound) && strings.HasPrefix(getReplyText(err), "no ")
}
