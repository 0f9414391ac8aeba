package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/transport/rabbitmq"
)

func (a *app) relayCommand() *cobra.Command {
	var once, quorum, verifyOnly bool
	cmd := a.command("relay", "Send a service's outbox to the broker, until interrupted", func(ctx context.Context) (err error) {
		if a.brokerURL == "" {
			return usageError("name the broker with --broker or MILLBUS_BROKER")
		}
		if a.service == "" { // a named one may not have started yet
			service, err := a.withOutbox(ctx)
			if err != nil {
				return err
			}
			a.service = service.Name
		}
		s, err := a.openStore()
		if err != nil {
			return err
		}
		var options []rabbitmq.Option
		if quorum {
			options = append(options, rabbitmq.QuorumQueues())
		}
		if verifyOnly {
			options = append(options, rabbitmq.VerifyOnly())
		}
		broker, err := a.newTransport(options...)
		if err != nil {
			return err
		}
		b, err := bus.New(s, broker, bus.Config{Service: a.service, Logger: a.logger(), Relay: outbox.RelayConfig{Disabled: once}})
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, b.Stop()) }()
		if err := b.Start(ctx); err != nil {
			return err
		}
		if once {
			sent, err := b.RelayOnce(ctx)
			return errors.Join(err, a.result(map[string]int{"sent": sent}, "%s sent", text.Count(sent, "message")))
		}
		fmt.Fprintln(a.errOut, "Relaying the outbox of", a.service)
		<-ctx.Done()
		return nil
	})
	cmd.Flags().BoolVar(&once, "once", false, "send what is waiting, and exit")
	cmd.Flags().BoolVar(&quorum, "quorum", false, "declare the queues that routes name as quorum queues")
	cmd.Flags().BoolVar(&verifyOnly, "verify-only", false, "declare nothing on the broker")
	return cmd
}

func (a *app) uiCommand() *cobra.Command {
	var address string
	var config dashboard.Config
	var others otherDatabases
	cmd := a.command("ui", "Serve the dashboard on this machine, until interrupted", func(ctx context.Context) error {
		if !text.IsLoopback(address) {
			return usageError("the dashboard has no login, so --addr must be on loopback; reach it through a tunnel, or mount it in your service")
		}
		servers, err := a.openServers(ctx)
		if err != nil {
			return err
		}
		findOthers, err := others.open(a, servers.Broker)
		if err != nil {
			return err
		}
		config.FindServices = func(ctx context.Context) ([]*admin.Service, error) {
			services, err := a.findServices(ctx, servers, a.queue)
			more, othersErr := findOthers(ctx)
			return mergeServices(services, more), cmp.Or(err, othersErr)
		}
		services, err := config.FindServices(ctx)
		if err != nil {
			return err
		}
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return err
		}
		server := &http.Server{Handler: dashboard.New(config, services...), ReadHeaderTimeout: 10 * time.Second}
		defer context.AfterFunc(ctx, func() { _ = server.Close() })()
		fmt.Fprintf(a.out, "The dashboard is at http://%s/\n", listener.Addr())
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	cmd.Flags().StringVar(&address, "addr", "127.0.0.1:8089", "where to listen")
	cmd.Flags().BoolVar(&config.AllowActions, "allow-actions", false, "allow replaying, retrying, discarding and pausing")
	return others.addFlag(cmd)
}
