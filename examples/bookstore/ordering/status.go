package ordering

import (
	"context"
	"uuid"

	"github.com/jmoiron/sqlx"
)

const orderStatusesTable = `order_statuses (
		order_id VARCHAR(36) PRIMARY KEY,
		status   VARCHAR(20) NOT NULL
	)`

type orderStatus string

const (
	statusPending         orderStatus = "pending"
	statusStockReserved   orderStatus = "stockReserved"
	statusConfirmed       orderStatus = "confirmed"
	statusOutOfStock      orderStatus = "outOfStock"
	statusPaymentDeclined orderStatus = "paymentDeclined"
	statusPaymentTimedOut orderStatus = "paymentTimedOut"
)

func setStatus(ctx context.Context, tx *sqlx.Tx, orderID string, status orderStatus) error {
	_, err := tx.ExecContext(ctx, tx.Rebind("UPDATE order_statuses SET status = ? WHERE order_id = ?"), status, orderID)
	return err
}

// fromOrdersWithStatus counts an order that had no checkout as confirmed.
const fromOrdersWithStatus = " FROM (SELECT orders.*, COALESCE(status, '" + string(statusConfirmed) + "') AS status " +
	"FROM orders LEFT JOIN order_statuses ON order_id = id) AS o"

func (s *Service) findStatus(ctx context.Context, orderID uuid.UUID) (status orderStatus, err error) {
	err = s.db.GetContext(ctx, &status, s.db.Rebind("SELECT status"+fromOrdersWithStatus+" WHERE id = ?"), orderID.String())
	return status, err
}
