package rows

import (
	"bytes"
	"context"
	"fmt"

	"github.com/millbus/millbus/internal/sqldb"
)

// KeyedTable is a table whose primary key is a service and one other column.
type KeyedTable struct {
	Name, Key string
	// IsReplaceable is the condition under which a moved row replaces one with the same key. Any other such row stays, and the
	// moved one is deleted, unless FailsOnConflict is set.
	IsReplaceable   string
	FailsOnConflict bool
}

// Move transfers every row from one service to another, in short transactions.
func (t KeyedTable) Move(ctx context.Context, db *sqldb.DB, from, to string) error {
	const batchSize = 100
	where := " WHERE " + t.Key + " = ? AND service = ?"
	for after := t.toArg(nil); ; {
		var keys [][]byte
		err := db.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error {
			err := tx.Query(ctx, sqldb.Column(&keys), db.SQL("SELECT "+t.Key+" FROM "+t.Name+" {index:primary} WHERE "+t.Key+" > ? AND service = ? ORDER BY "+t.Key+" LIMIT ?"), after, from, batchSize)
			for i := 0; i < len(keys) && err == nil; i++ {
				err = t.moveRow(ctx, db, tx, where, keys[i], from, to)
			}
			return err
		})
		if err != nil || len(keys) == 0 {
			return err
		}
		after = t.toArg(keys[len(keys)-1])
	}
}

// toArg returns a name as text, and any other key as bytes.
func (t KeyedTable) toArg(key []byte) any {
	if t.Key == "name" {
		return string(key)
	}
	return append([]byte{}, key...)
}

func (t KeyedTable) moveRow(ctx context.Context, db *sqldb.DB, tx sqldb.Querier, where string, key []byte, from, to string) error {
	var isReplaceable []bool
	if err := tx.Query(ctx, sqldb.Column(&isReplaceable), db.SQL("SELECT "+t.IsReplaceable+" FROM "+t.Name+where+" {for_update}"), t.toArg(key), to); err != nil {
		return err
	}
	if len(isReplaceable) > 0 {
		obsoleteOwner := from
		switch {
		case isReplaceable[0]:
			obsoleteOwner = to
		case t.FailsOnConflict:
			id, _, _ := bytes.Cut(key, []byte{0})
			return fmt.Errorf("both services have a row with the id %q in %s; delete one of the two, and run the move again", id, db.SQL(t.Name))
		}
		if _, err := tx.Exec(ctx, db.SQL("DELETE FROM "+t.Name+where), t.toArg(key), obsoleteOwner); err != nil {
			return err
		}
	}
	_, err := tx.Exec(ctx, db.SQL("UPDATE "+t.Name+" SET service = ?"+where), to, t.toArg(key), from)
	return err
}
