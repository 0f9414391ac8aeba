package ordering

import (
	"context"
	"fmt"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/internal/money"
	"github.com/millbus/millbus/handler"
)

// buildSalesReport is private to Ordering. Day is a date in UTC.
type buildSalesReport struct{ Day string }

func (buildSalesReport) MessageType() string { return "Bookstore.Ordering.BuildSalesReport" }

func (s *Service) scheduleSalesReport(l *bus.TxConsumer[*sqlx.Tx]) {
	s.Schedule(bus.Schedule{Name: "daily-sales-report", Cron: "0 2 * * *", Missed: bus.SendAll}, func(dueAt time.Time) buildSalesReport {
		return buildSalesReport{Day: dueAt.AddDate(0, 0, -1).Format(time.DateOnly)}
	})
	bus.Handle(l, logSalesReport)
}

func logSalesReport(ctx context.Context, tx *sqlx.Tx, m buildSalesReport) error {
	var orders []struct {
		Total    money.Amount
		Currency string
	}
	err := tx.SelectContext(ctx, &orders, tx.Rebind("SELECT total, currency"+fromOrdersWithStatus+" WHERE status = ? AND placed_at LIKE ?"), statusConfirmed, m.Day+"%")
	if err != nil {
		return err
	}
	totals := map[string]money.Amount{}
	for _, order := range orders {
		totals[order.Currency] = totals[order.Currency].PlusTimes(1, order.Total)
	}
	handler.Logger(ctx).InfoContext(ctx, "sales report", "day", m.Day, "order_count", len(orders), "totals", fmt.Sprint(totals))
	return nil
}
