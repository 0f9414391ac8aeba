package admin

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/heartbeat"
	"github.com/millbus/millbus/internal/text"
)

type (
	// Pause describes a paused listener: its Reason, PausedAt, and EndsAt, which is zero if it lasts until a resume.
	Pause = flow.Pause
	// OpenBreaker describes a circuit breaker that is open in one replica: OpenedAt, FailureCount, and the ErrorType
	// and Error of the last failure.
	OpenBreaker = flow.OpenBreaker
)

var errNoControl = errors.New("a listener can be paused only through its service's database, or from its own process")

// SetLocalControl connects the listener to the bus of this process. Programs do not call it.
func (l *Listener) SetLocalControl(control flow.Control, gate *flow.Gate) {
	l.control, l.gate = control, gate
}

// Pause stops the listener's attempts on every replica within 2 s, and replaces any earlier pause. Attempts in progress
// finish. The pause survives restarts, and lasts for duration, or if that is 0 until [Listener.Resume].
func (l *Listener) Pause(ctx context.Context, reason string, duration time.Duration) error {
	if l.control == nil {
		return errNoControl
	}
	if err := flow.ValidatePause(reason, duration); err != nil {
		return err
	}
	return l.control.Pause(ctx, text.Truncate(reason, math.MaxInt), duration)
}

// Resume ends a pause, and reports whether there was one.
func (l *Listener) Resume(ctx context.Context) (wasPaused bool, err error) {
	if l.control == nil {
		return false, errNoControl
	}
	return l.control.Resume(ctx)
}

// flowStates holds a service's pauses and open circuit breakers, by listener.
type flowStates struct {
	pauses   map[string]*Pause
	breakers map[string][]OpenBreaker
}

func (s *Service) readFlowStates(ctx context.Context) (states flowStates, err error) {
	if s.db != nil {
		if states.pauses, err = (&flow.PauseTable{DB: s.db, Service: s.Name}).Read(ctx); err != nil {
			return states, err
		}
		states.breakers, err = heartbeat.ReadOpenBreakers(ctx, s.db, s.Name)
		return states, err
	}
	states = flowStates{map[string]*Pause{}, map[string][]OpenBreaker{}}
	for _, l := range s.Listeners {
		if l.gate == nil {
			continue
		}
		state := l.gate.GetState()
		states.pauses[l.Queue] = state.Pause
		if state.Breaker != nil {
			states.breakers[l.Queue] = []OpenBreaker{*state.Breaker}
		}
	}
	return states, nil
}

// FormatState returns "paused", "breaker open", "no consumer", "stopped", or else "".
func (l ListenerStatus) FormatState() string {
	switch {
	case l.Pause != nil:
		return "paused"
	case len(l.OpenBreakers) > 0:
		return "breaker open"
	case l.isUnconsumed():
		return "no consumer"
	case l.isStopped():
		return "stopped"
	}
	return ""
}

func (l ListenerStatus) listFlowProblems() (problems []string) {
	if l.Pause != nil {
		problems = append(problems, l.Pause.FormatProblem(l.Queue))
	}
	if len(l.OpenBreakers) > 0 {
		first := l.OpenBreakers[0]
		problems = append(problems, fmt.Sprintf("%s in %s; the last error was: %s", first.FormatProblem(l.Queue), text.Count(len(l.OpenBreakers), "replica"), first.Error))
	}
	return problems
}
