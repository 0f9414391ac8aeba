package rabbitmq

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/transport"
)

const closeTimeout = 500 * time.Millisecond

type connection struct {
	*amqp.Connection
	socket *socket
	close  func()
	// waitForCloseReason blocks until the connection is closed. It returns nil if the client closed it.
	waitForCloseReason func() *amqp.Error
}

func newConnection(conn *amqp.Connection, sock *socket) *connection {
	sock.frames.frameMax.Store(int64(conn.Config.FrameSize))
	closeReasons := conn.NotifyClose(make(chan *amqp.Error, 1))
	return &connection{
		Connection: conn,
		socket:     sock,
		close: sync.OnceFunc(func() {
			// The library's Close can block indefinitely, on a write or on a broker that does not read.
			timer := time.AfterFunc(closeTimeout, func() { _ = sock.Close() })
			defer timer.Stop()
			_ = conn.Close()
			_ = sock.Close()
		}),
		waitForCloseReason: sync.OnceValue(func() *amqp.Error { return <-closeReasons }),
	}
}

// withChannel passes a new channel to use, since any refusal closes a channel.
func (c *connection) withChannel(use func(*amqp.Channel) error) error {
	ch, err := c.Channel()
	if err != nil {
		return err
	}
	defer ch.Close()
	return use(ch)
}

// hasCode reports whether the broker closed a channel or a connection with one of the given reply codes.
func hasCode(err error, codes ...int) bool {
	reply, ok := errors.AsType[*amqp.Error](err)
	return ok && reply != nil && reply.Server && slices.Contains(codes, reply.Code)
}

// getReplyText returns the text of the broker's reply without the name of its code, or "" for any other error. The
// broker truncates the text at 255 bytes.
func getReplyText(err error) string {
	reply, ok := errors.AsType[*amqp.Error](err)
	if !ok || reply == nil {
		return ""
	}
	_, text, _ := strings.Cut(reply.Reason, " - ")
	return text
}

// newUnavailableError hides what err wraps, so that an outage is not attributed to a message.
func newUnavailableError(err error) error {
	if errors.Is(err, transport.ErrUnavailable) {
		return err
	}
	return fmt.Errorf("%w: %s", transport.ErrUnavailable, err.Error())
}
