package retry

import (
	"errors"
	"maps"
	"time"
)

// TxState is what became of the transaction that records a message as processed.
type TxState int

// The states of an attempt's last transaction.
const (
	NoTx         TxState = iota // none began
	Committed                   // it committed the handler's effects
	Deduplicated                // it committed, and found that the message had been processed before
	RolledBack                  // the handler, or its writes, made it fail
	Interrupted                 // the database made it fail
	Conflicted                  // one of Millbus's statements conflicted with a concurrent transaction
)

// Result describes one attempt to handle a message.
type Result struct {
	// Err is what the outermost middleware or the handler returned. It need not agree with TxState, since user
	// code can replace or swallow an error.
	Err     error
	TxState TxState
	// TxErr is why the transaction did not commit.
	TxErr         error
	HandlerCalled bool
	// Undeliverable is set if the message could not be decoded for the handler.
	Undeliverable bool
	// Cancelled is set if the bus stopped before the attempt could finish.
	Cancelled bool
	// Outage is set if the server that stores the message was unavailable after the attempt.
	Outage bool
	// Trial is set if the circuit breaker is open, and the message is within its [CircuitBreaker.TrialPeriod].
	Trial bool
}

// Budget is what a message's earlier attempts have used up.
type Budget struct {
	// RuleMatches counts the failures that each rule matched, by the rule's index in the policy.
	RuleMatches map[int]int `json:"rules,omitempty"`
	// Snoozed is the total of the message's snoozes.
	Snoozed time.Duration `json:"snoozed,omitempty"`
}

// Charge returns the budget after an outcome.
func (b Budget) Charge(outcome Outcome) Budget {
	switch outcome.Action {
	case Retry:
		matches := map[int]int{}
		maps.Copy(matches, b.RuleMatches)
		matches[outcome.RuleIndex]++
		b.RuleMatches = matches
	case Snoozed:
		b.Snoozed += outcome.Delay
	default:
	}
	return b
}

// Outcome is what follows an attempt.
type Outcome struct {
	Action Action
	// Delay is the time until the next attempt after Retry or Snoozed.
	Delay time.Duration
	// RuleIndex identifies the rule that chose a Retry.
	RuleIndex int
	// Cause is the error to store and to log, if any.
	Cause error
	// UsesAttempt is set if the message's attempt counter increases.
	UsesAttempt bool
	// Unfinished is set if a Defer counts toward the limit on attempts that never end.
	Unfinished bool
}

var errCancelled = errors.New("the service stopped during the attempt")

// Classify decides what follows an attempt. Only a failure of the handler itself reaches the policy.
func Classify(result Result, policy Policy, used Budget, maxSnooze time.Duration) Outcome {
	switch {
	case result.TxState == Committed:
		return Outcome{Action: Handled}
	case result.TxState == Deduplicated:
		return Outcome{Action: Duplicate}
	case result.Cancelled:
		return Outcome{Action: Release, Cause: errCancelled}
	case result.TxState == Conflicted:
		return Outcome{Action: Defer, Cause: result.TxErr} // the other transaction made progress, so this cannot loop
	case result.TxState == Interrupted:
		// If the database is available and only this handler keeps losing its connection, the limit ends the loop.
		return Outcome{Action: Defer, Cause: result.TxErr, Unfinished: result.HandlerCalled && !result.Outage}
	case result.Err == nil && result.TxState == NoTx:
		return Outcome{Action: Handled}
	case result.Err == nil:
		return Outcome{Action: Discard} // middleware swallowed the error
	case result.Undeliverable:
		return Outcome{Action: DeadLetter, Cause: result.Err}
	case result.Outage:
		return Outcome{Action: Defer, Cause: result.Err}
	}
	if snooze, ok := errors.AsType[*snoozeError](result.Err); ok {
		if snooze.delay > maxSnooze-used.Snoozed {
			return Outcome{Action: DeadLetter, Cause: &snoozeLimitError{maxSnooze, result.Err}, UsesAttempt: true}
		}
		return Outcome{Action: Snoozed, Delay: snooze.delay, Cause: result.Err}
	}
	rule, index := policy.findRule(result.Err)
	if result.Trial && rule.retries > 0 {
		return Outcome{Action: FailedTrial, Cause: result.Err}
	}
	decision := rule.decide(result.Err, used.RuleMatches[index]+1)
	return Outcome{Action: decision.Action, Delay: decision.Delay, RuleIndex: index, Cause: result.Err, UsesAttempt: true}
}

// DependsOnOutage reports whether Outage can change the outcome. Finding it out costs a round trip.
func (r Result) DependsOnOutage() bool {
	if r.Cancelled {
		return false
	}
	switch r.TxState {
	case Interrupted:
		return r.HandlerCalled
	case NoTx, RolledBack:
		return r.Err != nil && !r.Undeliverable
	default:
		return false
	}
}
