package rows

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
)

func FuzzDecodeHeaders(f *testing.F) {
	for _, seed := range []string{"", "1:a1:b", "1:a", "0:0:", "-1:", "99999999999999999999:x", "2:\x00\xff3:1:a"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data string) {
		// Any bytes survive as a key and as a value.
		headers, err := decodeHeaders(data)
		if err != nil {
			headers = contracts.Headers{data: data, "": ""}
		}
		again, err := decodeHeaders(string(EncodeHeaders(headers)))
		require.NoError(t, err)
		require.Equal(t, headers, again)
	})
}

func TestStoredHeadersKeepTheirFormat(t *testing.T) {
	assert.Equal(t, "6:source7:catalog", string(EncodeHeaders(contracts.Headers{"source": "catalog"})))
}
