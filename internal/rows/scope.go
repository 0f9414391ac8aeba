package rows

import (
	"crypto/sha256"
	"fmt"
	"maps"

	"github.com/millbus/millbus/contracts"
)

// maxScopedPrefixBytes keeps a scoped id within a name's length.
const maxScopedPrefixBytes = 200

// ScopeID returns a key that stands for an id within some scopes, such as a tenant. It begins with [GetScopedPrefix], so
// that ids which sort by time keep an index compact.
func ScopeID(id string, scopes ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q", id, scopes))
	return GetScopedPrefix(id) + string(sum[:16])
}

// GetScopedPrefix returns what an id's keys begin with in every scope.
func GetScopedPrefix(id string) string { return id[:min(len(id), maxScopedPrefixBytes)] + "\x00" }

// ScopeKey returns an envelope's ordering key within its tenant.
func ScopeKey(e contracts.Envelope) string {
	return ScopeID(e.Headers[contracts.HeaderGroupID], e.Tenant())
}

// headerUnscopedID holds a message's id while the column message_id has a scoped one.
const headerUnscopedID = "millbus-id"

// WithScopedID returns e as a table stores it whose rows are found by id within a tenant.
func WithScopedID(e contracts.Envelope) contracts.Envelope {
	e.Headers = maps.Clone(e.Headers)
	e.Headers[headerUnscopedID], e.ID = e.ID, ScopeID(e.ID, e.Tenant())
	return e
}

// RestoreID reverses [WithScopedID] in place, and leaves any other envelope unchanged.
func RestoreID(e *contracts.Envelope) {
	if id, isSet := e.Headers[headerUnscopedID]; isSet && e.ID == ScopeID(id, e.Tenant()) {
		e.ID = id
		delete(e.Headers, headerUnscopedID)
	}
}
