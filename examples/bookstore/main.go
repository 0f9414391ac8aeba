// Command bookstore is five services on Millbus: Catalog, Ordering, Inventory, Payments and Notifications. With no
// arguments it takes a tour of them, which needs only Go.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/jmoiron/sqlx"
	"github.com/spf13/cobra"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/catalog"
	"github.com/millbus/millbus/examples/bookstore/internal/web"
	"github.com/millbus/millbus/examples/bookstore/inventory"
	"github.com/millbus/millbus/examples/bookstore/notifications"
	"github.com/millbus/millbus/examples/bookstore/ordering"
	"github.com/millbus/millbus/examples/bookstore/payments"
	"github.com/millbus/millbus/examples/bookstore/tour"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/brokerurl"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := newCommand().ExecuteContext(ctx)
	stop()
	if err != nil {
		os.Exit(1)
	}
}

func newCommand() *cobra.Command {
	takeTour := func(cmd *cobra.Command, databaseURL, brokerURL string) error {
		return tour.Run(cmd.Context(), cmd.OutOrStdout(), databaseURL, brokerURL)
	}
	root := sandboxCommand("bookstore", "Five services on Millbus; with no command, takes the tour", takeTour)
	root.SilenceUsage, root.CompletionOptions.DisableDefaultCmd = true, true
	root.AddCommand(
		sandboxCommand("tour", "Walk through the services, checking each step", takeTour),
		sandboxCommand("serve", "Run all the services until Ctrl-C", serve),
		serviceCommand("catalog", "127.0.0.1:8081", true, func(ctx context.Context, db *sqlx.DB, broker transport.Transport, config bus.Config) (web.Service, error) {
			return catalog.New(ctx, db, broker, config)
		}),
		orderingCommand(),
		serviceCommand("inventory", "127.0.0.1:8084", true, func(ctx context.Context, db *sqlx.DB, broker transport.Transport, config bus.Config) (web.Service, error) {
			return inventory.New(ctx, db, broker, config)
		}),
		serviceCommand("payments", "127.0.0.1:8085", true, func(ctx context.Context, db *sqlx.DB, broker transport.Transport, config bus.Config) (web.Service, error) {
			return payments.New(ctx, db, broker, config)
		}),
		serviceCommand("notifications", "127.0.0.1:8083", false, func(_ context.Context, _ *sqlx.DB, broker transport.Transport, config bus.Config) (web.Service, error) {
			return notifications.New(broker, config)
		}),
	)
	return root
}

func orderingCommand() *cobra.Command {
	settings := ordering.Settings{BooksTable: "books"}
	cmd := serviceCommand("ordering", "127.0.0.1:8082", true, func(ctx context.Context, db *sqlx.DB, broker transport.Transport, config bus.Config) (web.Service, error) {
		if settings.PaymentTimeout <= 0 {
			return nil, fmt.Errorf("--payment-timeout is %v, and must be above 0", settings.PaymentTimeout)
		}
		return ordering.New(ctx, db, settings, broker, config)
	})
	cmd.Flags().DurationVar(&settings.PaymentTimeout, "payment-timeout", ordering.DefaultPaymentTimeout, "how long a checkout waits for its payment, from the reservation")
	return cmd
}

func sandboxCommand(name, summary string, run func(cmd *cobra.Command, databaseURL, brokerURL string) error) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: summary, Args: cobra.NoArgs}
	databaseURL := cmd.Flags().String("db", "", "a postgres:// or mysql:// server on which to create and drop databases (default: SQLite files)")
	brokerURL := cmd.Flags().String("broker", "", "an amqp://, postgres:// or mysql:// server on which to create and delete queues, or db for one database with all tables and queues (default: a file)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return run(cmd, *databaseURL, *brokerURL) }
	return cmd
}

func serviceCommand(name, defaultAddr string, hasDB bool, build func(context.Context, *sqlx.DB, transport.Transport, bus.Config) (web.Service, error)) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: "Run the " + name + " service", Args: cobra.NoArgs}
	addr := cmd.Flags().String("addr", defaultAddr, "where to answer HTTP")
	brokerURL := cmd.Flags().String("broker", "local:queues.db", "amqp://…, amqps://…, local:PATH, or the postgres://… or mysql://… URL of a database that the services share")
	var databaseURL string
	if hasDB {
		cmd.Flags().StringVar(&databaseURL, "db", "sqlite:"+name+".db", "postgres://…, mysql://… or sqlite:PATH")
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		var db *sqlx.DB
		if hasDB {
			if db, err = dburl.Open(databaseURL); err != nil {
				return err
			}
			defer func() { err = errors.Join(err, db.Close()) }()
		}
		server, err := web.Serve(cmd.Context(), *addr, bus.Config{}, func(config bus.Config) (web.Service, error) {
			return build(cmd.Context(), db, brokerurl.New(*brokerURL), config)
		})
		if err != nil {
			return err
		}
		fmt.Fprintf(cmd.OutOrStdout(), "%s answers on %s\n", name, server.URL)
		<-cmd.Context().Done()
		return server.Stop()
	}
	return cmd
}
