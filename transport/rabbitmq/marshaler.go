package rabbitmq

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math/big"
	"strconv"
	"time"

	wmamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/contracts"
)

// Marshaler maps messages to Wolverine's envelope and back, and reads headers of any AMQP type. It also
// fits an unmodified watermill-amqp Config.
type Marshaler struct {
	reused amqp.Table // if set, the headers of every publishing, each valid until the next
}

var _ wmamqp.Marshaler = Marshaler{}

// escapedHeaderPrefix goes before the name of a header that the broker would act on, in a copy of a message.
const escapedHeaderPrefix = "original-"

// Marshal sets no property that the broker acts on, other than persistence and the expiration of a message with a deadline.
func (mr Marshaler) Marshal(m *message.Message) (amqp.Publishing, error) {
	p := amqp.Publishing{DeliveryMode: amqp.Persistent, Body: m.Payload, Headers: mr.reused}
	clear(p.Headers)
	if p.Headers == nil {
		p.Headers = amqp.Table{}
	}
	for key, value := range m.Metadata {
		short := len(value) <= contracts.MaxNameBytes // a longer value stays a header
		switch {
		case len(key) > contracts.MaxNameBytes:
			return p, fmt.Errorf("header key %.40q is %d bytes, over the limit of %d", key, len(key), contracts.MaxNameBytes)
		case key == contracts.HeaderType && short:
			p.Type = value
		case key == contracts.HeaderContentType && short:
			p.ContentType = value
		case key == contracts.HeaderCorrelationID && short:
			p.CorrelationId = value
		case key == contracts.HeaderContentEncoding && short:
			p.ContentEncoding = value
		case contracts.IsBrokerHeader(key):
			p.Headers[escapedHeaderPrefix+key] = value
		default:
			p.Headers[key] = value
		}
	}
	if len(m.UUID) <= contracts.MaxNameBytes {
		p.MessageId = m.UUID
	}
	p.Expiration = formatExpiration(contracts.FromMessage(m))
	p.Headers[contracts.HeaderWatermillID] = m.UUID
	if _, set := p.Headers[contracts.HeaderName]; !set && p.Type != "" {
		p.Headers[contracts.HeaderName] = p.Type
	}
	return p, nil
}

// Unmarshal never fails.
func (Marshaler) Unmarshal(d amqp.Delivery) (*message.Message, error) {
	return toReceivedEnvelope(restoreHeaders(d)).Message(), nil
}

// maxExpiration is RabbitMQ's limit.
const maxExpiration = 3650 * 24 * time.Hour

// formatExpiration returns the milliseconds until e's deadline, which is all that Wolverine reads, or "".
func formatExpiration(e contracts.Envelope) string {
	deadline, isSet := e.GetDeadline()
	if !isSet || e.IsDeadLetter() || time.Until(deadline) > maxExpiration {
		return ""
	}
	return strconv.FormatInt(max(time.Until(deadline).Milliseconds(), 0)+1, 10) // rounded up, so that the broker is never early
}

// toReceivedEnvelope adds how a message reached its listener. A replay, which has no exchange, keeps that of its first arrival.
func toReceivedEnvelope(d amqp.Delivery) contracts.Envelope {
	e := toEnvelope(d)
	if d.Exchange != "" {
		e.Headers[contracts.HeaderExchange] = d.Exchange
		delete(e.Headers, contracts.HeaderRoutingKey)
	}
	if d.RoutingKey != "" && (d.Exchange != "" || e.Headers[contracts.HeaderExchange] == "" && e.Headers[contracts.HeaderRoutingKey] == "") {
		e.Headers[contracts.HeaderRoutingKey] = d.RoutingKey
	}
	if d.Expiration == "" || e.Headers[contracts.HeaderDeliverBy] != "" {
		return e
	}
	// An expiration of 0 only forbids waiting in the queue.
	if milliseconds, _ := strconv.ParseInt(d.Expiration, 10, 64); milliseconds > 0 && milliseconds <= maxExpiration.Milliseconds() {
		e.Headers[contracts.HeaderExpiration] = d.Expiration
		e.Headers[contracts.HeaderDeliverBy] = contracts.FormatTime(time.Now().Add(time.Duration(milliseconds) * time.Millisecond))
	}
	return e
}

func toEnvelope(d amqp.Delivery) contracts.Envelope {
	headers := make(contracts.Headers, len(d.Headers)+4)
	for key, value := range d.Headers {
		if key != contracts.HeaderWatermillID && key != headerRotationID {
			headers[key] = formatHeader(value)
		}
	}
	setProperty := func(key, value string) {
		if value != "" {
			headers[key] = value
		}
	}
	setProperty(contracts.HeaderType, d.Type)
	setProperty(contracts.HeaderContentType, d.ContentType)
	setProperty(contracts.HeaderCorrelationID, d.CorrelationId)
	setProperty(contracts.HeaderContentEncoding, d.ContentEncoding)
	setProperty(contracts.HeaderReplyTo, d.ReplyTo)
	return contracts.Envelope{ID: getMessageID(d.MessageId, d.Headers), Headers: headers, Body: d.Body}
}

func getMessageID(property string, headers amqp.Table) string {
	return cmp.Or(property, formatHeader(headers[contracts.HeaderWatermillID]))
}

func formatHeader(value any) string {
	switch value := value.(type) {
	case nil:
		return ""
	case string:
		return value
	case []byte:
		return string(value)
	case time.Time:
		return value.UTC().Format(time.RFC3339)
	case amqp.Decimal:
		return formatDecimal(value)
	case amqp.Table, []any:
		if text, err := json.Marshal(value); err == nil {
			return string(text)
		}
	}
	return fmt.Sprint(value)
}

func formatDecimal(d amqp.Decimal) string {
	divisor := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(d.Scale)), nil)
	return new(big.Rat).SetFrac(big.NewInt(int64(d.Value)), divisor).FloatString(int(d.Scale))
}

// marshalForFrame is Marshal that refuses what would make the broker close the whole connection.
func (mr Marshaler) marshalForFrame(e contracts.Envelope, frameMax int) (amqp.Publishing, error) {
	p, err := mr.Marshal(&message.Message{UUID: e.ID, Metadata: message.Metadata(e.Headers), Payload: e.Body})
	if size := measureFrame(p); err == nil && frameMax > 0 && size > frameMax {
		err = fmt.Errorf("the headers are %d bytes, and the broker's frame_max is %d", size, frameMax)
	}
	return p, err
}

// measureFrame returns at least the size of the frame that carries p's properties and headers.
func measureFrame(p amqp.Publishing) int {
	const framing = 32
	size := framing + len(p.MessageId) + len(p.Type) + len(p.ContentType) + len(p.ContentEncoding) + len(p.Expiration) + len(p.CorrelationId)
	for key, value := range p.Headers {
		size += contracts.HeaderWireSize(key, formatHeader(value))
	}
	return size
}
