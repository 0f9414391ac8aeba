package handler

import (
	"context"
	"fmt"
)

// ErrTimeout is in the error of an attempt that exceeded its listener's timeout. It is also a
// [context.DeadlineExceeded].
var ErrTimeout error = timeoutError{}

type timeoutError struct{}

func (timeoutError) Error() string         { return "the handler timed out" }
func (timeoutError) ExceptionType() string { return "millbus.Timeout" }
func (timeoutError) Unwrap() error         { return context.DeadlineExceeded }

// PanicError is a panic in a handler or in middleware. Retry rules see it as they see any error.
type PanicError struct {
	Value any
	Stack string
}

func (e *PanicError) Error() string { return fmt.Sprint("panic: ", e.Value) }

// Unwrap returns the panic's value, if that is an error.
func (e *PanicError) Unwrap() error {
	err, _ := e.Value.(error)
	return err
}

// ExceptionType names the error in a dead letter.
func (*PanicError) ExceptionType() string { return "millbus.Panic" }
