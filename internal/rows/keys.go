package rows

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"
	"strings"

	"github.com/millbus/millbus/internal/sqldb"
)

// The rows of one ordering key share a hash in the column line. Only the first are due; the rest wait where no query
// for work reads them. Whoever removes a row or adds a waiting one then checks whether the first is waiting. Of two
// who do so at once, the later sees both changes.

// HashKey returns the number, never 0, that stands for an ordering key.
func HashKey(scopeAndKey ...string) int64 {
	sum := sha256.Sum256([]byte(strings.Join(scopeAndKey, "\x00")))
	return int64(binary.BigEndian.Uint64(sum[:]))>>1 | 1
}

// NullIfZero returns a key hash as an argument.
func NullIfZero(keyHash int64) any {
	if keyHash == 0 {
		return nil
	}
	return keyHash
}

// PerKeyQuery selects one number from one row of each key.
type PerKeyQuery struct {
	Number, Table string
	And           string // narrows the rows, if it is set
	OrderBy       string
}

// Run returns the number for each key that has such a row. args are those of And.
func (p PerKeyQuery) Run(ctx context.Context, db *sqldb.DB, keyHashes []int64, args ...any) (map[int64]int64, error) {
	found := map[int64]int64{}
	if len(keyHashes) == 0 {
		return found, nil
	}
	// The outer LIMIT keeps planners from merging the two queries, and running the innermost twice.
	query := "SELECT n, selected FROM (SELECT n, (SELECT " + p.Number + " FROM " + p.Table + " {index:key_hash} WHERE line {equals_n} " + p.And +
		" ORDER BY " + p.OrderBy + " {limit} 1{end_limit}) AS selected FROM {unnest_ids} LIMIT 2147483647) AS each_key WHERE selected IS NOT NULL"
	return found, db.Read(ctx, func(row sqldb.Row) error {
		var keyHash, number int64
		err := row.Scan(&keyHash, &number)
		found[keyHash] = number
		return err
	}, db.SQL(query), append(args, "["+sqldb.JoinNumbers(keyHashes)+"]")...)
}

// OrderedTable is a table whose rows keep the order of their key.
type OrderedTable struct {
	Table string
	// IsWaiting is the condition of a waiting row, and Position the column that orders a key's rows.
	IsWaiting, Position string
	// SelectWaitingKeys selects the distinct keys of a service's waiting rows.
	SelectWaitingKeys string
}

// FindBlockedKeys returns, in order, those of the keys whose first row is waiting.
func (t OrderedTable) FindBlockedKeys(ctx context.Context, db *sqldb.DB, keyHashes []int64) ([]int64, error) {
	query := PerKeyQuery{Number: "CASE WHEN " + t.IsWaiting + " THEN 1 END", Table: t.Table, OrderBy: "line, " + t.Position}
	blocked, err := query.Run(ctx, db, keyHashes)
	return slices.Sorted(maps.Keys(blocked)), err
}

// RecoverBlockedKeys calls unblock on a service's keys whose first row is waiting, which a crash between two statements
// or a discarded row can cause. It reports whether there were any.
func (t OrderedTable) RecoverBlockedKeys(ctx context.Context, db *sqldb.DB, service string, unblock func(ctx context.Context, keyHashes []int64) error) (found bool, err error) {
	var waiting []int64
	if err := db.Read(ctx, sqldb.Column(&waiting), db.SQL(t.SelectWaitingKeys), service); err != nil {
		return false, err
	}
	for chunk := range slices.Chunk(waiting, 1000) {
		blocked, err := t.FindBlockedKeys(ctx, db, chunk)
		if err == nil && len(blocked) > 0 {
			found = true
			err = unblock(ctx, blocked)
		}
		if err != nil {
			return found, err
		}
	}
	return found, nil
}
