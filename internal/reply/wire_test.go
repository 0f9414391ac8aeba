package reply

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/transport"
)

func TestFailureHasWolverinesLayout(t *testing.T) {
	request := contracts.Envelope{ID: "00112233-4455-6677-8899-aabbccddeeff", Headers: contracts.Headers{
		"reply-requested": "Quote", "reply-uri": "rabbitmq://queue/wolverine.response.1", "tenant-id": "*DEFAULT*",
	}}
	failure := newFailure(request, "shop", "shop.NoStock", "no stock")
	assert.Equal(t, "\x33\x22\x11\x00\x55\x44\x77\x66\x88\x99\xaa\xbb\xcc\xdd\xee\xffno stock", string(failure.Body))
	assert.Equal(t, request.ID, failure.Headers["conversation-id"])
	assert.Equal(t, transport.Destination{Queue: "wolverine.response.1", AllowNoSubscriber: true}, failure.To)
	assert.NotContains(t, failure.Headers, "tenant-id")

	failure.Body = failure.Body[:3]
	errorType, errorText, isFailure := ParseFailure(failure.Envelope)
	assert.Equal(t, []any{"shop.NoStock", "", true}, []any{errorType, errorText, isFailure})
}

func TestOnlyAnAddressedReplyRequestIsARequest(t *testing.T) {
	for _, headers := range []contracts.Headers{
		{"reply-uri": "rabbitmq://queue/q"}, {"reply-requested": "Quote"}, {"reply-requested": "Quote", "reply-uri": "rabbitmq://exchange/e"},
		{"reply-requested": "Quote", "reply-uri": "rabbitmq://queue/" + strings.Repeat("q", 256)},
	} {
		assert.False(t, IsRequest(contracts.Envelope{Headers: headers}), headers)
	}
}
