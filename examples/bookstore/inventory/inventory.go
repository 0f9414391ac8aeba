// Package inventory counts the copies of each book, and reserves them for orders.
package inventory

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/examples/bookstore/internal/schema"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
)

const stockTable = `stock (
		isbn      VARCHAR(13) PRIMARY KEY,
		available BIGINT NOT NULL
	)`

// Service is the Inventory service.
type Service struct {
	*bus.Bus[*sqlx.Tx]
	db *sqlx.DB
}

// New creates the service's table and wires its bus.
func New(ctx context.Context, db *sqlx.DB, broker transport.Transport, config bus.Config) (*Service, error) {
	config.Service, config.History = "inventory", 7*24*time.Hour
	b, err := bus.New(dburl.Store(db), broker, config)
	if err != nil {
		return nil, err
	}
	bus.RouteToQueue[contracts.StockReserved](b, contracts.CheckoutQueue)
	bus.RouteToQueue[contracts.OutOfStock](b, contracts.CheckoutQueue)

	s := &Service{b, db}
	commands := b.Listen(bus.Listener{Queue: contracts.InventoryQueue})
	bus.Handle(commands, s.reserve)
	bus.Handle(commands, func(ctx context.Context, tx *sqlx.Tx, m contracts.ReleaseStock) error {
		return restoreStock(ctx, tx, sortByISBN(m.Lines))
	})
	// Requests have a queue of their own, so that they do not wait behind a backlog of commands.
	bus.HandleRequest(b.Listen(bus.Listener{Queue: contracts.InventoryQueriesQueue}), func(ctx context.Context, tx *sqlx.Tx, q contracts.GetAvailability) (contracts.Availability, error) {
		return s.readAvailability(ctx, tx, q.ISBN)
	})
	return s, schema.Create(ctx, db, []string{stockTable}, "stock", "INSERT INTO stock VALUES (:isbn, 100)")
}

func (s *Service) reserve(ctx context.Context, tx *sqlx.Tx, m contracts.ReserveStock) error {
	lines := sortByISBN(m.Lines)
	for i, line := range lines {
		result, err := tx.ExecContext(ctx, tx.Rebind("UPDATE stock SET available = available - ? WHERE isbn = ? AND available >= ?"), line.Quantity, line.ISBN, line.Quantity)
		if err != nil {
			return err
		}
		if changedCount, err := result.RowsAffected(); changedCount == 0 {
			return errors.Join(err, restoreStock(ctx, tx, lines[:i]), s.Publish(ctx, tx, contracts.OutOfStock{OrderID: m.OrderID}))
		}
	}
	return s.Publish(ctx, tx, contracts.StockReserved{OrderID: m.OrderID})
}

// sortByISBN makes all transactions lock rows in one order, so that they cannot deadlock.
func sortByISBN(lines []contracts.OrderLine) []contracts.OrderLine {
	return slices.SortedFunc(slices.Values(lines), func(a, b contracts.OrderLine) int { return strings.Compare(a.ISBN, b.ISBN) })
}

func restoreStock(ctx context.Context, tx *sqlx.Tx, lines []contracts.OrderLine) error {
	for _, line := range lines {
		if _, err := tx.ExecContext(ctx, tx.Rebind("UPDATE stock SET available = available + ? WHERE isbn = ?"), line.Quantity, line.ISBN); err != nil {
			return err
		}
	}
	return nil
}

// readAvailability gives 0 for a book that has never been in stock.
func (s *Service) readAvailability(ctx context.Context, q sqlx.QueryerContext, isbn string) (availability contracts.Availability, err error) {
	err = sqlx.GetContext(ctx, q, &availability.Available, s.db.Rebind("SELECT COALESCE(MAX(available), 0) FROM stock WHERE isbn = ?"), isbn)
	return availability, err
}
