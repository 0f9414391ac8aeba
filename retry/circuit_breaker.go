package retry

import (
	"cmp"
	"fmt"
	"time"
)

// CircuitBreaker stops a listener's attempts while a dependency is down, so that its messages keep their retries. Each
// process has its own. The zero value is none.
type CircuitBreaker struct {
	// ConsecutiveFailures is how many different messages must fail, with no success in between, to open the breaker.
	// An error that a rule dead-letters or discards does not count, and neither does a [Snooze].
	ConsecutiveFailures int
	// OpenFor is the time between trials. A trial is one attempt at one message, and closes the breaker if it succeeds.
	// Default 30 s.
	OpenFor time.Duration
	// TrialPeriod is how long after its first failed trial a message's trials use no attempt. Bad messages alone look
	// like an outage, and would otherwise never be dead-lettered. Default 1 hour.
	TrialPeriod time.Duration
}

// WithDefaults returns the settings with each zero duration replaced by its default.
func (b CircuitBreaker) WithDefaults() CircuitBreaker {
	b.OpenFor, b.TrialPeriod = cmp.Or(b.OpenFor, 30*time.Second), cmp.Or(b.TrialPeriod, time.Hour)
	return b
}

// Check returns the configuration error in the settings, if any.
func (b CircuitBreaker) Check() error {
	if b != (CircuitBreaker{}) && (b.ConsecutiveFailures < 1 || b.OpenFor < 0 || b.TrialPeriod < 0) {
		return fmt.Errorf("CircuitBreaker is %+v, and needs a ConsecutiveFailures of at least 1 and no negative duration", b)
	}
	return nil
}
