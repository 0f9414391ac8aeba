package sqldb

import (
	"slices"
	"strings"
)

// BuildValues returns what follows the column list of an INSERT. Each row consists of the expressions in shared,
// and then columnCount of values, which are strings, byte slices, int64s or nil for a NULL number.
//
// A database with arrays gets the same statement for any number of rows, because it keeps each distinct
// statement prepared for as long as its connection lasts.
func (db *DB) BuildValues(shared Statement, columnCount int, values []any) Statement {
	rowCount := len(values) / columnCount
	if rowCount > 1 && db.dialect.Arrays {
		args := slices.Clone(shared.Args)
		placeholders := make([]string, columnCount)
		for column := range columnCount {
			array, sqlType := collectColumn(values[column:], columnCount)
			args = append(args, array)
			placeholders[column] = "?::" + sqlType + "[]"
		}
		return Statement{"SELECT " + shared.Query + ", * FROM unnest(" + strings.Join(placeholders, ", ") + ")", args}
	}
	args := make([]any, 0, len(values)+rowCount*len(shared.Args))
	for row := range slices.Chunk(values, columnCount) {
		args = append(append(args, shared.Args...), row...)
	}
	return Statement{"VALUES " + Repeat("("+shared.Query+strings.Repeat(", ?", columnCount)+")", rowCount), args}
}

// BuildBinaryList returns a predicate, such as "IN (?,?)", that matches any of values.
func (db *DB) BuildBinaryList(values [][]byte) Statement {
	if db.dialect.Arrays {
		return Statement{"= ANY (?::bytea[])", []any{values}}
	}
	args := make([]any, len(values))
	for i, value := range values {
		args[i] = value
	}
	return Statement{"IN (" + Repeat("?", len(values)) + ")", args}
}

// collectColumn returns every stride-th value as a typed slice, which the driver needs to encode an array.
func collectColumn(values []any, stride int) (array any, sqlType string) {
	switch values[0].(type) {
	case string:
		return collect(values, stride, func(value any) string { return value.(string) }), "text"
	case []byte:
		return collect(values, stride, func(value any) []byte { return value.([]byte) }), "bytea"
	}
	return collect(values, stride, func(value any) *int64 {
		if value == nil {
			return nil
		}
		return new(value.(int64))
	}), "bigint"
}

func collect[T any](values []any, stride int, convert func(any) T) []T {
	column := make([]T, 0, len(values)/stride+1)
	for i := 0; i < len(values); i += stride {
		column = append(column, convert(values[i]))
	}
	return column
}
