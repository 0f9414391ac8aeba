package retry

import (
	"fmt"
	"time"
)

// minSnooze keeps a delay of zero from becoming a busy loop that never reaches the listener's limit.
const minSnooze = 100 * time.Millisecond

// Snooze returns an error that has the message handled again after delay, as for an HTTP Retry-After header. It uses
// no attempt, and no rule sees it. A message whose snoozes would total more than its listener's MaxSnooze is
// dead-lettered with cause, which may be nil.
func Snooze(delay time.Duration, cause error) error {
	return &snoozeError{min(max(delay, minSnooze), maxDelay), cause}
}

type snoozeError struct {
	delay time.Duration
	cause error
}

func (e *snoozeError) Error() string {
	if e.cause == nil {
		return fmt.Sprint("snoozed for ", e.delay)
	}
	return fmt.Sprintf("snoozed for %v: %v", e.delay, e.cause)
}

func (e *snoozeError) Unwrap() error { return e.cause }

type snoozeLimitError struct {
	limit time.Duration
	last  error
}

func (e *snoozeLimitError) Error() string {
	return fmt.Sprintf("its snoozes would total more than %v; the last was: %v", e.limit, e.last)
}

func (e *snoozeLimitError) Unwrap() error { return e.last }

func (*snoozeLimitError) ExceptionType() string { return "millbus.SnoozeLimit" }
