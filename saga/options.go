package saga

import (
	"errors"
	"fmt"
	"math"
	"time"
)

// Option changes a saga's defaults.
type Option func(*settings)

type settings struct {
	startTimeout, retention time.Duration
	version                 int
	upgrade                 func(fromVersion int, state []byte) ([]byte, error)
}

// StartTimeout is how long a message waits for its instance to start, before it is dead-lettered. Default 1 hour.
func StartTimeout(timeout time.Duration) Option {
	return func(s *settings) { s.startTimeout = timeout }
}

// Retention is how long a completed instance is kept for late messages. Default 30 days.
func Retention(retention time.Duration) Option { return func(s *settings) { s.retention = retention } }

// Version is that of the state's type, and is 1 by default. upgrade converts JSON from one version to the next, and is
// called for each step from an instance's version on. A replica leaves an instance of a later version to the others.
func Version(version int, upgrade func(fromVersion int, state []byte) ([]byte, error)) Option {
	return func(s *settings) { s.version, s.upgrade = version, upgrade }
}

func newSettings(options []Option) settings {
	s := settings{startTimeout: time.Hour, retention: 30 * 24 * time.Hour, version: 1}
	for _, option := range options {
		option(&s)
	}
	return s
}

func (s settings) validate() error {
	var errs []error
	if s.startTimeout <= 0 || s.retention <= 0 {
		errs = append(errs, fmt.Errorf("StartTimeout is %v and Retention is %v, and both must be above 0", s.startTimeout, s.retention))
	}
	if s.version < 1 || s.version > math.MaxInt32 || s.version > 1 && s.upgrade == nil {
		errs = append(errs, fmt.Errorf("Version is %d, and must be 1, or higher with an upgrade function", s.version))
	}
	return errors.Join(errs...)
}
