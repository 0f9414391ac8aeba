package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

var (
	// passwordPattern matches a URL, a keyword DSN or a MySQL DSN that has a password.
	passwordPattern = regexp.MustCompile(`(?is)://.*:.*@|:.*@((tcp[46]?|unix)[(/]|[(/])|password\s*=`)
	commandPattern  = regexp.MustCompile(`^[\w-]+$`)

	addressFlags = []string{"--db", "--other-db", "--broker"}
	// searchArguments take text to find in messages, which no error repeats.
	searchArguments = []string{"--id", "--error", "--body", "--correlation-id", "--type", "show"}
)

// checkForMisplacedPassword runs before parsing, because the errors of the parser and of the commands repeat
// their arguments.
func checkForMisplacedPassword(args []string) error {
	allowed := slices.Concat(addressFlags, searchArguments)
	for i, arg := range args {
		flag, _, _ := strings.Cut(arg, "=")
		isAllowed := slices.Contains(allowed, flag) || i > 0 && slices.Contains(allowed, args[i-1])
		if !isAllowed && passwordPattern.MatchString(arg) {
			return usageError("argument %d contains a password; pass an address with --db or --broker", i+1)
		}
	}
	return nil
}

// rejectArguments is cobra.NoArgs, but it repeats only what could be a mistyped command. Any other argument may be
// part of a password that the shell split.
func rejectArguments(cmd *cobra.Command, args []string) error {
	switch {
	case len(args) == 0:
		return nil
	case cmd.HasSubCommands() && commandPattern.MatchString(args[0]):
		return cobra.NoArgs(cmd, args)
	}
	return fmt.Errorf("%q takes no arguments; pass an address with --db or --broker, in quotes if it has spaces", cmd.CommandPath())
}
