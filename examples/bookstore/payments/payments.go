// Package payments captures and refunds payments through a gateway. It holds no transaction during a call to that.
package payments

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/examples/bookstore/internal/schema"
	"github.com/millbus/millbus/examples/bookstore/internal/web"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
)

const paymentsTable = `payments (
		order_id VARCHAR(36) PRIMARY KEY,
		amount   VARCHAR(30) NOT NULL,
		currency VARCHAR(3) NOT NULL,
		refunded INTEGER NOT NULL
	)`

// Service is the Payments service.
type Service struct {
	*bus.Bus[*sqlx.Tx]
	Commands *bus.TxConsumer[*sqlx.Tx]
	db       *sqlx.DB
	gateway  gateway
}

// New creates the service's table and wires its bus.
func New(ctx context.Context, db *sqlx.DB, broker transport.Transport, config bus.Config) (*Service, error) {
	config.Service, config.History = "payments", 7*24*time.Hour
	b, err := bus.New(dburl.Store(db), broker, config)
	if err != nil {
		return nil, err
	}
	bus.RouteToQueue[contracts.PaymentCaptured](b, contracts.CheckoutQueue)
	bus.RouteToQueue[contracts.PaymentDeclined](b, contracts.CheckoutQueue)

	s := &Service{Bus: b, db: db, Commands: b.Listen(bus.Listener{
		Queue:          contracts.PaymentsQueue,
		Concurrency:    64, // most of them wait for the gateway
		CircuitBreaker: retry.CircuitBreaker{ConsecutiveFailures: 10, OpenFor: 30 * time.Second},
		Retry:          retry.Policy{retry.Is(errRejected).DeadLetter()},
	})}
	bus.HandleNoTx(s.Commands, s.charge)
	bus.HandleNoTx(s.Commands, s.refund)
	return s, schema.Create(ctx, db, []string{paymentsTable}, "", "")
}

func (s *Service) charge(ctx context.Context, m contracts.ChargeCard) error {
	gatewayErr := s.gateway.capture(ctx, handler.DeliveryOf(ctx).ID, m)
	if gatewayErr != nil && !errors.Is(gatewayErr, errDeclined) {
		return gatewayErr
	}
	return s.Finish(ctx, func(ctx context.Context, tx *sqlx.Tx) error {
		if gatewayErr != nil {
			return s.Publish(ctx, tx, contracts.PaymentDeclined{OrderID: m.OrderID})
		}
		_, err := tx.ExecContext(ctx, tx.Rebind("INSERT INTO payments VALUES (?, ?, ?, 0)"), m.OrderID, m.Amount.String(), m.Currency)
		return errors.Join(err, s.Publish(ctx, tx, contracts.PaymentCaptured{OrderID: m.OrderID}))
	})
}

func (s *Service) refund(ctx context.Context, m contracts.RefundPayment) error {
	if err := s.gateway.refund(ctx, handler.DeliveryOf(ctx).ID); err != nil {
		return err
	}
	return s.Finish(ctx, func(ctx context.Context, tx *sqlx.Tx) error {
		_, err := tx.ExecContext(ctx, tx.Rebind("UPDATE payments SET refunded = refunded + 1 WHERE order_id = ?"), m.OrderID)
		return err
	})
}

// Routes adds the service's routes to mux.
func (s *Service) Routes(mux *http.ServeMux) {
	mux.Handle("GET /api/v1/admin/payments", web.Handler(func(r *http.Request) (int, any, error) {
		var capturedCount, refundedCount int
		err := s.db.QueryRowContext(r.Context(), "SELECT COUNT(*), COALESCE(SUM(refunded), 0) FROM payments").Scan(&capturedCount, &refundedCount)
		return http.StatusOK, map[string]int{"capturedCount": capturedCount, "refundedCount": refundedCount}, err
	}))
}
