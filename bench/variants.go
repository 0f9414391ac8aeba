package main

import (
	"fmt"
	"log"
)

// timeVariants runs Millbus alone, on one changed setting at a time.
func timeVariants() {
	changed := func(change func(*setting)) setting {
		s := standard
		change(&s)
		return s
	}
	table := newTable("variant\twrite\tdrain\tinbox\tbatch\tend to end")
	defer table.Flush()
	for _, v := range []struct {
		name    string
		setting setting
		open    func(*benchmarkRun) stack
		divisor int // of each work's size
	}{
		{"PostgreSQL, postgres.Open", standard, openMillbus, 2},
		{"PostgreSQL, sqlx.Open", standard, openMillbusPlain, 2},
		{"PostgreSQL, sql.Open and *sql.Tx", standard, openMillbusSQL, 2},
		{"PostgreSQL, pgx.Tx", standard, openMillbusPgx, 2},
		{"MySQL", changed(func(s *setting) { s.database = "mysql" }), openMillbus, 4},
		{"SQLite", changed(func(s *setting) { s.database = "sqlite" }), openMillbus, 4},
		{"SQLite, local transport", changed(func(s *setting) { s.database, s.queues = "sqlite", "local" }), openMillbus, 4},
		{"quorum queue", changed(func(s *setting) { s.queues = "quorum" }), openMillbus, 2},
		{"64 KB bodies", changed(func(s *setting) { s.bodyBytes = 64 << 10 }), openMillbus, 20},
		{"100 messages to a Publish", changed(func(s *setting) { s.perPublish = 100 }), openMillbus, 1},
	} {
		if !selected(*only, v.name) {
			continue
		}
		log.Print(v.name)
		fmt.Fprint(table, v.name)
		for _, w := range []work{works[0], works[1], works[2], works[3], works[5]} {
			var rates series
			for range *rounds {
				rates = append(rates, measureRun(v.setting, v.open, func(t *benchmarkRun, s stack) float64 { return w.measure(t, s, w.size/v.divisor) }))
			}
			fmt.Fprint(table, "\t", rates.median("%.0f/s"))
		}
		fmt.Fprintln(table)
	}
}
