package consumer

import (
	"context"
	"errors"
	"time"

	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/flow"
)

// deliveryStore holds a listener's messages between attempts: in the inbox, or in memory. A method that reports false
// has found another row with the message's id.
type deliveryStore interface {
	// lease stores d for the duration of an attempt. The inbox then acks the broker's delivery.
	lease(ctx context.Context, d *delivery) (bool, error)
	// beginAttempt returns the context and the transactor for an attempt, and a function to call after it.
	beginAttempt(ctx context.Context, batch []*delivery) (_ context.Context, _ executor.Transactor, end func())
	// park stores d for another attempt. The inbox then acks the broker's delivery, and memory keeps it unacked.
	park(ctx context.Context, d *delivery, delay time.Duration) (bool, error)
	// parkForFlowControl is park for a message that flow control does not allow yet. A delay of 0 lasts until it may.
	parkForFlowControl(ctx context.Context, d *delivery, delay time.Duration) (bool, error)
	// notifyGateChanged must not block.
	notifyGateChanged(flow.State)
	// markProcessed records that d needs no further attempt.
	markProcessed(ctx context.Context, d *delivery) (bool, error)
	// deadLetter makes a dead letter durable, and removes d.
	deadLetter(ctx context.Context, d *delivery, letter deadletter.Letter) (bool, error)
	// isOutage reports whether an unavailable server explains a failure.
	isOutage(ctx context.Context, failure error) bool
}

// errNotStorable is returned by lease, park and parkForFlowControl.
var errNotStorable = errors.New("the message cannot be stored for another attempt")
