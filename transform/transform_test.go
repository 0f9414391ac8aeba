package transform_test

import (
	"bytes"
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/transform"
)

var keys = transform.StaticKeys{CurrentID: "2027", ByID: map[string][]byte{"2026": bytes.Repeat([]byte("a"), 32), "2027": bytes.Repeat([]byte("b"), 32)}}

func newEnvelope(body []byte) contracts.Envelope {
	return contracts.Envelope{ID: "1", Headers: contracts.Headers{contracts.HeaderType: "A", contracts.HeaderTenantID: "t"}, Body: body}
}

func TestChainRoundTrip(t *testing.T) {
	chain := transform.Chain{transform.Gzip{}, transform.Encryption{Keys: keys}}
	for size, encoding := range map[int]string{0: "aes256gcm", 100: "aes256gcm", 1000: "gzip, aes256gcm", 100_000: "gzip, aes256gcm"} {
		body := bytes.Repeat([]byte("s3cret"), size)
		encoded, err := chain.Encode(t.Context(), newEnvelope(body))
		require.NoError(t, err)
		assert.Equal(t, encoding, encoded.Headers[contracts.HeaderContentEncoding])
		assert.NotContains(t, string(encoded.Body), "s3cret")
		decoded, err := chain.Decode(t.Context(), encoded, len(body))
		require.NoError(t, err)
		assert.Equal(t, string(body), string(decoded))
	}
	encoded, err := transform.Chain{transform.ForTypes(chain[1], "B")}.Encode(t.Context(), newEnvelope([]byte("plain")))
	require.NoError(t, err)
	assert.Equal(t, newEnvelope([]byte("plain")), encoded)
	assert.Equal(t, `{Keys:StaticKeys{"2027"}}`, fmt.Sprintf("%+v", chain[1]))
}

func TestEncryptionDetectsEveryChange(t *testing.T) {
	chain := transform.Chain{transform.Encryption{Keys: keys}}
	for name, change := range map[string]func(*contracts.Envelope){
		"id":        func(e *contracts.Envelope) { e.ID = "2" },
		"type":      func(e *contracts.Envelope) { e.Headers[contracts.HeaderType] = "B" },
		"tenant":    func(e *contracts.Envelope) { delete(e.Headers, contracts.HeaderTenantID) },
		"key":       func(e *contracts.Envelope) { e.Headers["encryption-key-id"] = "2026" },
		"salt":      func(e *contracts.Envelope) { e.Body[0]++ },
		"body":      func(e *contracts.Envelope) { e.Body[33]++ },
		"truncated": func(e *contracts.Envelope) { e.Body = e.Body[:10] },
	} {
		e, err := chain.Encode(t.Context(), newEnvelope([]byte("body")))
		require.NoError(t, err)
		change(&e)
		_, err = chain.Decode(t.Context(), e, 100)
		require.Error(t, err, name)
		assert.False(t, contracts.IsRetryable(err), name)
	}
}

func TestDecompressionStopsAtTheLimitInLittleMemory(t *testing.T) {
	member, err := transform.Gzip{}.Encode(t.Context(), newEnvelope(make([]byte, 8<<20)))
	require.NoError(t, err)
	e := newEnvelope(bytes.Repeat(member, 1000)) // 8 GiB
	e.Headers[contracts.HeaderContentEncoding] = "gzip:UTF-8"
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err = transform.Chain{}.Decode(t.Context(), e, contracts.DefaultMaxBodyBytes)
	runtime.ReadMemStats(&after)
	require.ErrorContains(t, err, "more than the limit of 16777216 bytes")
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(4<<20))
}

func FuzzDecode(f *testing.F) {
	chain := transform.Chain{transform.Gzip{MinBytes: 1}, transform.Encryption{Keys: keys}}
	for i := range chain {
		e, _ := chain[:i+1].Encode(f.Context(), newEnvelope(make([]byte, 500)))
		f.Add(e.Headers[contracts.HeaderContentEncoding], e.Body)
	}
	f.Add("deflate, utf-8", []byte("x\x9c"))
	f.Fuzz(func(t *testing.T, encoding string, body []byte) {
		e := newEnvelope(body)
		e.Headers[contracts.HeaderContentEncoding], e.Headers["encryption-key-id"] = encoding, "2027"
		if decoded, err := chain.Decode(t.Context(), e, 1000); err == nil {
			assert.LessOrEqual(t, len(decoded), max(len(body), 1000))
		}
	})
}
