// Package history records what happens to each message of a service that has a history, and reads it back by
// correlation id.
package history

import (
	"fmt"
	"strings"
	"time"

	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/text"
)

// Kind is what happened: one of these constants, or an outcome of package telemetry.
type Kind string

// The kinds that have no counter.
const (
	Published   Kind = "published"
	Requested   Kind = "requested"
	Interrupted Kind = "interrupted"
	FailedTrial Kind = "failed_trial"
)

// Event is one publish, or one attempt with its outcome. Its times are by the clock of the process that recorded it.
type Event struct {
	Kind        Kind      `json:"kind"`
	Service     string    `json:"service,omitempty"`
	MessageID   string    `json:"message_id"`
	IDScope     string    `json:"id_scope,omitempty"`
	Type        string    `json:"type"`
	Tenant      string    `json:"tenant,omitempty"`
	CausationID string    `json:"causation_id,omitempty"`
	StartedAt   time.Time `json:"started_at"`
	// EndedAt is zero unless a handler ran or a request was awaited.
	EndedAt time.Time `json:"ended_at,omitzero"`
	// DueAt is when a scheduled message is sent, or when the next attempt may begin.
	DueAt time.Time `json:"due_at,omitzero"`

	// Destination is the exchange or the queue of a publish.
	Destination string `json:"destination,omitempty"`

	// The rest describes a delivery. Source is the service that sent it.
	Source    string    `json:"source,omitempty"`
	Listener  string    `json:"listener,omitempty"`
	Attempt   int       `json:"attempt,omitempty"`
	ErrorType string    `json:"error_type,omitempty"`
	Error     string    `json:"error,omitempty"`
	Saga      *SagaStep `json:"saga,omitempty"`
}

// SagaStep is what a committed attempt did to a saga instance.
type SagaStep struct {
	Name string `json:"name"`
	ID   string `json:"id"`
	// Step is a phrase such as "started" or "timed out and completed".
	Step string `json:"step"`
	// CancelledIDs are those of the timeouts that it cancelled.
	CancelledIDs []string `json:"cancelled_ids,omitempty"`
}

// FormatKind returns the kind in words.
func (e Event) FormatKind() string {
	switch kind := telemetry.Outcome(e.Kind); kind {
	case telemetry.Retried:
		return "failed"
	case telemetry.Duplicate:
		return "duplicate"
	case telemetry.DeadLettered:
		return "dead-lettered"
	default:
		return strings.ReplaceAll(string(kind), "_", " ")
	}
}

// FormatDetails returns where the event happened and what followed, without its error.
func (e Event) FormatDetails() string {
	details := []string{"on " + e.Listener}
	if e.Listener == "" {
		details[0] = "to " + e.Destination
	}
	if e.Attempt > 1 || e.Attempt == 1 && e.Error != "" {
		details = append(details, fmt.Sprint("attempt ", e.Attempt))
	}
	if e.Saga != nil {
		details = append(details, fmt.Sprintf("saga %s %s", e.Saga.Name, e.Saga.Step))
	}
	if !e.DueAt.IsZero() {
		details = append(details, "due after "+text.FormatPreciseDuration(e.DueAt.Sub(e.StartedAt)-e.GetDuration()))
	}
	return strings.Join(details, ", ")
}

// GetDuration returns 0 for an event that has no end.
func (e Event) GetDuration() time.Duration {
	if e.EndedAt.IsZero() {
		return 0
	}
	return e.EndedAt.Sub(e.StartedAt)
}
