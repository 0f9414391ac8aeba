package main

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"

	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/text"
)

// selectionFlags holds the flags that pick messages, and those that guard a change to them.
type selectionFlags struct {
	deadletter.Selection
	dryRun, yes bool
}

func (c *selectionFlags) addFlags(cmd *cobra.Command, limit int) *cobra.Command {
	flags := cmd.Flags()
	flags.StringArrayVar(&c.IDs, "id", nil, "only the message with this id; may be repeated")
	flags.Var(fingerprints{&c.Fingerprints}, "fingerprint", "only the one message that a list shows with this fingerprint; may be repeated")
	flags.StringVar(&c.Type, "type", "", "only this wire name")
	flags.StringVar(&c.Tenant, "tenant", "", "only this tenant's")
	flags.StringVar(&c.CorrelationID, "correlation-id", "", "only messages with this correlation id")
	flags.StringVar(&c.Body, "body", "", "only bodies that hold this text, in any letter case")
	flags.StringVar(&c.Error, "error", "", "only errors that hold this text, in any letter case")
	flags.Var(age{&c.OlderThan}, "older-than", "only older than this, such as 90m or 7d")
	flags.Var(age{&c.NewerThan}, "newer-than", "only newer than this")
	flags.Var(count{&c.Limit}, "limit", "stop after this many; 0 for no limit")
	c.OnEncryptedBody = sync.OnceFunc(func() { cmd.PrintErrln("--body skips encrypted bodies, and this list has some.") })
	c.Limit, flags.Lookup("limit").DefValue = limit, strconv.Itoa(limit)
	return rejectEmptyFlags(cmd, "type", "tenant", "error", "group", "body", "correlation-id")
}

// acceptID lets a command take an id as its argument.
func (c *selectionFlags) acceptID(cmd *cobra.Command) *cobra.Command {
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		c.IDs = append(c.IDs, args...)
		return cobra.MaximumNArgs(1)(cmd, args)
	}
	return cmd
}

// rejectEmptyFlags keeps an unset shell variable from widening a selection.
func rejectEmptyFlags(cmd *cobra.Command, names ...string) *cobra.Command {
	cmd.PreRunE = func(*cobra.Command, []string) error {
		for _, name := range names {
			if flag := cmd.Flags().Lookup(name); flag != nil && flag.Changed && flag.Value.String() == "" {
				return fmt.Errorf("--%s is empty", name)
			}
		}
		return nil
	}
	return cmd
}

func (c *selectionFlags) addChangeFlags(cmd *cobra.Command) *cobra.Command {
	flags := c.addFlags(cmd, 0).Flags()
	flags.BoolVar(&c.All, "all", false, "select every message")
	flags.BoolVar(&c.dryRun, "dry-run", false, "list what is selected, and change nothing")
	flags.BoolVarP(&c.yes, "yes", "y", false, "do not ask on a terminal")
	return cmd
}

func (c *selectionFlags) check() error {
	if !c.HasCriteria() {
		return usageError("select with --id, --fingerprint, --type, --tenant, --correlation-id, --body, --error, --older-than or --newer-than, or give --all")
	}
	return nil
}

// shouldPrompt reports whether a change needs a confirmation, which only a terminal can give.
func (a *app) shouldPrompt(yes bool) bool {
	file, isFile := a.in.(*os.File)
	return !yes && isFile && isatty.IsTerminal(file.Fd())
}

func (a *app) prompt(question string) error {
	fmt.Fprint(a.errOut, text.Printable(question, ""), " [y/N] ")
	answer, _ := bufio.NewReader(a.in).ReadString('\n') // no input is a refusal
	if !strings.HasPrefix(strings.ToLower(answer), "y") {
		return errors.New("nothing was changed")
	}
	return nil
}

// confirmSelection returns the selection to act on. On a terminal it prompts with the number of matching messages,
// and the result selects only those.
func (a *app) confirmSelection(c *selectionFlags, verb, noun, owner string, findFingerprints func() ([]deadletter.Fingerprint, error)) (deadletter.Selection, error) {
	if !a.shouldPrompt(c.yes) {
		return c.Selection, nil
	}
	found, err := findFingerprints()
	if err == nil && len(found) > 0 {
		err = a.prompt(fmt.Sprintf("Really %s %s of %s?", verb, text.Count(len(found), noun), owner))
	}
	return deadletter.Selection{IDs: c.IDs, Fingerprints: found, ConfirmCompensated: c.ConfirmCompensated}, err
}

// checkFound fails if ids or fingerprints were given and fewer messages were found.
func (c *selectionFlags) checkFound(foundCount int) error {
	idCount := len(slices.Compact(slices.Sorted(slices.Values(c.IDs))))
	switch {
	case c.Limit > 0 && foundCount >= c.Limit:
		return nil
	case foundCount < idCount:
		return fmt.Errorf("found %d of the %d ids given", foundCount, idCount)
	case foundCount < len(c.Fingerprints):
		return fmt.Errorf("found %d of the %d fingerprints given", foundCount, len(c.Fingerprints))
	}
	return nil
}

// fingerprints is a flag that may be repeated.
type fingerprints struct{ values *[]deadletter.Fingerprint }

func (f fingerprints) Set(value string) error {
	*f.values = append(*f.values, deadletter.Fingerprint(value))
	return nil
}

func (fingerprints) String() string { return "" }
func (fingerprints) Type() string   { return "string" }

// age is a flag for a duration above zero, which may be in days.
type age struct{ *time.Duration }

func (a age) Set(value string) (err error) {
	days, inDays := strings.CutSuffix(value, "d")
	if inDays {
		value = days + "h"
	}
	*a.Duration, err = time.ParseDuration(value)
	if inDays {
		*a.Duration = 24 * min(*a.Duration, 100_000*time.Hour)
	}
	if err != nil || *a.Duration <= 0 {
		return errors.New("give a time above zero, such as 90m or 7d")
	}
	return nil
}

func (age) Type() string { return "age" }

// count is a flag for a number that is not negative.
type count struct{ n *int }

func (c count) Set(value string) (err error) {
	if *c.n, err = strconv.Atoi(value); err != nil || *c.n < 0 {
		return errors.New("give a whole number, 0 or more")
	}
	return nil
}

func (c count) String() string { return strconv.Itoa(*c.n) }
func (count) Type() string     { return "count" }
