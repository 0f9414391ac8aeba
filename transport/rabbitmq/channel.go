package rabbitmq

import (
	"cmp"
	"context"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/internal/produce"
	"github.com/millbus/millbus/transport"
)

// maxUnconfirmed is the most messages that are unconfirmed on a channel. The buffer for returns holds as many,
// because the library drops a return that does not fit. With four times as many, the broker spends a sixth
// longer on each.
const maxUnconfirmed = 256

// channel publishes one batch at a time, with confirms.
type channel struct {
	*amqp.Channel
	conn    *connection
	returns chan amqp.Return
	closed  chan *amqp.Error
	// nacked makes the channel unfit for reuse: on RabbitMQ 3.10, one that first published to a quorum queue during an
	// election keeps addressing the failed leader, and nacks indefinitely.
	nacked bool
}

func openChannel(conn *connection) (*channel, error) {
	ch, err := conn.Channel()
	if err != nil {
		return nil, err
	}
	return &channel{ch, conn, ch.NotifyReturn(make(chan amqp.Return, maxUnconfirmed)), ch.NotifyClose(make(chan *amqp.Error, 1)), false}, ch.Confirm(false)
}

// address identifies a returned message, which has no delivery tag.
type address struct{ exchange, key, id string }

// publish writes every message, then waits for the confirms. It sets the result of those that the broker
// answered for, and returns the others with the cause.
func (ch *channel) publish(ctx context.Context, publishes []pendingPublish) (inDoubt []pendingPublish, cause error) {
	confirms := make([]*amqp.DeferredConfirmation, len(publishes))
	ch.conn.socket.withCork(func() {
		marshaler := Marshaler{reused: amqp.Table{}}
		for i := 0; i < len(publishes) && cause == nil; i++ {
			p := publishes[i]
			if publishing, err := marshaler.marshalForFrame(p.Envelope, ch.conn.Config.FrameSize); err != nil {
				*p.result = fmt.Errorf("%w: %w", transport.ErrRefused, err)
			} else {
				confirms[i], cause = ch.PublishWithDeferredConfirm(p.To.Exchange, p.getRoutingKey(), !p.To.AllowNoSubscriber, false, publishing)
			}
		}
	})
	acked := make([]bool, len(publishes))
	for i, confirm := range confirms {
		if confirm != nil {
			var err error
			acked[i], err = confirm.WaitContext(ctx)
			cause = cmp.Or(cause, err)
		}
	}
	// A closed channel reports every open confirm as a nack.
	if ch.IsClosed() {
		cause = amqp.ErrClosed
		if reply := <-ch.closed; reply != nil {
			cause = reply
		}
	}

	returned := ch.takeReturns() // each came before its ack
	for i, p := range publishes {
		switch {
		case acked[i] && len(returned) > 0 && returned[p.getAddress()]:
			*p.result = produce.NoQueue(p.To)
		case acked[i], *p.result != nil:
		case cause != nil:
			inDoubt = append(inDoubt, p)
		default:
			ch.nacked = true
			*p.result = fmt.Errorf("%w: %s: %w", transport.ErrNotTaken, p.To, produce.ErrRejectedByQueue)
		}
	}
	return inDoubt, cause
}

func (p pendingPublish) getRoutingKey() string { return cmp.Or(p.To.Queue, p.To.Key) }

func (p pendingPublish) getAddress() address {
	return address{p.To.Exchange, p.getRoutingKey(), p.ID}
}

func (ch *channel) takeReturns() map[address]bool {
	returned := map[address]bool{}
	for len(ch.returns) > 0 {
		r := <-ch.returns
		headers := restoreHeaders(amqp.Delivery{Headers: r.Headers, Body: r.Body}).Headers
		returned[address{r.Exchange, r.RoutingKey, getMessageID(r.MessageId, headers)}] = true
	}
	return returned
}
