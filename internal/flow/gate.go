// Package flow decides when a listener's attempts may begin: pauses, the circuit breaker, rate limits, and the limit on
// handlers across replicas.
package flow

import (
	"sync"
	"sync/atomic"

	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/retry"
)

// State says why a listener is not handling messages. Its zero value is a listener that is.
type State struct {
	Pause   *Pause
	Breaker *OpenBreaker
	// HasBacklog is set while prefetched messages that could not run are due in the inbox.
	HasBacklog bool
}

// IsClosed reports whether no ordinary attempt may begin.
func (s State) IsClosed() bool { return s.Pause != nil || s.Breaker != nil }

// SuspendsIntake reports whether further messages should stay with the broker.
func (s State) SuspendsIntake() bool { return s.Pause != nil || s.HasBacklog }

// Gate holds the [State] of one listener in one process.
type Gate struct {
	clock wake.Clock
	state atomic.Pointer[State]

	mu        sync.Mutex
	observers []func(previous, current State)
	breaker   breakerState
}

// NewGate returns an open gate.
func NewGate(clock wake.Clock, breaker retry.CircuitBreaker) *Gate {
	g := &Gate{clock: clock, breaker: breakerState{CircuitBreaker: breaker.WithDefaults(), failedIDs: map[string]bool{}}}
	g.state.Store(&State{})
	return g
}

// GetState takes no lock.
func (g *Gate) GetState() State { return *g.state.Load() }

// Observe calls observer now, as for a change from the zero state, and after each change. It must not block.
func (g *Gate) Observe(observer func(previous, current State)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.observers = append(g.observers, observer)
	observer(State{}, g.GetState())
}

func (g *Gate) update(change func(*State)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	previous := g.GetState()
	current := previous
	change(&current)
	if current == previous {
		return
	}
	g.state.Store(&current)
	for _, observer := range g.observers {
		observer(previous, current)
	}
}

// SetBacklog sets [State.HasBacklog].
func (g *Gate) SetBacklog(hasBacklog bool) {
	g.update(func(s *State) { s.HasBacklog = hasBacklog })
}

// setPause takes nil for none.
func (g *Gate) setPause(pause *Pause) {
	g.update(func(s *State) {
		if pause == nil || s.Pause == nil || *pause != *s.Pause {
			s.Pause = pause
		}
	})
}
