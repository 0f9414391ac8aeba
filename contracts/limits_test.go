package contracts_test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
)

func TestCheckRefusesMoreHeadersThanAnAMQPClientParses(t *testing.T) {
	envelope := contracts.Envelope{Headers: contracts.Headers{}}
	for i := range 8000 {
		envelope.Headers[strconv.Itoa(i)] = ""
	}
	require.NoError(t, envelope.Validate(contracts.DefaultMaxBodyBytes))
	envelope.Headers["8000"] = ""
	require.EqualError(t, envelope.Validate(contracts.DefaultMaxBodyBytes), "the message has 8001 headers, over the limit of 8000")
}
