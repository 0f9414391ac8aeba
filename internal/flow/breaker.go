package flow

import (
	"fmt"
	"time"

	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/retry"
)

// OpenBreaker describes a circuit breaker that is open.
type OpenBreaker struct {
	OpenedAt     time.Time `json:"opened_at"`
	FailureCount int       `json:"failure_count"`
	// ErrorType and Error describe the last failure.
	ErrorType string `json:"error_type"`
	Error     string `json:"error"`
}

// FormatProblem returns a sentence, with no error text, about the breaker of the listener on queue.
func (b OpenBreaker) FormatProblem(queue string) string {
	return fmt.Sprintf("the circuit breaker of the listener on %s is open after %s", queue, text.Count(b.FailureCount, "consecutive failure"))
}

// breakerState is guarded by its gate's lock.
type breakerState struct {
	retry.CircuitBreaker
	failedIDs   map[string]bool // since the last success
	nextTrialAt time.Time
}

// HasBreaker reports whether the listener has a circuit breaker.
func (g *Gate) HasBreaker() bool { return g.breaker.ConsecutiveFailures > 0 }

// GetBreakerSettings returns them with their defaults.
func (g *Gate) GetBreakerSettings() retry.CircuitBreaker { return g.breaker.CircuitBreaker }

// RecordSuccess ends a run of failures. Only a trial closes the breaker, since any other attempt began before it opened.
func (g *Gate) RecordSuccess(isTrial bool) {
	g.update(func(s *State) {
		clear(g.breaker.failedIDs)
		if isTrial {
			s.Breaker, s.HasBacklog = nil, false
		}
	})
}

// RecordFailure counts a message's failure, and postpones the next trial.
func (g *Gate) RecordFailure(messageID, errorType, errorText string) {
	g.update(func(s *State) {
		b, now := &g.breaker, g.clock.Now()
		b.nextTrialAt = now.Add(b.OpenFor)
		openedAt := now.UTC()
		if s.Breaker != nil {
			openedAt = s.Breaker.OpenedAt
		} else {
			b.failedIDs[messageID] = true
			if len(b.failedIDs) < b.ConsecutiveFailures {
				return
			}
		}
		s.Breaker = &OpenBreaker{openedAt, b.ConsecutiveFailures, errorType, errorText}
	})
}

// PostponeTrial follows a trial that showed neither a success nor a failure.
func (g *Gate) PostponeTrial() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.breaker.nextTrialAt = g.clock.Now().Add(g.breaker.OpenFor)
}

// GetNextTrialTime returns when an open breaker admits its next trial.
func (g *Gate) GetNextTrialTime() time.Time {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.breaker.nextTrialAt
}
