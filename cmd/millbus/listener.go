package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/internal/text"
)

func (a *app) listenerCommand() *cobra.Command {
	var reason string
	var duration time.Duration
	pause := a.command("pause", "Stop a listener's attempts on every replica; its messages wait", func(ctx context.Context) error {
		if strings.TrimSpace(reason) == "" {
			return usageError("say why with --reason")
		}
		l, err := a.findStoredListener(ctx)
		if err == nil {
			err = l.Pause(ctx, reason, duration)
		}
		if err != nil {
			return err
		}
		end := "until \"millbus listener resume\""
		if duration > 0 {
			end = fmt.Sprint("for ", duration)
		}
		return a.result(map[string]any{"queue": l.Queue, "paused": true}, "%s is paused %s", text.Printable(l.Queue, ""), end)
	})
	pause.Flags().StringVar(&reason, "reason", "", "why, as health, status and the dashboard will show it")
	pause.Flags().Var(age{&duration}, "for", "resume after this time, such as 10m")

	resume := a.command("resume", "End a listener's pause", func(ctx context.Context) error {
		l, err := a.findStoredListener(ctx)
		if err != nil {
			return err
		}
		wasPaused, err := l.Resume(ctx)
		if err != nil {
			return err
		}
		outcome := "was not paused"
		if wasPaused {
			outcome = "is resumed"
		}
		return a.result(map[string]any{"queue": l.Queue, "paused": false, "was_paused": wasPaused}, "%s %s", text.Printable(l.Queue, ""), outcome)
	})
	return group("listener", "Pause or resume a listener", pause, resume)
}

// findStoredListener returns the one listener on the database that --queue and --service name.
func (a *app) findStoredListener(ctx context.Context) (*admin.Listener, error) {
	if a.databaseURL == "" || a.queue == "" {
		return nil, usageError("name the database with --db, and the listener's queue with --queue")
	}
	s, err := a.findServiceOfQueue(ctx, a.queue)
	if err != nil {
		return nil, err
	}
	return s.Listeners[0], nil
}

// findServiceOfQueue returns the service, with only that queue's listener.
func (a *app) findServiceOfQueue(ctx context.Context, queue string) (*admin.Service, error) {
	services, err := a.findStoredServices(ctx, queue)
	if err != nil {
		return nil, err
	}
	return requireSingle(services, "--service", func(s *admin.Service) string { return s.Name })
}
