package deadletter

import (
	"cmp"
	"crypto/sha256"
	"strings"
	"uuid"

	"github.com/millbus/millbus/contracts"
)

// isWrittenByWolverine reports whether a Wolverine listener wrote the failure headers. Millbus's letters keep the
// protocol header of a message from Wolverine, so the stack decides: .NET indents each frame or has none, and
// Millbus always writes a stack that starts with a Go type or a goroutine.
func (l Letter) isWrittenByWolverine() bool {
	return l.Headers[contracts.HeaderWolverineVersion] != "" && l.IsDeadLetter() && (l.Stack == "" || strings.HasPrefix(l.Stack, "   "))
}

// withNewID returns message under an id that a Wolverine durable inbox has not seen. That inbox remembers a
// dead-lettered id for a time that only its own settings give, and drops a replay as a duplicate. The new id is
// a hash of the old one, so a repeated replay is still a duplicate.
func withNewID(message contracts.Envelope) contracts.Envelope {
	message.Headers[contracts.HeaderOriginalID] = cmp.Or(message.Headers[contracts.HeaderOriginalID], message.ID)
	sum := sha256.Sum256([]byte(message.ID))
	id := uuid.UUID(sum[:16])
	id[6] = id[6]&0x0f | 0x80 // version 8, for custom formats
	id[8] = id[8]&0x3f | 0x80 // the RFC 9562 variant
	message.ID = id.String()
	return message
}
