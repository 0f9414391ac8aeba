package deadletter

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/millbus/millbus/contracts"
)

// Fingerprint is a hash of a message's id, headers and body. It distinguishes messages that share an id.
type Fingerprint string

// Fingerprint returns the value that selects this letter in [Selection.Fingerprints].
func (l Letter) Fingerprint() Fingerprint {
	hash := sha256.New()
	fmt.Fprintf(hash, "%q%q", l.ID, l.Type())
	for _, key := range slices.Sorted(maps.Keys(l.Headers)) {
		// Reading a letter can change the headers that the broker or its transport writes.
		if key != contracts.HeaderName && !contracts.IsBrokerHeader(strings.TrimPrefix(key, "original-")) {
			fmt.Fprintf(hash, "%d:%s%d:%s", len(key), key, len(l.Headers[key]), l.Headers[key])
		}
	}
	fmt.Fprintf(hash, ";%s", l.Body)
	return Fingerprint(fmt.Sprintf("%.8x", hash.Sum(nil)))
}
