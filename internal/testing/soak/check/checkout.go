package check

import (
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// Bookstore holds the databases of the services that take part in a checkout.
type Bookstore struct {
	Ordering, Inventory, Payments *sql.DB
	// InitialStock is by ISBN.
	InitialStock map[string]int
}

// Compare reads the services' own tables. It returns the number of orders in each status, and an error unless every order is final,
// the stock is conserved, and exactly the confirmed orders have a payment that is not refunded.
func (b Bookstore) Compare() (statusCounts map[string]int, err error) {
	var errs []error
	read := func(db *sql.DB, query string) map[string]int {
		numbers, err := readNumbers(db, query)
		errs = append(errs, err)
		return numbers
	}
	statusCounts = read(b.Ordering, "SELECT COALESCE(status, 'none'), COUNT(*) FROM orders LEFT JOIN order_statuses ON order_id = id GROUP BY 1")
	confirmed := read(b.Ordering, "SELECT order_id, 1 FROM order_statuses WHERE status = 'confirmed'")
	sold := read(b.Ordering, "SELECT isbn, SUM(quantity) FROM order_lines JOIN order_statuses USING (order_id) WHERE status = 'confirmed' GROUP BY isbn")
	available := read(b.Inventory, "SELECT isbn, available FROM stock")
	paid := read(b.Payments, "SELECT order_id, 1 - refunded FROM payments WHERE refunded <> 1")

	for status, count := range statusCounts {
		if !slices.Contains([]string{"confirmed", "outOfStock", "paymentDeclined", "paymentTimedOut"}, status) {
			errs = append(errs, fmt.Errorf("%d orders have the status %s", count, status))
		}
	}
	for isbn, initial := range b.InitialStock {
		if available[isbn]+sold[isbn] != initial || available[isbn] < 0 {
			errs = append(errs, fmt.Errorf("%s: %d available and %d sold, of %d", isbn, available[isbn], sold[isbn], initial))
		}
	}
	if !maps.Equal(paid, confirmed) {
		errs = append(errs, fmt.Errorf("the %d orders with a payment that is not refunded once are not the %d confirmed ones", len(paid), len(confirmed)))
	}
	return statusCounts, errors.Join(errs...)
}

func readNumbers(db *sql.DB, query string) (map[string]int, error) {
	rows, err := db.Query(query)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	numbers := map[string]int{}
	for rows.Next() {
		var name string
		var number int
		if err := rows.Scan(&name, &number); err != nil {
			return nil, err
		}
		numbers[name] = number
	}
	return numbers, rows.Err()
}
