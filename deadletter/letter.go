package deadletter

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/text"
)

// Letter is a message that a listener gave up on, and why.
type Letter struct {
	contracts.Envelope
	Failure
}

// Failure is what a dead letter's headers say about its end.
type Failure struct {
	ErrorType string
	Error     string
	Stack     string // a panic's stack, or the chain of wrapped errors
	FailedAt  time.Time
	Attempts  int    // handler attempts; 0 if it never reached one
	Origin    string // such as rabbitmq://queue/orders
	HookError string // why the listener's hook took no effect, if it failed
	// HookCommitted is set if the listener's hook took effect, as by cancelling an order.
	HookCommitted bool
}

const (
	maxErrorBytes = 4 << 10
	maxStackBytes = 8 << 10
	maxNoteBytes  = 1 << 10
	// A longer id would leave no room in the frame for the failure.
	maxIDBytes = 2 << 10
)

// truncatedID is the first item of [contracts.HeaderTruncated] if the id was shortened.
const truncatedID = "id"

// FormatQueueURI returns the address of a queue on a kind of broker.
func FormatQueueURI(scheme, queue string) string { return text.FormatQueueURI(scheme, queue) }

// Queue returns the queue that the message came from, or "" if its headers do not say.
func (l Letter) Queue() string {
	_, queue := text.ParseQueueURI(l.Origin)
	return cmp.Or(queue, l.Headers["x-first-death-queue"]) // the broker's own dead letters have only this
}

// FromEnvelope returns the dead letter that an envelope holds.
func FromEnvelope(e contracts.Envelope) Letter {
	letter := Letter{e, Failure{
		ErrorType: e.Headers[contracts.HeaderExceptionType],
		Error:     e.Headers[contracts.HeaderExceptionMessage],
		Stack:     e.Headers[contracts.HeaderExceptionStack],
		HookError: e.Headers[contracts.HeaderHookError],
		Origin:    e.Headers[contracts.HeaderOriginalDestination],

		HookCommitted: e.Headers[contracts.HeaderHookCommitted] == "true",
	}}
	letter.Attempts, _ = strconv.Atoi(e.Headers[contracts.HeaderAttempts]) // 0 if another producer wrote none
	failedAt := e.Headers[contracts.HeaderFailedAt]
	if millis, err := strconv.ParseInt(failedAt, 10, 64); err == nil {
		letter.FailedAt = time.UnixMilli(millis).UTC()
	} else {
		letter.FailedAt, _ = contracts.ParseTime(failedAt) // zero likewise
	}
	if !e.IsDeadLetter() {
		letter.readBrokerFailure()
	}
	return letter
}

// Original returns the message as it was before it failed.
func (l Letter) Original() contracts.Envelope {
	original := l.Envelope
	original.Headers = make(contracts.Headers, len(l.Headers))
	for key, value := range l.Headers {
		if !contracts.IsFailureHeader(key) {
			original.Headers[key] = value
		}
	}
	if _, isRelative := l.Headers[contracts.HeaderExpiration]; isRelative { // a time to live covers one delivery
		delete(original.Headers, contracts.HeaderExpiration)
		delete(original.Headers, contracts.HeaderDeliverBy)
	}
	if deaths := l.listDeaths(); len(deaths) > 0 && l.Headers[contracts.HeaderExchange]+l.Headers[contracts.HeaderRoutingKey] == "" {
		deaths[len(deaths)-1].addOrigin(original.Headers)
	}
	firstTruncated, _, _ := strings.Cut(l.Headers[contracts.HeaderTruncated], ",")
	if firstTruncated == truncatedID && len(l.ID) == contracts.MaxDedupeKeyBytes {
		original.Headers[contracts.HeaderShortenedID] = "true"
	}
	return original
}

// ToEnvelope returns the envelope to store: the message with its failure in the headers, truncated to fit one frame.
// The failure's text is truncated first, then the largest of the other headers.
func (l Letter) ToEnvelope() contracts.Envelope {
	sealed := l.Original()
	headers := sealed.Headers
	var truncated []string
	if len(sealed.ID) > maxIDBytes {
		sealed.ID, truncated = sealed.ShortenID(), append(truncated, truncatedID)
	}
	headers[contracts.HeaderExceptionType] = text.Name(l.ErrorType)
	headers[contracts.HeaderExceptionMessage] = text.Truncate(l.Error, maxErrorBytes)
	headers[contracts.HeaderExceptionStack] = text.Truncate(l.Stack, maxStackBytes)
	headers[contracts.HeaderFailedAt] = strconv.FormatInt(l.FailedAt.UnixMilli(), 10)
	headers[contracts.HeaderOriginalDestination] = l.Origin
	headers[contracts.HeaderAttempts] = strconv.Itoa(l.Attempts)
	if l.HookCommitted {
		headers[contracts.HeaderHookCommitted] = "true"
	}
	if l.HookError != "" {
		headers[contracts.HeaderHookError] = text.Truncate(l.HookError, maxNoteBytes)
	}

	excess := headers.WireSize() - contracts.MaxHeaderBytes
	if excess > 0 || len(truncated) > 0 {
		truncated = append(truncated, truncateHeaders(headers, excess+contracts.HeaderWireSize(contracts.HeaderTruncated, "")+maxNoteBytes)...)
		headers[contracts.HeaderTruncated] = text.Truncate(strings.Join(truncated, ", "), maxNoteBytes)
	}
	return sealed
}

// truncateHeaders removes excess bytes from the headers, and returns the names of those that it changed.
func truncateHeaders(headers contracts.Headers, excess int) (truncated []string) {
	const minTextBytes = 256
	for _, key := range []string{contracts.HeaderExceptionStack, contracts.HeaderExceptionMessage} {
		if value := headers[key]; excess > 0 && len(value) > minTextBytes {
			headers[key] = text.Truncate(value, max(len(value)-excess, minTextBytes))
			excess, truncated = excess-len(value)+len(headers[key]), append(truncated, key)
		}
	}
	weight := func(key string) int {
		size := contracts.HeaderWireSize(key, headers[key])
		if contracts.IsFailureHeader(key) || (contracts.IsReserved(key) || key == contracts.HeaderTenantID) && size < 2*contracts.MaxNameBytes {
			return 0 // these go last, however small the others are: a replay needs the type
		}
		return size
	}
	type weightedHeader struct {
		key    string
		weight int
	}
	var largestFirst []weightedHeader
	for key := range headers {
		largestFirst = append(largestFirst, weightedHeader{key, weight(key)})
	}
	slices.SortFunc(largestFirst, func(a, b weightedHeader) int { return cmp.Or(b.weight-a.weight, strings.Compare(a.key, b.key)) })
	for _, header := range largestFirst {
		if excess <= 0 || header.weight == 0 {
			break
		}
		delete(headers, header.key)
		excess, truncated = excess-header.weight, append(truncated, fmt.Sprintf("%.64s", header.key))
	}
	return truncated
}
