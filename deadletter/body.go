package deadletter

import (
	"context"
	"slices"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/transform"
)

const (
	// maxOpenedBytes is above the default limit, since a service may have raised it.
	maxOpenedBytes = 4 * contracts.DefaultMaxBodyBytes
	openTimeout    = 5 * time.Second
)

// OpenBody returns a body for an operator to read: decompressed, and decrypted if transforms have its key. After a
// failure it returns the body as it is stored, or nil and false if that is encrypted.
func OpenBody(e contracts.Envelope, transforms transform.Chain) (body []byte, isReadable bool) {
	if e.Headers[contracts.HeaderContentEncoding] == "" {
		return e.Body, true
	}
	ctx, cancel := context.WithTimeout(context.Background(), openTimeout)
	defer cancel()
	if body, err := transforms.Decode(ctx, e, maxOpenedBytes); err == nil {
		return body, true
	}
	if slices.Contains(transform.ListEncodings(e), transform.Encryption{}.Encoding()) {
		return nil, false
	}
	return e.Body, true
}
