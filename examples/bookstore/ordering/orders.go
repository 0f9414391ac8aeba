package ordering

import (
	"context"
	"errors"
	"time"
	"uuid"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/examples/bookstore/internal/money"
	"github.com/millbus/millbus/examples/bookstore/internal/web"
)

const (
	ordersTable = `orders (
		id             VARCHAR(36) PRIMARY KEY,
		customer_email VARCHAR(254) NOT NULL,
		total          VARCHAR(30) NOT NULL,
		currency       VARCHAR(3) NOT NULL,
		placed_at      VARCHAR(40) NOT NULL
	)`
	orderLinesTable = `order_lines (
		order_id   VARCHAR(36) NOT NULL,
		line       INTEGER NOT NULL,
		isbn       VARCHAR(13) NOT NULL,
		quantity   INTEGER NOT NULL,
		unit_price VARCHAR(20) NOT NULL,
		PRIMARY KEY (order_id, line)
	)`
)

type orderLine struct {
	ISBN     string `json:"isbn"`
	Quantity int    `json:"quantity"`
}

// place stores an order, publishes it and starts its checkout, all or none.
func (s *Service) place(ctx context.Context, email, card string, lines []orderLine) (contracts.OrderPlaced, error) {
	placed := contracts.OrderPlaced{OrderID: uuid.New().String(), CustomerEmail: email, PlacedAtUTC: time.Now().UTC().Truncate(time.Microsecond)}
	err := s.InTx(ctx, func(ctx context.Context, tx *sqlx.Tx) error {
		var total money.Amount
		for i, line := range lines {
			b, err := s.catalog.findBook(ctx, tx, line.ISBN)
			switch {
			case errors.Is(err, ErrBookNotReplicated):
				return web.UnknownBook(line.ISBN)
			case err != nil:
				return err
			case i > 0 && b.Currency != placed.Currency:
				return web.BadRequest("the books of one order must be priced in one currency")
			}
			_, err = tx.ExecContext(ctx, tx.Rebind("INSERT INTO order_lines VALUES (?, ?, ?, ?, ?)"),
				placed.OrderID, i+1, b.ISBN, line.Quantity, b.Price)
			if err != nil {
				return err
			}
			total, placed.Currency = total.PlusTimes(line.Quantity, b.Price), b.Currency
			placed.Lines = append(placed.Lines, contracts.OrderLine{ISBN: b.ISBN, Quantity: line.Quantity, UnitPrice: b.Price.Number()})
		}
		placed.Total = total.Number()
		_, err := tx.ExecContext(ctx, tx.Rebind("INSERT INTO orders VALUES (?, ?, ?, ?, ?)"),
			placed.OrderID, email, total, placed.Currency, placed.PlacedAtUTC.Format(time.RFC3339Nano))
		if err != nil {
			return err
		}
		if _, err = tx.ExecContext(ctx, tx.Rebind("INSERT INTO order_statuses VALUES (?, ?)"), placed.OrderID, statusPending); err != nil {
			return err
		}
		charge := contracts.ChargeCard{OrderID: placed.OrderID, Card: card, Amount: placed.Total, Currency: placed.Currency}
		return s.Publish(ctx, tx, bus.Messages{placed, startCheckout{placed.Lines, charge}}, bus.WithCorrelationID(placed.OrderID)) // by which operators find its history
	})
	return placed, err
}
