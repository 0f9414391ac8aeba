package outboxdb

import (
	"sync"
	"time"
)

// When one queue behind an exchange rejects a message, the others have a copy, and get another on each resend. So
// resends to such a destination back off, from heldRetryInterval to maxResendDelay. A held row's lease_end is the
// earliest time for its resend.
const maxResendDelay = 2 * time.Minute

// resendBackoff holds the current delay of each destination that rejects messages.
type resendBackoff struct {
	mu     sync.Mutex
	delays map[string]time.Duration
}

// getDelay returns a destination's delay, which doubles when a resend has been rejected too.
func (b *resendBackoff) getDelay(destination string, wasResend bool) time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.delays == nil {
		b.delays = map[string]time.Duration{}
	}
	delay := b.delays[destination]
	if wasResend {
		delay = min(2*delay, maxResendDelay)
	}
	b.delays[destination] = max(delay, heldRetryInterval)
	return b.delays[destination]
}

// reset reports whether the destination had been rejecting messages.
func (b *resendBackoff) reset(destination string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	_, wasRejecting := b.delays[destination]
	delete(b.delays, destination)
	return wasRejecting
}
