package main

import (
	"fmt"
	"log"
	"os"
	"text/tabwriter"
)

type implementation struct {
	name string
	open func(*benchmarkRun) stack
}

var implementations = []implementation{
	{"millbus", openMillbus}, {"pgx", openMillbusPgx}, {"groups", openMillbusGroups}, {"mysql", openMillbus},
	{"watermill", openWatermill}, {"bare", openRawDrivers},
}

// variantLabels name the further set-ups of Millbus, which run only the works with one transaction a message.
var variantLabels = map[string]string{"pgx": ", on a pgx pool", "groups": ", with group commit", "mysql": ", on MySQL"}

func runsWork(name, row string) bool {
	return variantLabels[name] == "" || row == works[2].name && name != "mysql" || row == works[5].name
}

// compare runs each work on the implementations in turn, and changes who goes first in each round.
func compare() { compareOn(standard, 1) }

// compareOn divides each work's size by divisor.
func compareOn(base setting, divisor int) {
	measurements := map[[2]string]series{}
	record := func(row, name string, value float64) {
		measurements[[2]string{row, name}] = append(measurements[[2]string{row, name}], value)
	}
	const p50, p99 = "commit to handler, p50", "commit to handler, p99"
	for round := range *rounds {
		log.Printf("round %d of %d", round+1, *rounds)
		inTurn := func(row string, measure func(implementation)) {
			for i := range implementations {
				if c := implementations[(i+round)%len(implementations)]; selected(*only, row) && selected(*who, c.name) && runsWork(c.name, row) {
					if *showCPU {
						log.Print(row, ": ", c.name)
					}
					measure(c)
				}
			}
		}
		for _, w := range works {
			inTurn(w.name, func(c implementation) {
				size, base := w.size, base
				if c.name == "mysql" {
					size, base.database = size/2, "mysql"
				}
				if c.name == "watermill" {
					size = w.watermillSize
				}
				record(w.name, c.name, measureRun(base, c.open, func(t *benchmarkRun, s stack) float64 { return w.measure(t, s, size/divisor) }))
			})
		}
		inTurn(p50, func(c implementation) {
			delays := measureRun(base, c.open, latencies)
			record(p50, c.name, delays.quantile(0.5))
			record(p99, c.name, delays.quantile(0.99))
		})
	}

	table := newTable("work\tMillbus\twatermill\tbare\tMillbus/watermill\tMillbus/bare\tbare/watermill")
	defer table.Flush()
	printRow := func(row, format string) {
		watermill, bare := measurements[[2]string{row, "watermill"}], measurements[[2]string{row, "bare"}]
		for _, name := range []string{"millbus", "pgx", "groups", "mysql"} {
			if millbus := measurements[[2]string{row, name}]; len(millbus) > 0 {
				fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n", row+variantLabels[name], millbus.median(format), watermill.median(format), bare.median(format),
					millbus.over(watermill), millbus.over(bare), bare.over(watermill))
			}
		}
	}
	for _, w := range works {
		printRow(w.name, "%.0f/s")
	}
	printRow(p50, "%.2f ms")
	printRow(p99, "%.2f ms")
	endToEnd := works[5].name
	fmt.Fprintln(table, "end to end, MySQL against PostgreSQL:", measurements[[2]string{endToEnd, "mysql"}].over(measurements[[2]string{endToEnd, "millbus"}]))
}

func newTable(heading string) *tabwriter.Writer {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, heading)
	return table
}
