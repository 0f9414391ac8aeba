// Command millbus shows why messages are stuck, and resolves the cause. Run "millbus help" for its commands.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/internal/text"
)

// Exit codes.
const (
	failed         = 1
	badUsage       = 2
	needsAttention = 3
)

// exitError is an error with an exit code other than [failed].
type exitError struct {
	error
	code int
}

func usageError(format string, args ...any) error {
	return exitError{fmt.Errorf(format, args...), badUsage}
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	os.Exit(run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, in io.Reader, out, errOut io.Writer) int {
	a := &app{in: in, out: out, errOut: errOut}
	root := group("millbus", "Operate services that run on Millbus",
		a.statusCommand(), a.migrateCommand(), a.relayCommand(), a.outboxCommand(), a.scheduledCommand(), a.scheduleCommand(), a.sagaCommand(),
		a.historyCommand(), a.asyncAPICommand(), a.parkedCommand(), a.dlqCommand(), a.listenerCommand(), a.queueCommand(), a.moveCommand(), a.uiCommand())
	root.Long = "Operate services that run on Millbus.\n\n" +
		"Each global flag can also be set in the environment: --db as MILLBUS_DB, --table-prefix as MILLBUS_TABLE_PREFIX.\n" +
		"Exit codes: 0 done, 1 failed or done only in part, 2 bad usage, 3 a check found something that needs attention."
	root.SilenceUsage, root.SilenceErrors = true, true
	a.addFlags(root)
	root.SetArgs(args)
	root.SetOut(out)
	root.SetErr(errOut)

	err := checkForMisplacedPassword(args)
	if err == nil {
		err = errors.Join(root.ExecuteContext(ctx), a.close())
	}
	if err == nil {
		return 0
	}
	fmt.Fprintln(errOut, "millbus:", strings.ReplaceAll(text.Printable(err.Error(), "\n"), "\n", "\n  "))
	if exit, ok := errors.AsType[exitError](err); ok {
		return exit.code
	}
	if !a.argsParsed {
		return badUsage
	}
	return failed
}

// group returns a command that only holds others, and refuses any word that is not one of them.
func group(name, summary string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: summary, Args: rejectArguments, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(commands...)
	return cmd
}

func (a *app) command(name, summary string, work func(context.Context) error) *cobra.Command {
	return &cobra.Command{Use: name, Short: summary, Args: rejectArguments, ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := readEnvironment(cmd.Root()); err != nil {
				return err
			}
			a.argsParsed = true
			return work(cmd.Context())
		}}
}
