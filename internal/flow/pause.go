package flow

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
)

// maxReasonBytes bounds what health, metrics and logs repeat.
const maxReasonBytes = 1000

// Pause describes a paused listener.
type Pause struct {
	Reason   string    `json:"reason"`
	PausedAt time.Time `json:"paused_at"`
	// EndsAt is zero if the pause lasts until a resume.
	EndsAt time.Time `json:"ends_at,omitzero"`
}

// FormatProblem returns a sentence about the pause of the listener on queue.
func (p Pause) FormatProblem(queue string) string {
	end := ""
	if !p.EndsAt.IsZero() {
		end = " until " + p.EndsAt.Format(time.RFC3339)
	}
	return fmt.Sprintf("the listener on %s is paused%s: %s", queue, end, p.Reason)
}

// ValidatePause returns the errors in the arguments of [Control.Pause].
func ValidatePause(reason string, duration time.Duration) error {
	switch {
	case strings.TrimSpace(reason) == "":
		return errors.New("the reason for a pause is empty")
	case len(reason) > maxReasonBytes:
		return fmt.Errorf("the reason for a pause is %d bytes, and the limit is %d", len(reason), maxReasonBytes)
	case duration < 0:
		return fmt.Errorf("the duration of a pause is %v, and must not be negative", duration)
	}
	return nil
}

// Control pauses one listener: in a database for all replicas, or else in one process.
type Control interface {
	// Pause replaces any earlier pause. A duration of 0 lasts until Resume.
	Pause(ctx context.Context, reason string, duration time.Duration) error
	Resume(ctx context.Context) (wasPaused bool, err error)
}

// Pause implements [Control] for a listener without a database.
func (g *Gate) Pause(_ context.Context, reason string, duration time.Duration) error {
	pause := &Pause{Reason: reason, PausedAt: g.clock.Now().UTC()}
	if duration > 0 {
		pause.EndsAt = pause.PausedAt.Add(duration)
	}
	g.update(func(s *State) { s.Pause = pause })
	if duration > 0 {
		g.clock.CallAt(pause.EndsAt, func() {
			g.update(func(s *State) {
				if s.Pause == pause {
					s.Pause = nil
				}
			})
		})
	}
	return nil
}

// Resume implements [Control] for a listener without a database.
func (g *Gate) Resume(context.Context) (wasPaused bool, _ error) {
	g.update(func(s *State) { wasPaused, s.Pause = s.Pause != nil, nil })
	return wasPaused, nil
}
