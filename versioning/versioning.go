// Package versioning keeps an old event from overwriting a newer one, field by field. Each field of a
// row has a version column of its own, so a late rename still applies after a newer price.
//
//	price := versioning.New(store, versioning.Columns{
//		Table: "books", Key: []string{"isbn"}, Version: "price_version", Values: []string{"price"},
//	})
//	result, err := price.Apply(ctx, tx, versioning.Key{e.ISBN}, e.Version, e.NewPrice)
package versioning

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/store"
)

// Key holds the values of a row's key columns, in the order of [Columns.Key].
type Key []any

// Result is what a write did. It is zero when there is an error.
type Result int

const (
	// Applied means that the values and the version were written.
	Applied Result = iota + 1
	// Stale means that the row has this version or a higher one. It is a success.
	Stale
	// NoSuchRow means that no row has the key.
	NoSuchRow
)

func (r Result) String() string {
	return [...]string{"failed", "applied", "stale", "no such row"}[r]
}

// ErrBadVersion is returned for a version below 1, which is what a missing JSON field decodes as.
var ErrBadVersion = errors.New("a version must be 1 or more")

// Field is one versioned field of a table. It is safe for concurrent use.
type Field[Tx any] struct {
	store         *sqldb.Store[Tx]
	columns       Columns
	sql           statements
	validationErr error
}

// New declares a field. A configuration error in columns is returned by every write.
func New[Tx any](s *store.Store[Tx], columns Columns) *Field[Tx] {
	if err := columns.validate(); err != nil {
		return &Field[Tx]{validationErr: err}
	}
	inner := sqldb.Unwrap(s)
	return &Field[Tx]{store: inner, columns: columns, sql: columns.buildStatements(inner.DB)}
}

// Apply writes values, in the order of [Columns.Values], if version is above the row's. NULL counts as 0.
func (f *Field[Tx]) Apply(ctx context.Context, tx Tx, key Key, version int64, values ...any) (Result, error) {
	q, err := f.querier(tx, key, version, values)
	if err != nil {
		return 0, err
	}
	// A row that is inserted between the two statements is tried again, and is then there to be updated.
	for range 3 {
		changed, err := q.Exec(ctx, f.sql.update, slices.Concat(values, []any{version}, key, []any{version})...)
		if err != nil {
			return 0, f.wrapError(err)
		}
		if changed > 0 {
			return Applied, nil
		}
		var stored []int64
		switch err := q.Query(ctx, sqldb.Column(&stored), f.sql.read, key...); {
		case err != nil:
			return 0, f.wrapError(err)
		case len(stored) == 0:
			return NoSuchRow, nil
		case stored[0] >= version:
			telemetry.Count(ctx, telemetry.Stale)
			handler.Logger(ctx).InfoContext(ctx, "stale version skipped", "table", f.columns.Table,
				"column", f.columns.Version, "version", version, "stored_version", stored[0])
			return Stale, nil
		}
	}
	return 0, f.wrapError(errors.New("the row has a lower version, but a trigger or a policy keeps it from being updated"))
}

// Upsert is [Field.Apply], but inserts a missing row. The key needs a unique index, the version column
// must allow 0, and the row's other columns need defaults or must allow NULL.
func (f *Field[Tx]) Upsert(ctx context.Context, tx Tx, key Key, version int64, values ...any) (Result, error) {
	q, err := f.querier(tx, key, version, values)
	if err != nil {
		return 0, err
	}
	// Looking first, without a lock, avoids the gap locks on which MySQL's parallel inserts deadlock.
	var found []int64
	err = q.Query(ctx, sqldb.Column(&found), f.sql.selectVersion, key...)
	if err != nil {
		return 0, f.wrapError(err)
	}
	if len(found) > 0 {
		// The transaction's snapshot may show a row that has since been deleted.
		if result, err := f.Apply(ctx, tx, key, version, values...); result != NoSuchRow {
			return result, err
		}
	}
	// At version 0, so that the one conditional update also decides between racing inserts.
	if _, err = q.Exec(ctx, f.sql.insert, slices.Concat(key, values)...); err != nil {
		return 0, f.wrapError(err)
	}
	result, err := f.Apply(ctx, tx, key, version, values...)
	if result == NoSuchRow {
		return 0, f.wrapError(errors.New("the row was deleted meanwhile, or another unique index kept it from being inserted"))
	}
	return result, err
}

func (f *Field[Tx]) querier(tx Tx, key Key, version int64, values []any) (sqldb.Querier, error) {
	switch {
	case f.validationErr != nil:
		return nil, f.validationErr
	case version < 1:
		return nil, f.wrapError(fmt.Errorf("%w, and this one is %d", ErrBadVersion, version))
	case len(key) != len(f.columns.Key) || len(values) != len(f.columns.Values):
		return nil, f.wrapError(fmt.Errorf("got %d key values and %d values for the columns %v and %v",
			len(key), len(values), f.columns.Key, f.columns.Values))
	}
	return f.store.Querier(tx)
}

func (f *Field[Tx]) wrapError(err error) error {
	return fmt.Errorf("versioned write to %s.%s: %w", f.columns.Table, f.columns.Version, err)
}
