package sqldb

import (
	"slices"
	"strconv"
	"strings"
)

// InList is the [Dialect.InList] of databases without arrays.
func InList(numbers []int64) (string, []any) {
	return "IN (" + JoinNumbers(numbers) + ")", nil
}

// JoinNumbers returns numbers separated by commas.
func JoinNumbers(numbers []int64) string {
	var list []byte
	for _, n := range numbers {
		list = append(strconv.AppendInt(list, n, 10), ',')
	}
	return strings.TrimSuffix(string(list), ",")
}

// OnConflictDoNothing is the [Dialect.OnConflictDoNothing] of databases that have that clause.
func OnConflictDoNothing(quotedKey []string) string {
	return "ON CONFLICT (" + strings.Join(quotedKey, ", ") + ") DO NOTHING"
}

// And returns a predicate that holds if both do.
func (s Statement) And(other Statement) Statement {
	return Statement{s.Query + " AND " + other.Query, slices.Concat(s.Args, other.Args)}
}

// Repeat returns n copies of item separated by commas, as for a list of placeholders.
func Repeat(item string, n int) string {
	return strings.TrimSuffix(strings.Repeat(item+",", n), ",")
}
