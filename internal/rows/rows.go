// Package rows reads and writes envelopes in tables that have the columns message_id, headers and body.
package rows

import (
	"database/sql"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/sqldb"
)

// BatchBytes bounds the bodies in one batch of rows. A larger message travels alone.
const BatchBytes = 8 << 20

// Size returns about how many bytes an envelope takes in a row.
func Size(e contracts.Envelope) int { return len(e.ID) + e.Headers.WireSize() + len(e.Body) }

// perStatement keeps a statement within every database's limit on arguments.
const perStatement = 1000

// ChunkByStatementLimit splits items into chunks that one statement can carry. It fails if one of them fits in none.
func ChunkByStatementLimit[T any](db *sqldb.DB, items []T, envelope func(T) contracts.Envelope) (chunks [][]T, err error) {
	start, bytes := 0, 0
	for i, item := range items {
		size := Size(envelope(item))
		if err := db.CheckSize(size); err != nil {
			return nil, err
		}
		if bytes += size; i > start && (i-start == perStatement || bytes > min(db.MaxStatementBytes(), BatchBytes)) {
			chunks, start, bytes = append(chunks, items[start:i]), i, size
		}
	}
	if start < len(items) {
		chunks = append(chunks, items[start:])
	}
	return chunks, nil
}

// Values appends to args the values of message_id, headers and body.
func Values(args []any, e contracts.Envelope) []any {
	if e.Body == nil {
		e.Body = []byte{} // nil would be NULL
	}
	return append(args, []byte(e.ID), EncodeHeaders(e.Headers), e.Body)
}

// Scanner returns a function that reads a row which ends in message_id, headers and body. The columns before
// them go to leading. One scans all the rows of a query.
func Scanner(leading ...any) func(sqldb.Row) (contracts.Envelope, error) {
	var id, packed sql.RawBytes
	var body []byte
	columns := slices.Concat(leading, []any{&id, &packed, &body})
	return func(row sqldb.Row) (contracts.Envelope, error) {
		if err := row.Scan(columns...); err != nil {
			return contracts.Envelope{}, err
		}
		headers, err := decodeHeaders(string(packed))
		if err != nil {
			// Without a type it becomes a dead letter, where an error here would stop the rows behind it.
			headers = contracts.Headers{"damaged-headers": string(packed)}
		}
		return contracts.Envelope{ID: string(id), Headers: headers, Body: body}, nil
	}
}

// NewLeaseToken returns a number, never 0, by which a process knows the rows that it has claimed.
func NewLeaseToken() int64 { return rand.Int64() | 1 }

// LimitByBytes narrows a query that selects seq and size, in the given order, to the seq of the first rows
// that fit in a number of bytes, and at least one.
func LimitByBytes(query, order string, bytes int) string {
	return fmt.Sprintf("SELECT seq FROM (SELECT seq, SUM(size) OVER (ORDER BY %s ROWS UNBOUNDED PRECEDING) - size AS ahead "+
		"FROM (%s) AS picked) AS sized WHERE ahead < %d", order, query, bytes)
}
