package contracts

import (
	"slices"
	"strings"
)

// Headers are a message's metadata.
type Headers map[string]string

// Headers that RabbitMQ carries as message properties.
const (
	HeaderType          = "message-type"
	HeaderContentType   = "content-type"
	HeaderCorrelationID = "correlation_id"
	// HeaderContentEncoding lists what was applied to the body, in order, as in "gzip, aes256gcm".
	HeaderContentEncoding = "content-encoding"
)

// Headers that a message gains when it first arrives, and that its dead letter and a replay keep.
const (
	HeaderExchange   = "amqp-exchange"
	HeaderRoutingKey = "amqp-routing-key"
	HeaderReplyTo    = "amqp-reply-to"
	// HeaderEnvelope names the format that wraps the payload, such as "cloudevents".
	HeaderEnvelope = "millbus-envelope"
	// HeaderIDScope is what the id is unique within, such as a CloudEvent's source.
	HeaderIDScope = "millbus-id-scope"
)

// HeaderExpiration is the AMQP expiration from which deliver-by was computed on arrival. A dead letter has neither.
const HeaderExpiration = "amqp-expiration"

// HeaderWolverineVersion is on each message that Wolverine sends.
const HeaderWolverineVersion = "wolverine-protocol-version"

// Headers that a sender writes.
const (
	HeaderSource         = "source"
	HeaderConversationID = "conversation-id"
	HeaderSentAt         = "sent-at"
	HeaderDeliverBy      = "deliver-by"
	HeaderGroupID        = "group-id" // the key whose messages keep their order
	HeaderTraceParent    = "traceparent"
	HeaderTraceState     = "tracestate"
	HeaderParentID       = "parent-id"               // Wolverine's name for traceparent
	HeaderName           = "name"                    // where unmodified Watermill looks for the type
	HeaderWatermillID    = "_watermill_message_uuid" // where unmodified Watermill looks for the id
)

// Headers that a handler passes on to what it publishes.
const (
	HeaderTenantID = "tenant-id"
	HeaderSagaID   = "saga-id"
)

// HeaderCausationID is the id of the message whose handler published this one. A service with a history writes it.
const HeaderCausationID = "causation-id"

// Headers of a request and of its reply.
const (
	HeaderReplyRequested = "reply-requested" // the wire name of the reply
	HeaderAckRequested   = "ack-requested"
	HeaderReplyURI       = "reply-uri"
	HeaderIsResponse     = "is-response"
	HeaderFailureType    = "failure-type"
)

// Headers of a timer and of a saga's timeout, each with its name.
const (
	HeaderTimerName   = "timer-name"
	HeaderSagaTimeout = "saga-timeout"
)

// Headers that a dead letter gains, and that a replay removes.
const (
	HeaderExceptionType       = "exception-type"
	HeaderExceptionMessage    = "exception-message"
	HeaderExceptionStack      = "exception-stack"
	HeaderFailedAt            = "failed-at"
	HeaderOriginalDestination = "original-destination"
	HeaderAttempts            = "attempts"
	HeaderHookError           = "hook-error"
	HeaderHookCommitted       = "hook-committed"
	HeaderTruncated           = "cut-headers"
)

// Headers that a replay adds if the message's id is not the original one.
const (
	HeaderShortenedID = "shortened-id"        // the id is the [Envelope.ShortenID] of the original
	HeaderOriginalID  = "original-message-id" // the id before a replay to Wolverine
)

// HeaderRetryState holds a parked message's retry counters in the inbox. Handlers never see it.
const HeaderRetryState = "millbus-retry-state"

var (
	sentHeaders = []string{
		HeaderType, HeaderContentType, HeaderCorrelationID, HeaderSource, HeaderConversationID, HeaderSentAt,
		HeaderDeliverBy, HeaderGroupID, HeaderTraceParent, HeaderTraceState, HeaderParentID, HeaderName, HeaderWatermillID,
		HeaderShortenedID, HeaderEnvelope, HeaderIDScope, HeaderExpiration,
	}
	failureHeaders = []string{
		HeaderExceptionType, HeaderExceptionMessage, HeaderExceptionStack, HeaderFailedAt,
		HeaderOriginalDestination, HeaderAttempts, HeaderHookError, HeaderHookCommitted, HeaderTruncated, HeaderRetryState,
	}
	brokerHeaders = []string{"CC", "BCC", "x-death", "x-delivery-count", "x-acquired-count"}
)

// IsFailureHeader reports whether key is one that a dead letter gains.
func IsFailureHeader(key string) bool { return slices.Contains(failureHeaders, key) }

// IsBrokerHeader reports whether RabbitMQ acts on a header of this name.
func IsBrokerHeader(key string) bool { return slices.Contains(brokerHeaders, key) }

// IsReserved reports whether key belongs to Millbus or the broker, so that a publisher may not set it.
func IsReserved(key string) bool {
	return slices.Contains(sentHeaders, strings.ToLower(key)) || IsFailureHeader(strings.ToLower(key)) ||
		IsBrokerHeader(key)
}
