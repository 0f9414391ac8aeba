// Package testhook is what bustest may see of a bus and of the local transport, and users may not.
package testhook

import (
	"context"
	"reflect"
	"time"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/foreign"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

// Kit is a client that a test drives.
type Kit interface {
	wake.Clock
	// GetAdvance returns how far the test has advanced the clock.
	GetAdvance() time.Duration
	// Attach is called as a bus starts.
	Attach(Bus)
	// Hold keeps an unacked message in memory for delay, or if isCooldown is set until the test skips that.
	Hold(queue string, delay time.Duration, isCooldown bool, resume func())
}

// Bus is a running bus.
type Bus struct {
	*admin.Service
	Reader *foreign.Reader
	NameOf func(reflect.Type) (string, error)
	// NewEnvelope returns a message as Publish would with a []bus.PublishOption, and the queues that handle it.
	NewEnvelope func(ctx context.Context, msg, options any) (contracts.Envelope, []string, error)
	// Request is the bus's Request to a queue, with a []bus.PublishOption.
	Request func(ctx context.Context, queue string, msg, options any, decoder executor.Decoder) (any, error)
	// ListDestinations returns where Publish would send a message, or nil if the bus has no route for it.
	ListDestinations func(msg, options any) []transport.Destination
	// Refresh has the relay and the listeners read their tables now.
	Refresh func(context.Context) error
	// RenewHeartbeat follows an advance of the clock.
	RenewHeartbeat func(context.Context) error
	// IsRunning is false once the bus has been stopped.
	IsRunning func() bool
	// HasHandler reports whether the bus is running, and handles a type on a queue.
	HasHandler func(queue, messageType string) bool
	// ListActivities returns one for each listener.
	ListActivities func() []Activity
}

// Activity says whether a listener's messages can advance before the clock does.
type Activity struct {
	// TaskCount increases whenever a worker becomes active.
	TaskCount int64
	// IsBlocked is set if no worker is active, and a pause, a circuit breaker or a rate limit keeps it so.
	IsBlocked bool
	// BlockedUntil is zero if only a resume can end that.
	BlockedUntil time.Time
}

// Counter is a client that can count a queue's messages, those that are delivered and unsettled too.
type Counter interface {
	Unsettled(ctx context.Context, queue string) (int, error)
}
