package rabbitmq

import (
	"regexp"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

// queueType is a value of the argument x-queue-type.
type queueType string

const (
	unknownType queueType = ""
	classicType queueType = "classic"
	quorumType  queueType = "quorum"
	streamType  queueType = "stream"
)

// probeQueueType reads an existing queue's type, for which AMQP has no method, from the refusal of a consumer argument
// that only streams accept. That needs the read permission, and takes no message.
func probeQueueType(conn *connection, name string) (queueType, error) {
	err := conn.withChannel(func(ch *amqp.Channel) error {
		_, err := ch.Consume(name, consumerTag, false, false, false, false, amqp.Table{"x-stream-offset": "next"})
		return err
	})
	if err != nil && !hasCode(err, amqp.PreconditionFailed) {
		return unknownType, err
	}
	replyText := getReplyText(err)
	switch {
	case err == nil, strings.HasPrefix(replyText, "consumer prefetch count is not set"):
		return streamType, nil
	case strings.HasSuffix(replyText, "queue type rabbit_classic_queue"):
		return classicType, nil
	case strings.HasSuffix(replyText, "queue type rabbit_quorum_queue"):
		return quorumType, nil
	}
	return probeQueueTypeByDeclaration(conn, name), nil
}

// probeQueueTypeByDeclaration is for a name so long that the broker truncates the type from its reply. It declares the
// queue with two values that no queue can have. The reply starts with the first argument that differs, and a classic
// queue compares x-expires first, a quorum queue its dead-letter exchange. That needs the configure permission.
func probeQueueTypeByDeclaration(conn *connection, name string) queueType {
	err := declareQueue(conn, name, amqp.Table{"x-expires": int32(-1), "x-dead-letter-exchange": int32(-1)})
	switch getInequivalentArgument(err) {
	case "x-expires":
		return classicType
	case "x-dead-letter-exchange":
		return quorumType
	}
	return unknownType
}

var inequivalentArgument = regexp.MustCompile(`^inequivalent arg '([\w-]+)'`)

// getInequivalentArgument returns the first argument or property in which a declaration differed from the existing
// queue or exchange, or "" for any other result.
func getInequivalentArgument(err error) string {
	match := inequivalentArgument.FindStringSubmatch(getReplyText(err))
	if match == nil {
		return ""
	}
	return match[1]
}
