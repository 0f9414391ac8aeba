package ordering

import (
	"context"
	"errors"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/saga"
)

// startCheckout and paymentTimedOut are private to Ordering.
type (
	startCheckout struct {
		Lines  []contracts.OrderLine
		Charge contracts.ChargeCard
	}
	paymentTimedOut struct{}
)

func (startCheckout) MessageType() string   { return "Bookstore.Ordering.StartCheckout" }
func (paymentTimedOut) MessageType() string { return "Bookstore.Ordering.PaymentTimedOut" }

// checkout is an instance of the saga. Its id is the order's, and its state is the command that started it.
type checkout = saga.Instance[startCheckout]

// defineCheckout gives no id function for the results of its own commands, which carry the instance's id in a header.
func (s *Service) defineCheckout(l *bus.TxConsumer[*sqlx.Tx]) {
	steps := saga.New[startCheckout](l, "checkout")
	steps.StartOn(func(m startCheckout) string { return m.Charge.OrderID }, s.reserveStock)
	steps.On(nil, s.chargeCard)
	steps.On(nil, s.rejectOrder)
	steps.On(nil, s.confirmOrder)
	steps.On(nil, func(ctx context.Context, tx *sqlx.Tx, c *checkout, _ contracts.PaymentDeclined) error {
		return s.cancelOrder(ctx, tx, c, statusPaymentDeclined)
	})
	steps.OnTimeout(func(ctx context.Context, tx *sqlx.Tx, c *checkout, _ paymentTimedOut) error {
		return s.cancelOrder(ctx, tx, c, statusPaymentTimedOut)
	})
	steps.OnCompleted(nil, s.refundLatePayment)
	steps.IgnoreLate[contracts.PaymentDeclined]()
}

func (s *Service) reserveStock(ctx context.Context, tx *sqlx.Tx, c *checkout, m startCheckout) error {
	c.State = m
	return s.Publish(ctx, tx, contracts.ReserveStock{OrderID: c.ID, Lines: m.Lines})
}

func (s *Service) chargeCard(ctx context.Context, tx *sqlx.Tx, c *checkout, _ contracts.StockReserved) error {
	c.SetTimeout("payment", s.paymentTimeout, paymentTimedOut{})
	return errors.Join(setStatus(ctx, tx, c.ID, statusStockReserved), s.Publish(ctx, tx, c.State.Charge))
}

func (s *Service) rejectOrder(ctx context.Context, tx *sqlx.Tx, c *checkout, _ contracts.OutOfStock) error {
	c.Complete()
	return setStatus(ctx, tx, c.ID, statusOutOfStock)
}

func (s *Service) confirmOrder(ctx context.Context, tx *sqlx.Tx, c *checkout, _ contracts.PaymentCaptured) error {
	c.Complete()
	return setStatus(ctx, tx, c.ID, statusConfirmed)
}

func (s *Service) cancelOrder(ctx context.Context, tx *sqlx.Tx, c *checkout, status orderStatus) error {
	c.Complete()
	return errors.Join(setStatus(ctx, tx, c.ID, status), s.Publish(ctx, tx, contracts.ReleaseStock{OrderID: c.ID, Lines: c.State.Lines}))
}

// refundLatePayment follows a timeout, since an order is charged once.
func (s *Service) refundLatePayment(ctx context.Context, tx *sqlx.Tx, c *checkout, _ contracts.PaymentCaptured) error {
	return s.Publish(ctx, tx, contracts.RefundPayment{OrderID: c.ID})
}
