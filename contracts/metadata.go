package contracts

import (
	"cmp"
	"maps"
	"time"
	"uuid"

	"github.com/millbus/millbus/internal/gotype"
)

// Metadata is what a publisher knows of a message apart from its body.
type Metadata struct {
	// ID defaults to a new GUID, and CorrelationID to that of the cause.
	ID, CorrelationID string
	Type, Source      string
	// Headers are added to the envelope's. An empty ordering key removes the contract's own.
	Headers Headers
	Cause   Cause
}

// Cause identifies the message whose handler publishes, and has the values that are passed on.
type Cause struct {
	ID, CorrelationID, ConversationID, Tenant, SagaID string
	// IsRecorded writes ID as the causation id.
	IsRecorded bool
}

// NewEnvelope encodes msg and builds its headers, apart from the trace context. The headers are set even if the
// encoding fails.
func (c Codecs) NewEnvelope(msg any, metadata Metadata) (Envelope, error) {
	id := metadata.ID
	if id == "" {
		id = newID()
	}
	// Another producer's values are propagated only where they fit, so that they cannot fail a handler.
	cause := metadata.Cause
	if len(cause.CorrelationID) > MaxNameBytes {
		cause.CorrelationID = ""
	}
	conversationID := findFirstGUID(cause.ConversationID, cause.ID, id)
	if len(cause.ID) > MaxNameBytes {
		cause.ID = ""
	}

	headers := make(Headers, 8+len(metadata.Headers))
	msg = gotype.Pointer(msg)
	body, contentType, err := c.Encode(msg)
	if keyed, ok := msg.(Keyed); ok && err == nil {
		headers[HeaderGroupID] = keyed.MessageKey()
	}
	if cause.Tenant != "" {
		headers[HeaderTenantID] = cause.Tenant
	}
	if cause.SagaID != "" {
		headers[HeaderSagaID] = cause.SagaID
	}
	if cause.IsRecorded && cause.ID != "" {
		headers[HeaderCausationID] = cause.ID
	}
	maps.Copy(headers, metadata.Headers)
	if headers[HeaderGroupID] == "" {
		delete(headers, HeaderGroupID)
	}
	headers[HeaderType] = metadata.Type
	headers[HeaderContentType] = contentType
	headers[HeaderCorrelationID] = cmp.Or(metadata.CorrelationID, cause.CorrelationID, cause.ID, conversationID)
	headers[HeaderConversationID] = conversationID
	headers[HeaderSource] = metadata.Source
	headers[HeaderSentAt] = FormatTime(time.Now())
	return Envelope{ID: id, Headers: headers, Body: body}, err
}

// newID returns a GUID that sorts by time, which keeps an inbox's index compact.
func newID() string { return uuid.NewV7().String() }

func findFirstGUID(candidates ...string) string {
	for _, candidate := range candidates {
		if candidate == "" {
			continue
		}
		if _, err := uuid.Parse(candidate); err == nil {
			return candidate
		}
	}
	return newID()
}
