// Package contracts owns what travels between services: message names, the envelope, its headers and
// limits, and the encoding of bodies.
//
// A contract is a plain struct that names itself, and imports nothing from Millbus:
//
//	func (OrderPlaced) MessageType() string { return "Shop.Contracts.OrderPlaced" }
package contracts

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Envelope is one message as it is stored and sent. Any field may hold any bytes.
type Envelope struct {
	ID      string
	Headers Headers
	Body    []byte
}

// FromMessage returns the envelope of a Watermill message. The two share their headers and body.
func FromMessage(m *message.Message) Envelope {
	return Envelope{ID: m.UUID, Headers: Headers(m.Metadata), Body: m.Payload}
}

// Message returns the envelope as a Watermill message. The two share their headers and body.
func (e Envelope) Message() *message.Message {
	m := message.NewMessage(e.ID, e.Body)
	if e.Headers != nil {
		m.Metadata = message.Metadata(e.Headers)
	}
	return m
}

// Type returns the wire name of the contract, or "" if the sender gave none.
func (e Envelope) Type() string {
	return cmp.Or(e.Headers[HeaderType], e.Headers[HeaderName])
}

// Tenant returns the tenant's id, or "" if the message has none.
func (e Envelope) Tenant() string {
	const wolverineDefault = "*DEFAULT*"
	if tenant := e.Headers[HeaderTenantID]; tenant != wolverineDefault {
		return tenant
	}
	return ""
}

// IsDeadLetter reports whether the message carries a failure.
func (e Envelope) IsDeadLetter() bool {
	_, hasFailure := e.Headers[HeaderExceptionType]
	return hasFailure
}

// Expired reports whether the message's deliver-by time has passed. One that cannot be read never does.
func (e Envelope) Expired() bool { return e.ExpiresWithin(0) }

// ExpiresWithin reports whether the message will have expired after duration.
func (e Envelope) ExpiresWithin(duration time.Duration) bool {
	deadline, isSet := e.GetDeadline()
	return isSet && time.Now().Add(duration).After(deadline)
}

// GetDeadline returns the deliver-by time, and false if there is none or it cannot be read.
func (e Envelope) GetDeadline() (deadline time.Time, isSet bool) {
	written := e.Headers[HeaderDeliverBy]
	if written == "" {
		return deadline, false
	}
	deadline, err := ParseTime(written)
	return deadline, err == nil
}

// MaxDedupeKeyBytes is the length of a shortened id: one byte more than any id that is stored unchanged.
const MaxDedupeKeyBytes = MaxNameBytes + 1

// DedupeKey returns [Envelope.ShortenID] within the id's scope, if it has one.
func (e Envelope) DedupeKey() string {
	id, scope := e.ShortenID(), e.Headers[HeaderIDScope]
	if scope == "" {
		return id
	}
	const maxPrefixBytes = 200
	return fmt.Sprintf("%s\x01%.16x", id[:min(len(id), maxPrefixBytes)], sha256.Sum256(fmt.Appendf(nil, "%q %q", id, scope)))
}

// ShortenID returns the id in a form short enough to index. Ids that differ have forms that differ, and the
// replay of a dead letter whose id was shortened has the form of the original id.
func (e Envelope) ShortenID() string {
	if len(e.ID) <= MaxNameBytes || len(e.ID) == MaxDedupeKeyBytes && e.Headers[HeaderShortenedID] != "" {
		return e.ID
	}
	return fmt.Sprintf("%s%x", e.ID[:MaxDedupeKeyBytes-2*sha256.Size], sha256.Sum256([]byte(e.ID)))
}
