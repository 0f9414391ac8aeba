package sqldb

import "time"

// Row is one row of a result.
type Row = interface{ Scan(dest ...any) error }

// EachRow calls each for every row of a driver's result.
func EachRow(rows interface {
	Row
	Next() bool
	Err() error
}, each func(Row) error,
) error {
	for rows.Next() {
		if err := each(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

// Into returns a function for a query that scans a single row into dest.
func Into(dest ...any) func(Row) error {
	return func(row Row) error { return row.Scan(dest...) }
}

// ToTime converts a column's microseconds since 1970, where 0 stands for no time.
func ToTime(micros int64) time.Time {
	if micros == 0 {
		return time.Time{}
	}
	return time.UnixMicro(micros).UTC()
}

// Column returns a function for a query that appends the one column of each row to dest.
func Column[T any](dest *[]T) func(Row) error {
	return func(row Row) error {
		var value T
		err := row.Scan(&value)
		*dest = append(*dest, value)
		return err
	}
}
