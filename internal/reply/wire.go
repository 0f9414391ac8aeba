// Package reply carries requests and replies in Wolverine's wire form: the caller's queue and its waiters, and the
// responder's stored replies.
package reply

import (
	"slices"
	"strings"
	"time"
	"uuid"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/transport"
)

// The types of failures that are not a handler's error.
const (
	NoReplyType = "millbus.NoReply"
	ExpiredType = "millbus.ReplyExpired"
)

// AcknowledgementType is that of the answer to a request for an acknowledgement.
const AcknowledgementType = "Wolverine.Runtime.RemoteInvocation.Acknowledgement"

const (
	failureMessageType = "Wolverine.Runtime.RemoteInvocation.FailureAcknowledgement"
	binaryContentType  = "binary/wolverine"
	// Wolverine would try to declare a reply queue with any other prefix.
	queuePrefix = "wolverine.response."
)

// IsRequest reports whether a message's sender waits for a reply or an acknowledgement. Wolverine gives every message a reply-uri.
func IsRequest(e contracts.Envelope) bool {
	_, isAddressed := getReplyQueue(e)
	return isAddressed
}

// IsAckRequest reports whether a message's sender waits only to hear that it was handled.
func IsAckRequest(e contracts.Envelope) bool {
	return IsRequest(e) && e.Headers[contracts.HeaderReplyRequested] == ""
}

func getReplyQueue(request contracts.Envelope) (queue string, exists bool) {
	if request.Headers[contracts.HeaderReplyRequested] == "" && !strings.EqualFold(request.Headers[contracts.HeaderAckRequested], "true") {
		return "", false
	}
	_, queue = text.ParseQueueURI(request.Headers[contracts.HeaderReplyURI])
	return queue, contracts.ValidateName("the reply queue's name", queue) == nil
}

// address makes e an answer to request. The caller may have ended, so no queue need take it.
func address(e, request contracts.Envelope) transport.Outgoing {
	queue, _ := getReplyQueue(request)
	e.Headers[contracts.HeaderConversationID] = request.ID
	delete(e.Headers, contracts.HeaderGroupID)
	delete(e.Headers, contracts.HeaderTenantID)
	if tenant := request.Tenant(); tenant != "" {
		e.Headers[contracts.HeaderTenantID] = tenant
	}
	return transport.Outgoing{Envelope: e, To: transport.Destination{Queue: queue, AllowNoSubscriber: true}}
}

func newFailure(request contracts.Envelope, source, errorType, errorText string) transport.Outgoing {
	failure := newBinaryAnswer(request, source, failureMessageType, errorText)
	failure.Headers[contracts.HeaderFailureType] = text.Name(errorType)
	return failure
}

func newAcknowledgement(request contracts.Envelope, source string) transport.Outgoing {
	return newBinaryAnswer(request, source, AcknowledgementType, time.Now().UTC().Format("2006-01-02T15:04:05.0000000-07:00"))
}

// newBinaryAnswer returns a message whose body is the request's id, and then content.
func newBinaryAnswer(request contracts.Envelope, source, messageType, content string) transport.Outgoing {
	id, _ := uuid.Parse(request.ID) // zero for an id that is not a GUID
	// .NET stores a GUID's first three groups little-endian.
	slices.Reverse(id[0:4])
	slices.Reverse(id[4:6])
	slices.Reverse(id[6:8])
	return address(contracts.Envelope{ID: uuid.NewV7().String(), Body: append(id[:], content...), Headers: contracts.Headers{
		contracts.HeaderType: messageType, contracts.HeaderContentType: binaryContentType,
		contracts.HeaderCorrelationID: text.Name(request.Headers[contracts.HeaderCorrelationID]), contracts.HeaderSource: source,
		contracts.HeaderSentAt: contracts.FormatTime(time.Now()),
	}}, request)
}

// ParseFailure reports whether an answer is a failure, and returns its type, which Wolverine omits, and its text.
func ParseFailure(e contracts.Envelope) (errorType, errorText string, isFailure bool) {
	if e.Type() != failureMessageType {
		return "", "", false
	}
	body := e.Body[min(len(e.Body), len(uuid.UUID{})):]
	return text.Name(e.Headers[contracts.HeaderFailureType]), text.Truncate(string(body), text.MaxErrorBytes), true
}
