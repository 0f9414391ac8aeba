package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/text"
)

type letterView struct {
	ID            binarySafeString            `json:"id"`
	Fingerprint   deadletter.Fingerprint      `json:"fingerprint"`
	Type          binarySafeString            `json:"type"`
	Tenant        binarySafeString            `json:"tenant,omitempty"`
	ErrorType     string                      `json:"error_type"`
	Error         string                      `json:"error"`
	FailedAt      time.Time                   `json:"failed_at,omitzero"`
	Attempts      int                         `json:"attempts"`
	Queue         string                      `json:"queue"`
	HookCommitted bool                        `json:"hook_committed,omitempty"`
	HookError     string                      `json:"hook_error,omitempty"`
	Headers       map[string]binarySafeString `json:"headers"`
	Body          binarySafeString            `json:"body"`
}

func viewOf(l deadletter.Letter) letterView {
	return letterView{binarySafeString(l.ID), l.Fingerprint(), binarySafeString(l.Type()), binarySafeString(l.Tenant()), l.ErrorType, l.Error, l.FailedAt, l.Attempts, l.Queue(), l.HookCommitted, l.HookError, toBinarySafe(l.Headers), binarySafeString(l.Body)}
}

type letterOperation func(*deadletter.Queue, context.Context, deadletter.Selection) (deadletter.Report, error)

func (a *app) dlqCommand() *cobra.Command {
	command := func(name, summary string, work func(context.Context, *admin.Listener, *selectionFlags) error) (*cobra.Command, *selectionFlags) {
		c := &selectionFlags{}
		cmd := a.command(name, summary, func(ctx context.Context) error {
			l, err := a.listener(ctx)
			if err != nil {
				return err
			}
			if _, err := l.DeadLetters.Count(ctx); errors.Is(err, deadletter.ErrOtherReader) { // work reports any other error
				return cmp.Or(work(ctx, l, c), err)
			}
			return work(ctx, l, c)
		})
		cmd.Flags().StringVar(&c.Group, "group", "", "only this group, as \"dlq groups\" names it")
		cmd.Flags().Var(count{&c.Within}, "within", "look only at this many letters, from the oldest on")
		return cmd, c
	}
	reading := func(name, summary string, limit int, work func(context.Context, *admin.Listener, *selectionFlags) error) (*cobra.Command, *selectionFlags) {
		cmd, c := command(name, summary, work)
		return c.addFlags(cmd, limit), c
	}
	changing := func(name, summary, done string, operation letterOperation) (*cobra.Command, *selectionFlags) {
		cmd, c := command(name, summary, func(ctx context.Context, l *admin.Listener, c *selectionFlags) error {
			return a.changeLetters(ctx, l, c, name, done, operation)
		})
		return c.addChangeFlags(cmd), c
	}

	list, _ := reading("list", "List dead letters, and leave them where they are", deadletter.DefaultScanLimit, a.listLetters)
	groups, _ := reading("groups", "Count dead letters by type and error", 0, a.groupLetters)
	export, _ := reading("export", "Write dead letters whole, as one JSON object a line", 0, a.exportLetters)
	show, shown := reading("show [ID]", "Show a dead letter's failure, headers, body and stack", 1, a.showLetters)
	shown.acceptID(show)
	replay, replayed := changing("replay", "Send dead letters back to their listener", "replayed", (*deadletter.Queue).Replay)
	replay.Flags().BoolVar(&replayed.ConfirmCompensated, "confirm-compensated", false, "also replay letters whose dead-letter hook has committed")
	discard, _ := changing("discard", "Delete dead letters", "discarded", (*deadletter.Queue).Discard)
	return group("dlq", "Look at dead letters, and replay or discard them", list, groups, show, export, replay, discard)
}

// withProgress reports once a second on work that takes longer than that.
func (a *app) withProgress(l *admin.Listener) *deadletter.Queue {
	last := time.Now()
	return l.DeadLetters.WithProgress(func(report deadletter.Report) {
		if time.Since(last) >= time.Second {
			last = time.Now()
			fmt.Fprintf(a.errOut, "So far: %d looked at, %d done\n", report.Seen, report.Done)
		}
	})
}

func (a *app) listLetters(ctx context.Context, l *admin.Listener, c *selectionFlags) error {
	depth, err := l.DeadLetters.Depth(ctx)
	if err != nil {
		return err
	}
	list := a.newListing("ID", "TYPE", "AGE", "ATTEMPTS", "FINGERPRINT", "TENANT", "ERROR")
	report, err := a.withProgress(l).Each(ctx, c.Selection, func(letter deadletter.Letter) error {
		view := viewOf(letter)
		return list.add(view, text.Name(letter.ID), text.Truncate(letter.Type(), 80), ago(letter.FailedAt), letter.Attempts, view.Fingerprint, formatTenant(letter.Tenant()), text.Truncate(formatLetterError(letter), 120))
	})
	if err := list.end(err); err != nil {
		return err
	}
	if c.Within > 0 || report.Done == c.Limit {
		a.noteCoverage(report.Seen, depth)
	}
	return checkUnseen(report)
}

func formatLetterError(letter deadletter.Letter) string {
	if letter.HookCommitted {
		return "(hook committed) " + letter.Error
	}
	return letter.Error
}

func (a *app) noteCoverage(seen, depth int) {
	if seen < depth {
		fmt.Fprintf(a.errOut, "This covers the first %d of %d dead letters; --limit and --within change that.\n", seen, depth)
	}
}

func checkUnseen(report deadletter.Report) error {
	if report.Unseen > 0 {
		return fmt.Errorf("%s could not be seen, as another reader had them", text.Count(report.Unseen, "dead letter"))
	}
	return nil
}

func (a *app) groupLetters(ctx context.Context, l *admin.Listener, c *selectionFlags) error {
	survey, err := a.withProgress(l).Survey(ctx, c.Selection)
	list := a.newListing("GROUP", "COUNT", "LATEST", "TYPE", "ERROR")
	for i := 0; i < len(survey.Groups) && err == nil; i++ {
		g := survey.Groups[i]
		err = list.add(g, g.ID, g.Count, ago(g.Latest), g.Type, g.Error)
	}
	if err := list.end(err); err != nil {
		return err
	}
	if c.Within > 0 || survey.Selected == c.Limit {
		a.noteCoverage(survey.Seen, survey.Depth)
	}
	if survey.Ungrouped > 0 {
		fmt.Fprintf(a.errOut, "%s in further groups are not shown.\n", text.Count(survey.Ungrouped, "dead letter"))
	}
	return checkUnseen(deadletter.Report{Unseen: survey.Unseen})
}

func (a *app) exportLetters(ctx context.Context, l *admin.Listener, c *selectionFlags) error {
	report, err := a.withProgress(l).Each(ctx, c.Selection, func(letter deadletter.Letter) error {
		return writeJSON(a.out, "", viewOf(letter), "\n")
	})
	return cmp.Or(err, checkUnseen(report), c.checkFound(report.Done))
}

func (a *app) showLetters(ctx context.Context, l *admin.Listener, c *selectionFlags) error {
	report, err := a.withProgress(l).Each(ctx, c.Selection, func(letter deadletter.Letter) error {
		if a.json {
			return writeJSON(a.out, "", viewOf(letter), "\n")
		}
		return cmp.Or(a.printMessage(letter.Original(), [][]any{
			{"Fingerprint", letter.Fingerprint()}, {"Type", letter.Type()}, {"Queue", letter.Queue()}, {"Failed", ago(letter.FailedAt) + " ago"},
			{"Attempts", letter.Attempts}, {"Error type", letter.ErrorType}, {"Error", letter.Error}, {"Hook committed", letter.HookCommitted},
			{"Hook error", cmp.Or(letter.HookError, "-")},
		}), a.result(nil, "\nStack\n%s", text.Printable(letter.Stack, "\n\t")))
	})
	if err == nil && report.Done == 0 {
		return cmp.Or(checkUnseen(report), errors.New("no dead letter matches"))
	}
	return err
}

func (a *app) changeLetters(ctx context.Context, l *admin.Listener, c *selectionFlags, verb, done string, operation letterOperation) error {
	if err := c.check(); err != nil {
		return err
	}
	if c.dryRun {
		return a.listLetters(ctx, l, c)
	}
	selection, err := a.confirmSelection(c, verb, "dead letter", l.Queue, func() ([]deadletter.Fingerprint, error) {
		return a.withProgress(l).Fingerprints(ctx, c.Selection)
	})
	if err != nil {
		return err
	}
	report, err := operation(a.withProgress(l), ctx, selection)
	if errors.Is(err, deadletter.ErrCompensated) {
		return fmt.Errorf("%s %s, and %w\nCheck what the hook did, then repeat the command with --confirm-compensated", text.Count(report.Done, "dead letter"), done, err)
	}
	if err != nil && report.Seen == 0 {
		return err
	}
	return cmp.Or(err, checkUnseen(report), c.checkFound(report.Done), a.result(report, "%s %s", text.Count(report.Done, "dead letter"), done))
}
