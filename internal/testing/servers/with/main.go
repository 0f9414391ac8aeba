// Command with runs a command with a PostgreSQL, a MySQL and a RabbitMQ server. It starts those that the
// environment does not name, and removes them afterwards.
package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/millbus/millbus/internal/testing/servers"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(command []string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	// No test crashes a shared server, and each DROP DATABASE would otherwise wait for a checkpoint.
	kinds := map[string]func() (*servers.Server, error){
		servers.PostgresVariable: func() (*servers.Server, error) { return servers.Postgres("fsync=off", "full_page_writes=off") },
		servers.MySQLVariable: func() (*servers.Server, error) {
			return servers.MySQL("--innodb-flush-log-at-trx-commit=0", "--sync-binlog=0", "--innodb-doublewrite=0", "--innodb-file-per-table=0")
		},
		servers.RabbitMQVariable: func() (*servers.Server, error) { return servers.RabbitMQ() },
	}
	started := make(chan *servers.Server, len(kinds))
	defer func() {
		for len(started) > 0 {
			(<-started).Remove()
		}
	}()
	var starting errgroup.Group
	for variable, start := range kinds {
		if os.Getenv(variable) != "" {
			continue
		}
		starting.Go(func() error {
			server, err := start()
			if err != nil {
				return err
			}
			started <- server
			fmt.Fprintf(os.Stderr, "Started %s=%s\n", variable, server.URL)
			return os.Setenv(variable, server.URL)
		})
	}
	if err := starting.Wait(); err != nil {
		return err
	}

	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd.Run()
}
