// Command bench measures Millbus, unmodified Watermill and bare drivers side by side. Run it with scripts/bench.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"

	"github.com/millbus/millbus/internal/testing/servers"
)

var (
	rounds        = flag.Int("rounds", 5, "how often each measurement is repeated")
	only          = flag.String("only", "", "only the rows whose name holds one of these comma-separated texts")
	who           = flag.String("who", "", "only these comma-separated implementations, for profiling")
	profile       = flag.String("cpuprofile", "", "write a CPU profile to this file")
	showCPU       = flag.Bool("cpu", false, "print the processor time that each measurement cost for each message")
	scale         = flag.Bool("scale", false, "check that Millbus stays fast with large tables, old snapshots and slow handlers")
	variants      = flag.Bool("variants", false, "time Millbus on other stores, queue types and message sizes")
	order         = flag.Bool("order", false, "compare keyed with unkeyed messages, and time scheduled ones")
	operations    = flag.Bool("operations", false, "time the command line and the dashboard, and the cost of telemetry")
	database      = flag.Bool("database", false, "compare dbqueue with River and bare pgx")
	databaseScale = flag.Bool("database-scale", false, "time dbqueue with a large backlog, an open snapshot, other stores, fanout, replicas and two processes")
	workflows     = flag.Bool("workflows", false, "compare a saga step with a plain handler, and a request with a one-way message")
	history       = flag.Bool("history", false, "time the cost of a history, and its page and its pruning with 10,000,000 events")
	distance      = flag.Bool("distance", false, "run the main comparison with 1 ms each way to the database")
	services      = flag.Bool("bookstore", false, "time the Bookstore's services from outside")
)

var (
	started        []*servers.Server
	postgresServer = startOnce(servers.Postgres)
	mysqlServer    = startOnce(servers.MySQL)
	brokerServer   = startOnce(servers.RabbitMQ)
)

func startOnce(start func(...string) (*servers.Server, error)) func() *servers.Server {
	return sync.OnceValue(func() *servers.Server {
		server := must(start())
		started = append(started, server)
		return server
	})
}

func main() {
	if runConsumerProcess() {
		return
	}
	flag.Parse()
	log.SetFlags(0)
	defer func() {
		for _, server := range started {
			server.Remove()
		}
	}()
	if *profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(*profile))))
		defer pprof.StopCPUProfile()
	}
	asked := false
	for _, part := range []struct {
		flag *bool
		run  func()
	}{{scale, checkScale}, {order, checkOrder}, {variants, timeVariants}, {database, compareDatabaseQueues}, {databaseScale, checkDatabaseQueues}, {workflows, compareWorkflows}, {services, timeBookstore}, {operations, timeOperations}, {history, timeHistory}, {distance, compareAtDistance}} {
		if *part.flag {
			asked = true
			part.run()
		}
	}
	if !asked {
		compare()
	}
}

// build compiles one of the project's programs.
func build(path string) (program string, remove func()) {
	dir := must(os.MkdirTemp("", "millbus-bench"))
	program = filepath.Join(dir, filepath.Base(path))
	cmd := exec.Command("go", "build", "-o", program, path)
	cmd.Dir, cmd.Stderr = "..", os.Stderr
	check(cmd.Run())
	return program, func() { check(os.RemoveAll(dir)) }
}

func selected(list, name string) bool {
	return slices.ContainsFunc(strings.Split(list, ","), func(part string) bool { return strings.Contains(name, part) })
}

// check ends the benchmark at any error: a measurement from a run that went wrong means nothing.
func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// series is one measurement from each round.
type series []float64

func (s series) quantile(q float64) float64 {
	sorted := slices.Sorted(slices.Values(s))
	at := q * float64(len(s)-1)
	low := int(at)
	return sorted[low] + (at-float64(low))*(sorted[min(low+1, len(s)-1)]-sorted[low])
}

func (s series) median(format string) string {
	if len(s) == 0 {
		return "-"
	}
	return fmt.Sprintf(format, s.quantile(0.5))
}

// over returns the median and the range of the ratios of two series, round by round.
func (s series) over(other series) string {
	if len(s) == 0 || len(s) != len(other) {
		return "-"
	}
	ratios := make(series, len(s))
	for i := range s {
		ratios[i] = s[i] / other[i]
	}
	return fmt.Sprintf("%.2fx (%.2f-%.2f)", ratios.quantile(0.5), ratios.quantile(0), ratios.quantile(1))
}
