package payments

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/millbus/millbus/examples/bookstore/contracts"
)

var (
	errDeclined = errors.New("the card was declined")
	errRejected = errors.New("the gateway rejected the request")
)

const slowCaptureDelay = 5 * time.Second

// gateway stands for a payment provider's client. A real provider has one effect for each idempotency key.
type gateway struct{}

func (gateway) capture(ctx context.Context, idempotencyKey string, charge contracts.ChargeCard) error {
	switch charge.Card {
	case contracts.CardOK:
		return nil
	case contracts.CardDeclined:
		return errDeclined
	case contracts.CardSlow:
		select {
		case <-time.After(slowCaptureDelay):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return fmt.Errorf("%w %s", errRejected, idempotencyKey)
}

func (gateway) refund(ctx context.Context, _ string) error { return ctx.Err() }
