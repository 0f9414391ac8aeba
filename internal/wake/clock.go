package wake

import "time"

// Clock is the system's, or the virtual one of bustest.
type Clock interface {
	Now() time.Time
	// CallAt calls f at a time, unless stop is called first. f must not block.
	CallAt(at time.Time, f func()) (stop func() bool)
}

// SystemClock is the [Clock] of package time.
type SystemClock struct{}

// Now implements [Clock].
func (SystemClock) Now() time.Time { return time.Now() }

// CallAt implements [Clock].
func (SystemClock) CallAt(at time.Time, f func()) func() bool {
	return time.AfterFunc(time.Until(at), f).Stop
}
