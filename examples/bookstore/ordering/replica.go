package ordering

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/examples/bookstore/internal/isbn"
	"github.com/millbus/millbus/examples/bookstore/internal/money"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/versioning"
)

// Errors that no retry would resolve.
var (
	ErrBookNotReplicated = errors.New("the book is not in the copy of the catalog")
	ErrOtherCurrency     = errors.New("the price is in another currency than the book")
	ErrIncomplete        = errors.New("the event lacks a valid ISBN, title or currency")
)

// Title and price each have a version, so a late rename still applies after a newer price.
const booksColumns = ` (
	isbn          VARCHAR(13) PRIMARY KEY,
	title         TEXT,
	title_version BIGINT,
	price         VARCHAR(20),
	currency      VARCHAR(3),
	price_version BIGINT
)`

type book struct {
	ISBN         string
	Title        string
	TitleVersion int64 `db:"title_version"`
	Price        money.Amount
	Currency     string
	PriceVersion int64 `db:"price_version"`
}

func (c catalogReplica) findBook(ctx context.Context, db sqlx.ExtContext, number string) (b book, err error) {
	err = sql.ErrNoRows
	if isbn.Valid(number) {
		err = sqlx.GetContext(ctx, db, &b, db.Rebind(
			"SELECT isbn, title, title_version, price, currency, price_version FROM "+c.table+" WHERE isbn = ?"), number)
	}
	if errors.Is(err, sql.ErrNoRows) {
		return b, fmt.Errorf("%w: %.40q", ErrBookNotReplicated, number)
	}
	return b, err
}

// catalogReplica follows Catalog's events, in whatever order they come.
type catalogReplica struct {
	table        string
	title, price *versioning.Field[*sqlx.Tx]
}

func newCatalogReplica(s *store.Store[*sqlx.Tx], table string) catalogReplica {
	return catalogReplica{
		table: table,
		title: versioning.New(s, versioning.Columns{
			Table: table, Key: []string{"isbn"}, Version: "title_version", Values: []string{"title"},
		}),
		price: versioning.New(s, versioning.Columns{
			Table: table, Key: []string{"isbn"}, Version: "price_version", Values: []string{"price", "currency"},
		}),
	}
}

func (c catalogReplica) added(ctx context.Context, tx *sqlx.Tx, e contracts.BookAdded) error {
	if !isbn.Valid(e.ISBN) || e.Title == "" || len(e.Currency) != 3 {
		return ErrIncomplete
	}
	price, err := money.ParsePrice(e.Price)
	if err != nil {
		return err
	}
	if _, err := c.title.Upsert(ctx, tx, versioning.Key{e.ISBN}, e.Version, e.Title); err != nil {
		return err
	}
	_, err = c.price.Apply(ctx, tx, versioning.Key{e.ISBN}, e.Version, price, e.Currency)
	return err
}

func (c catalogReplica) priceChanged(ctx context.Context, tx *sqlx.Tx, e contracts.BookPriceChanged) error {
	price, err := money.ParsePrice(e.NewPrice)
	if err != nil {
		return err
	}
	b, err := c.findBook(ctx, tx, e.ISBN)
	if err != nil {
		return err
	}
	result, err := c.price.Apply(ctx, tx, versioning.Key{e.ISBN}, e.Version, price, b.Currency)
	if result == versioning.Applied && e.Currency != b.Currency {
		return fmt.Errorf("%w: %.10q, not %s", ErrOtherCurrency, e.Currency, b.Currency) // rolls the write back
	}
	return err
}

func (c catalogReplica) renamed(ctx context.Context, tx *sqlx.Tx, e contracts.BookRenamed) error {
	if !isbn.Valid(e.ISBN) || e.NewTitle == "" {
		return ErrIncomplete
	}
	result, err := c.title.Apply(ctx, tx, versioning.Key{e.ISBN}, e.Version, e.NewTitle)
	if result == versioning.NoSuchRow {
		return fmt.Errorf("%w: %q", ErrBookNotReplicated, e.ISBN)
	}
	return err
}
