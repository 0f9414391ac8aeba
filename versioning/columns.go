package versioning

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/millbus/millbus/internal/sqldb"
)

// Columns says where a field lives. Names are quoted, so give them as the database has them.
type Columns struct {
	Table   string   // may be qualified by a schema
	Key     []string // the columns that identify a row
	Version string   // an integer column that no other field uses
	Values  []string // the columns that change together, such as an amount and its currency
}

var identifier = regexp.MustCompile(`^[\pL\pN_$ .-]+$`)

func (c Columns) validate() error {
	if len(c.Key) == 0 || len(c.Values) == 0 {
		return fmt.Errorf("a versioned field of %q needs at least one Key and one Values column", c.Table)
	}
	columns := slices.Concat(c.Key, c.Values, []string{c.Version})
	for i, name := range append(columns, c.Table) {
		if !identifier.MatchString(name) {
			return fmt.Errorf("a versioned field of %q has %q for the name of a table or column", c.Table, name)
		}
		if i < len(columns) && slices.Contains(columns[:i], name) {
			return fmt.Errorf("a versioned field of %q names the column %q twice", c.Table, name)
		}
	}
	return nil
}

type statements struct{ update, read, selectVersion, insert string }

func (c Columns) buildStatements(db *sqldb.DB) statements {
	quote := func(names []string) []string {
		quoted := make([]string, len(names))
		for i, name := range names {
			quoted[i] = db.Quote(name)
		}
		return quoted
	}
	table, version, key, values := db.Quote(c.Table), db.Quote(c.Version), quote(c.Key), quote(c.Values)
	where := strings.Join(key, " = ? AND ") + " = ?"
	selectVersion := fmt.Sprintf("SELECT COALESCE(%s, 0) FROM %s WHERE %s", version, table, where)
	return statements{
		update: db.SQL(fmt.Sprintf("UPDATE %s SET %s = ?, %s = ? WHERE %s AND COALESCE(%[3]s, 0) < ?",
			table, strings.Join(values, " = ?, "), version, where)),
		read:          db.SQL(selectVersion + " {locking_read}"),
		selectVersion: db.SQL(selectVersion),
		insert: db.SQL(fmt.Sprintf("INSERT INTO %s (%s, %s) VALUES (%s, 0) %s", table, strings.Join(slices.Concat(key, values), ", "),
			version, sqldb.Repeat("?", len(key)+len(values)), db.Dialect().OnConflictDoNothing(key))),
	}
}
