// Package schema creates a service's tables on its first start. A real service has a migration tool.
package schema

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/jmoiron/sqlx"
)

var firstBooks = []struct{ ISBN, Title, Price string }{{"9780141439587", "Emma", "189.90"}, {"9780141439549", "Middlemarch", "249.90"}}

// Create makes the tables, and runs insertBook for each of the first books that booksTable lacks, unless that is empty.
// The statement may name :isbn, :title and :price.
func Create(ctx context.Context, db *sqlx.DB, tables []string, booksTable, insertBook string) error {
	// Replicas that start together can collide; the loser then finds the work done.
	_, err := backoff.Retry(ctx, func() (any, error) { return nil, create(ctx, db, tables, booksTable, insertBook) },
		backoff.WithMaxTries(4), backoff.WithBackOff(backoff.NewConstantBackOff(100*time.Millisecond)))
	return err
}

func create(ctx context.Context, db *sqlx.DB, tables []string, booksTable, insertBook string) error {
	for _, table := range tables {
		if _, err := db.ExecContext(ctx, "CREATE TABLE IF NOT EXISTS "+table); err != nil {
			return err
		}
	}
	if booksTable == "" {
		return nil
	}
	for _, book := range firstBooks {
		var count int
		err := db.GetContext(ctx, &count, db.Rebind("SELECT COUNT(*) FROM "+booksTable+" WHERE isbn = ?"), book.ISBN)
		if err == nil && count == 0 {
			_, err = db.NamedExecContext(ctx, insertBook, book)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
