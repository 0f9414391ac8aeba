package retry

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/millbus/millbus/internal/errtree"
)

// Rule pairs a [Condition] with an action.
type Rule struct {
	matches       func(error) bool
	retries       int
	delay         func(err error, attempt int) time.Duration
	getMaxDelay   func(attempt int) time.Duration
	finalAction   Action
	validationErr error
}

// maxDelay keeps a due time within what every store can add up, whatever an error asks for.
const maxDelay = 365 * 24 * time.Hour

func (r Rule) decide(err error, attempt int) Decision {
	if attempt > r.retries {
		return Decision{Action: r.finalAction}
	}
	return Decision{Action: Retry, Delay: min(max(r.delay(err, max(attempt, 1)), 0), maxDelay)}
}

// addJitter keeps messages that failed together from being retried together.
func addJitter(rule Rule) Rule {
	rule.delay = func(_ error, attempt int) time.Duration {
		delay := rule.getMaxDelay(attempt)
		return delay + rand.N(delay/10+1)
	}
	return rule
}

// Condition picks the errors that a rule applies to. Its methods finish the rule.
type Condition struct {
	matches func(error) bool
}

// Is matches errors for which errors.Is(err, target) holds.
func Is(target error) Condition {
	if target == nil {
		return Condition{}
	}
	return If(func(err error) bool { return errors.Is(err, target) })
}

// As matches errors that are, or wrap, an E.
func As[E error]() Condition {
	return If(func(err error) bool {
		_, ok := errors.AsType[E](err)
		return ok
	})
}

// If matches errors for which matches returns true, given the error or any error that it wraps.
func If(matches func(error) bool) Condition {
	if matches == nil {
		return Condition{}
	}
	return Condition{func(err error) bool {
		for _, link := range errtree.All(err) {
			if matches(link) {
				return true
			}
		}
		return false
	}}
}

// Any matches every error.
func Any() Condition {
	return Condition{func(error) bool { return true }}
}

// DeadLetter sends the message to the dead-letter queue at once.
func (c Condition) DeadLetter() Rule { return Rule{matches: c.matches, finalAction: DeadLetter} }

// Discard drops the message, and logs that it did.
func (c Condition) Discard() Rule { return Rule{matches: c.matches, finalAction: Discard} }

// Cooldown runs the handler again after each delay in order, and then dead-letters the message.
func (c Condition) Cooldown(delays ...time.Duration) Rule {
	delays = slices.Clone(delays)
	getDelay := func(attempt int) time.Duration { return delays[attempt-1] }
	rule := Rule{matches: c.matches, retries: len(delays), getMaxDelay: getDelay}
	rule.delay = func(_ error, attempt int) time.Duration { return getDelay(attempt) }
	if len(delays) == 0 || slices.Min(delays) < 0 {
		rule.validationErr = fmt.Errorf("Cooldown needs at least one delay, and none below zero, got %v", delays)
	}
	return rule
}

// Backoff runs the handler again up to retries times, and then dead-letters the message. The delay
// starts at first and doubles up to longest. Jitter shortens each delay by up to a quarter.
func (c Condition) Backoff(retries int, first, longest time.Duration) Rule {
	getDelay := func(attempt int) time.Duration {
		return time.Duration(min(math.Ldexp(float64(first), attempt-1), float64(min(longest, maxDelay))))
	}
	rule := Rule{matches: c.matches, retries: retries, getMaxDelay: getDelay}
	rule.delay = func(_ error, attempt int) time.Duration { return getDelay(attempt) - rand.N(getDelay(attempt)/4+1) }
	if retries < 1 || first <= 0 || longest < first {
		rule.validationErr = fmt.Errorf("Backoff needs at least one retry, and 0 < first <= longest, got retries %d, first %v and longest %v", retries, first, longest)
	}
	return rule
}

// After matches errors that are, or wrap, an E, and takes the cooldown from the error, as from an HTTP
// Retry-After header. It runs the handler again up to retries times, and then dead-letters the message.
func After[E error](retries int, delay func(E) time.Duration) Rule {
	rule := Rule{matches: As[E]().matches, retries: retries}
	rule.delay = func(err error, _ int) time.Duration {
		cause, _ := errors.AsType[E](err)
		return delay(cause)
	}
	if retries < 1 || delay == nil {
		rule.validationErr = errors.New("After needs at least one retry, and a function")
	}
	return rule
}
