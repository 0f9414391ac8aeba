package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
)

func (a *app) moveCommand() *cobra.Command {
	service := a.newMoveCommand("service OLD NEW", "Move the rows of a service and of its listeners",
		func(_ context.Context, oldName, newName string) (from, to admin.Owner, err error) {
			return admin.Owner{Service: oldName}, admin.Owner{Service: newName}, nil
		})
	var toService string
	listener := a.newMoveCommand("listener OLD_QUEUE NEW_QUEUE", "Move the rows of a listener",
		func(ctx context.Context, oldQueue, newQueue string) (from, to admin.Owner, err error) {
			s, err := a.findServiceOfQueue(ctx, oldQueue)
			if err != nil {
				return from, to, err
			}
			return admin.Owner{Service: s.Name, Listener: oldQueue}, admin.Owner{Service: cmp.Or(toService, s.Name), Listener: newQueue}, nil
		})
	listener.Flags().StringVar(&toService, "to-service", "", "the service that has the new listener; the default is the same one")
	return group("move", "Move stored rows to the new name of a service or of a listener's queue", service, listener)
}

func (a *app) newMoveCommand(usage, summary string, resolveNames func(ctx context.Context, oldName, newName string) (from, to admin.Owner, err error)) *cobra.Command {
	var names []string
	var dryRun, yes bool
	cmd := a.command(usage, summary, func(ctx context.Context) error {
		if err := checkFiles(a.databaseURL, a.brokerURL); err != nil {
			return err
		}
		s, err := a.openStore()
		if err != nil {
			return err
		}
		from, to, err := resolveNames(ctx, names[0], names[1])
		if err != nil {
			return err
		}
		return a.runMove(ctx, admin.Move{DB: sqldb.Unwrap(s).DB, From: from, To: to}, dryRun, yes)
	})
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		names = args
		if len(args) != 2 || args[0] == "" || args[1] == "" {
			return fmt.Errorf("%q takes two arguments that are not empty: the old name and the new name", cmd.CommandPath())
		}
		return nil
	}
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "count the rows, and change nothing")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask on a terminal")
	return cmd
}

func (a *app) runMove(ctx context.Context, move admin.Move, dryRun, yes bool) error {
	orphans, err := move.Preview(ctx)
	if err != nil {
		return err
	}
	orphans = append([]admin.Orphan{}, orphans...) // JSON has [] for none
	var counts string
	for _, orphan := range orphans {
		counts += text.Printable(fmt.Sprintf("%s: %s", orphan.Owner, orphan.Summary()), "") + "\n"
	}
	if dryRun {
		return a.result(orphans, "%sNothing was changed", counts)
	}
	if a.shouldPrompt(yes) {
		fmt.Fprint(a.errOut, counts)
		if err := a.prompt(fmt.Sprintf("Really move %s to %s?", move.From, move.To)); err != nil {
			return err
		}
	}
	if err := move.Run(ctx); err != nil {
		return fmt.Errorf("%w\nSome rows may have been moved; the same command moves the rest", err)
	}
	if move.From.Listener != move.To.Listener {
		fmt.Fprintf(a.errOut, "The broker's queue %q, its bindings and its dead-letter queue were not changed.\n", move.From.Listener)
	}
	return a.result(orphans, "%sMoved to %s", counts, move.To)
}
