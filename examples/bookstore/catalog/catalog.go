// Package catalog owns the books. Each change raises the book's version, and is published in the same
// transaction.
package catalog

import (
	"context"
	"database/sql"
	"errors"
	"net/http"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/examples/bookstore/internal/isbn"
	"github.com/millbus/millbus/examples/bookstore/internal/money"
	"github.com/millbus/millbus/examples/bookstore/internal/schema"
	"github.com/millbus/millbus/examples/bookstore/internal/web"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
)

// Service is the Catalog service.
type Service struct {
	*bus.Bus[*sqlx.Tx]
	db *sqlx.DB
}

// New creates the service's tables and wires its bus.
func New(ctx context.Context, db *sqlx.DB, broker transport.Transport, config bus.Config) (*Service, error) {
	config.Service, config.History = "catalog", 7*24*time.Hour
	b, err := bus.New(dburl.Store(db), broker, config)
	if err != nil {
		return nil, err
	}
	bus.Route[contracts.BookAdded](b, contracts.CatalogExchange)
	bus.Route[contracts.BookPriceChanged](b, contracts.CatalogExchange)
	bus.Route[contracts.BookRenamed](b, contracts.CatalogExchange)

	return &Service{b, db}, schema.Create(ctx, db, []string{booksTable}, "books",
		"INSERT INTO books (isbn, title, price, currency, version) VALUES (:isbn, :title, :price, 'TRY', 1)")
}

const booksTable = `books (
	isbn     VARCHAR(13) PRIMARY KEY,
	title    TEXT NOT NULL,
	price    VARCHAR(20) NOT NULL,
	currency VARCHAR(3) NOT NULL,
	version  BIGINT NOT NULL
)`

type book struct {
	ISBN     string
	Title    string
	Price    money.Amount
	Currency string
	Version  int64
}

func (s *Service) add(ctx context.Context, b book) error {
	err := s.InTx(ctx, func(ctx context.Context, tx *sqlx.Tx) error {
		_, err := tx.NamedExecContext(ctx, "INSERT INTO books VALUES (:isbn, :title, :price, :currency, :version)", b)
		if err != nil {
			return err
		}
		return s.Publish(ctx, tx, contracts.BookAdded{
			ISBN: b.ISBN, Title: b.Title, Price: b.Price.Number(), Currency: b.Currency, Version: b.Version,
		})
	})
	// Each database has its own error for a duplicate key.
	if err != nil && s.db.GetContext(ctx, new(book), s.db.Rebind(selectBook), b.ISBN) == nil {
		return &web.Problem{Status: http.StatusConflict, Detail: "a book with this ISBN exists"}
	}
	return err
}

func (s *Service) reprice(ctx context.Context, isbn string, price money.Amount) error {
	return s.change(ctx, isbn, "price = ?", price, func(b book) any {
		return contracts.BookPriceChanged{ISBN: b.ISBN, NewPrice: b.Price.Number(), Currency: b.Currency, Version: b.Version}
	})
}

func (s *Service) rename(ctx context.Context, isbn, title string) error {
	return s.change(ctx, isbn, "title = ?", title, func(b book) any {
		return contracts.BookRenamed{ISBN: b.ISBN, NewTitle: b.Title, Version: b.Version}
	})
}

const selectBook = "SELECT isbn, title, price, currency, version FROM books WHERE isbn = ?"

// change updates a book and publishes the event for its new state. The update's row lock gives each
// change a version of its own.
func (s *Service) change(ctx context.Context, number, assignment string, value any, event func(book) any) error {
	if !isbn.Valid(number) {
		return web.UnknownBook(number)
	}
	return s.InTx(ctx, func(ctx context.Context, tx *sqlx.Tx) error {
		_, err := tx.ExecContext(ctx, tx.Rebind("UPDATE books SET "+assignment+", version = version + 1 WHERE isbn = ?"), value, number)
		if err != nil {
			return err
		}
		var changed book
		switch err := tx.GetContext(ctx, &changed, tx.Rebind(selectBook), number); {
		case errors.Is(err, sql.ErrNoRows):
			return web.UnknownBook(number)
		case err != nil:
			return err
		}
		return s.Publish(ctx, tx, event(changed))
	})
}
