// Package retry decides what follows an attempt to handle a message. It does no I/O and never sleeps.
//
//	retry.Policy{
//		retry.If(postgres.IsTransient).Cooldown(200*time.Millisecond, time.Second),
//		retry.Is(ErrUnknownBook).DeadLetter(),
//	}
package retry

import (
	"errors"
	"fmt"
	"time"
)

// Action is what happens to a message after an attempt.
type Action int

// A [Decision] holds one of the first three actions, and an [Outcome] any.
const (
	DeadLetter  Action = iota // moves it to the dead letters
	Retry                     // attempts it again after a cooldown
	Discard                   // records it as processed, without effects
	Handled                   // records it as processed
	Duplicate                 // acks it, because it was processed before
	Defer                     // attempts it again soon, and uses no attempt
	Release                   // leaves it for another process
	Snoozed                   // attempts it again after the delay that its handler asked for, and uses no attempt
	FailedTrial               // attempts it again when the circuit breaker allows, and uses no attempt
)

// Decision is a policy's answer to one failure.
type Decision struct {
	Action Action
	Delay  time.Duration // the cooldown before a Retry
}

// Policy is a list of rules. The first that matches an error decides. An error that matches none is retried after
// 200 ms, 1 s, 5 s, 15 s, 30 s, 1 min, 2 min and 5 min, each plus up to 10% of jitter, and is then dead-lettered.
type Policy []Rule

var defaultRule = addJitter(Any().Cooldown(200*time.Millisecond, time.Second, 5*time.Second, 15*time.Second, 30*time.Second, time.Minute, 2*time.Minute, 5*time.Minute))

// Decide returns what follows err, if it is the attempt-th error of a message that its rule matches. Each rule counts
// its own matches, from 1, so one kind of error cannot use up the retries of another.
func (p Policy) Decide(err error, attempt int) Decision {
	rule, _ := p.findRule(err)
	return rule.decide(err, attempt)
}

// findRule gives the default rule the index len(p).
func (p Policy) findRule(err error) (rule Rule, index int) {
	for i, rule := range p {
		if rule.matches(err) {
			return rule, i
		}
	}
	return defaultRule, len(p)
}

// Check returns the configuration errors in the policy's rules.
func (p Policy) Check() error {
	var errs []error
	for i, rule := range p {
		switch {
		case rule.validationErr != nil:
			errs = append(errs, fmt.Errorf("retry rule %d: %w", i+1, rule.validationErr))
		case rule.matches == nil:
			errs = append(errs, fmt.Errorf("retry rule %d has no condition", i+1))
		}
	}
	return errors.Join(errs...)
}

// WaitsLongerThan reports whether the longest first cooldown, the longest second one and so on add up to more than
// limit. Delays taken from errors are not known in advance, and count as nothing.
func (p Policy) WaitsLongerThan(limit time.Duration) bool {
	for attempt := 1; ; attempt++ {
		var maxDelay time.Duration
		more := false
		for _, rule := range p {
			if attempt <= rule.retries && rule.getMaxDelay != nil {
				maxDelay, more = max(maxDelay, rule.getMaxDelay(attempt)), true
			}
		}
		if !more || maxDelay > limit {
			return more
		}
		limit -= maxDelay
	}
}
