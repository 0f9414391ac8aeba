package rabbitmq

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"maps"
	"strconv"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/transport"
)

const (
	headerDeliveryCount = "x-delivery-count"
	// headerRotationID identifies a message across its copies, which a message id does not: two messages can share one.
	headerRotationID = "x-millbus-rotation-id"
	// propertyReserveBytes covers a content header's properties at their largest, and what a copy adds.
	propertyReserveBytes = 3 << 10
	maxFlushAttempts     = 10
)

// rotator moves deliveries to the tail of their quorum queue: it publishes a copy, which has no delivery count, and
// acks the delivery once the copy is confirmed. After a whole pass the queue has its original order.
type rotator struct {
	conn  *connection
	queue string
	ack   func(tags []uint64) error

	copyCount int
	copiedIDs map[string]bool
	rejected  []amqp.Delivery // by a full queue, which accepts them once more messages are taken
}

// checkPublishing fails, or blocks during an alarm, before any message is taken. It publishes to no queue.
func (r *rotator) checkPublishing() error {
	_, err := r.publish("", []amqp.Publishing{{}})
	if hasCode(err, amqp.AccessRefused) {
		return fmt.Errorf("%w: reading quorum queue %q without using up its delivery limit requires the write permission on amq.default: %w",
			transport.ErrRefused, r.queue, err)
	}
	return err
}

func (r *rotator) startPass() { r.copyCount, r.copiedIDs = 0, map[string]bool{} }

func (r *rotator) hasStarted() bool { return len(r.copiedIDs) > 0 }

// hasCopied reports whether this pass has already rotated the message that d is a copy of.
func (r *rotator) hasCopied(d amqp.Delivery) bool {
	id, _ := d.Headers[headerRotationID].(string)
	return r.copiedIDs[id]
}

func (r *rotator) rotate(deliveries []amqp.Delivery) error {
	deliveries = append(r.rejected, deliveries...)
	r.rejected = nil
	if len(deliveries) == 0 {
		return nil
	}
	copies := make([]amqp.Publishing, len(deliveries))
	for i, d := range deliveries {
		id, _ := d.Headers[headerRotationID].(string)
		if id == "" {
			id = rand.Text()
		}
		r.copiedIDs[id] = true
		copies[i] = buildCopy(d, id, r.conn.Config.FrameSize)
	}
	confirmed, publishErr := r.publish(r.queue, copies)
	var tags []uint64
	for i, d := range deliveries {
		if confirmed[i] {
			tags = append(tags, d.DeliveryTag)
		} else {
			r.rejected = append(r.rejected, d)
		}
	}
	r.copyCount += len(tags)
	return cmp.Or(r.ack(tags), publishErr)
}

// flush retries the rejected copies at the end of a pass.
func (r *rotator) flush() error {
	for range maxFlushAttempts {
		if err := r.rotate(nil); err != nil || len(r.rejected) == 0 {
			return err
		}
	}
	return fmt.Errorf("it is full, so %d messages were requeued, which counts against its delivery limit", len(r.rejected))
}

// publish uses a new channel, because a queue that has rejected a channel's message keeps doing so until it is a fifth
// below its limit.
func (r *rotator) publish(routingKey string, publishings []amqp.Publishing) (confirmed []bool, err error) {
	confirmed = make([]bool, len(publishings))
	err = r.conn.withChannel(func(ch *amqp.Channel) error {
		closeReasons := ch.NotifyClose(make(chan *amqp.Error, 1))
		err := ch.Confirm(false)
		confirms := make([]*amqp.DeferredConfirmation, len(publishings))
		r.conn.socket.withCork(func() {
			for i := 0; i < len(publishings) && err == nil; i++ {
				confirms[i], err = ch.PublishWithDeferredConfirm("", routingKey, false, false, publishings[i])
			}
		})
		for i, confirm := range confirms {
			confirmed[i] = confirm != nil && confirm.Wait()
		}
		if ch.IsClosed() {
			return cmp.Or(<-closeReasons, amqp.ErrClosed)
		}
		return err
	})
	return confirmed, err
}

// buildCopy keeps d's body, properties and typed headers, except those that would make the broker refuse the copy,
// route it elsewhere or put it ahead of others.
func buildCopy(d amqp.Delivery, rotationID string, frameMax int) amqp.Publishing {
	hasSpace := func(d amqp.Delivery) bool { return measureField(d.Headers)+propertyReserveBytes <= frameMax }
	if restored := restoreHeaders(d); hasSpace(restored) {
		d = restored // otherwise the header table stays in the body
	}
	headers := amqp.Table{}
	maps.Copy(headers, d.Headers)
	for _, key := range []string{"CC", "BCC", headerDeliveryCount, "x-acquired-count"} {
		delete(headers, key)
	}
	if hasSpace(d) {
		headers[headerRotationID] = rotationID
		if routingKeys, set := d.Headers["CC"]; set {
			headers[escapedHeaderPrefix+"CC"] = routingKeys
		}
		if d.UserId != "" {
			headers[escapedHeaderPrefix+"user-id"] = d.UserId
		}
		if d.Priority != 0 {
			headers[escapedHeaderPrefix+"priority"] = strconv.Itoa(int(d.Priority))
		}
	}
	return amqp.Publishing{
		Headers: headers, Body: d.Body, DeliveryMode: amqp.Persistent,
		MessageId: d.MessageId, Type: d.Type, ContentType: d.ContentType, ContentEncoding: d.ContentEncoding,
		CorrelationId: d.CorrelationId, ReplyTo: d.ReplyTo, Expiration: d.Expiration, Timestamp: d.Timestamp, AppId: d.AppId,
	}
}
