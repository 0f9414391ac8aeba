package executor

// UndeliverableError means that a message cannot reach a handler. It is dead-lettered at once, whatever
// the retry rules say.
type UndeliverableError struct {
	Kind  string // such as "BadBody" or "NoHandler"
	Cause error
}

func (e *UndeliverableError) Error() string { return e.Cause.Error() }

// Unwrap returns the cause.
func (e *UndeliverableError) Unwrap() error { return e.Cause }

// ExceptionType names the error in a dead letter.
func (e *UndeliverableError) ExceptionType() string { return "millbus." + e.Kind }

// Reject returns an error with which one of Millbus's own handlers makes its message undeliverable. A user's handler
// cannot, even if it returns the [UndeliverableError] of some other message.
func Reject(kind string, cause error) error { return rejection{&UndeliverableError{kind, cause}} }

type rejection struct{ *UndeliverableError }
