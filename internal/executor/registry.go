package executor

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/retry"
)

// pingType is what Wolverine sends to check that a queue exists.
const pingType = "wolverine-ping"

// Mode is how a handler uses transactions.
type Mode int

// The modes of bus.Handle, bus.HandleBatch and bus.HandleNoTx.
const (
	InTransaction Mode = iota
	InBatches
	WithoutTransaction
)

// Role is what a handler does besides calling the user's function.
type Role int

// The roles of a plain handler, of bus.HandleRequest and of a saga's handlers.
const (
	Plain Role = iota
	Replies
	RunsSaga
)

// Registration is a handler and its settings.
type Registration struct {
	Invoker
	Mode     Mode
	CallSite string
	// Names are the wire name and its aliases.
	Names []string
	// Policy holds the handler's, the listener's and the bus's rules.
	Policy retry.Policy
	// DeadLetterHook is nil if there is none.
	DeadLetterHook *Invoker
	Metrics        *telemetry.HandlerMetrics
	// Role is set for a handler that Millbus has wrapped.
	Role Role
}

// Registry finds one listener's handler by wire name.
type Registry struct {
	Ignore        []string // wire names to ignore
	IgnoreUnknown bool     // ignore every type that has no handler
	RequireTenant bool
	MaxBodyBytes  int

	byName map[string]*Registration
}

// Add registers a handler under each of its names.
func (r *Registry) Add(registration *Registration) error {
	if r.byName == nil {
		r.byName = map[string]*Registration{}
	}
	var errs []error
	for _, name := range registration.Names {
		switch first := r.byName[name]; {
		case first != nil:
			errs = append(errs, fmt.Errorf("two handlers for %s, registered at %s and at %s", name, first.CallSite, registration.CallSite))
		case slices.Contains(r.Ignore, name):
			errs = append(errs, fmt.Errorf("%s is ignored, but has a handler registered at %s", name, registration.CallSite))
		default:
			r.byName[name] = registration
		}
	}
	return errors.Join(errs...)
}

// All yields each handler once for each of its names.
func (r *Registry) All() iter.Seq[*Registration] { return maps.Values(r.byName) }

// ListNames returns the wire names that have a handler, sorted.
func (r *Registry) ListNames() []string { return slices.Sorted(maps.Keys(r.byName)) }

// IsIgnored reports whether a delivery of this type is acked without a handler, whatever other replicas handle.
func (r *Registry) IsIgnored(name string) bool {
	return r.byName[name] == nil && (name == pingType || slices.Contains(r.Ignore, name))
}

// IsKnown reports whether a type has a handler, or is ignored by name.
func (r *Registry) IsKnown(name string) bool { return r.byName[name] != nil || r.IsIgnored(name) }

// IsUnknown reports whether a type is named, but has no handler.
func (r *Registry) IsUnknown(name string) bool { return name != "" && r.byName[name] == nil }

// Lookup returns the handler for a message, or an [*UndeliverableError].
func (r *Registry) Lookup(e contracts.Envelope) (*Registration, error) {
	name := e.Type()
	if name == "" {
		return nil, &UndeliverableError{"MissingType", errors.New("the message has no type; for a plain client's, set Listener.DefaultType or Listener.Map")}
	}
	registration := r.byName[name]
	if registration == nil {
		return nil, &UndeliverableError{"NoHandler", fmt.Errorf("no handler for type %.255q", name)}
	}
	if err := e.ValidateBody(r.MaxBodyBytes); err != nil {
		return nil, &UndeliverableError{"TooLarge", err}
	}
	if r.RequireTenant && e.Tenant() == "" {
		return nil, &UndeliverableError{"MissingTenant", errors.New("the message has no tenant-id header, and Listener.RequireTenant is set")}
	}
	return registration, nil
}
