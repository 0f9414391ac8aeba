package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/internal/text"
)

func (a *app) statusCommand() *cobra.Command {
	return a.command("status", "Show backlogs, parked messages and dead letters; exit with 3 if any needs attention", func(ctx context.Context) error {
		services, err := a.services(ctx)
		if err != nil {
			return err
		}
		statuses, problems := a.readStatuses(ctx, services), 0
		for _, status := range statuses {
			problems += len(status.Problems)
		}
		if a.json {
			err = writeJSON(a.out, "", statuses, "\n")
		} else {
			err = a.printStatuses(statuses)
		}
		if err == nil && problems > 0 {
			return exitError{errors.New(text.Count(problems, "problem")), needsAttention}
		}
		return err
	})
}

// readStatuses leaves out other services' orphans under --service or --queue, except those of a former name.
func (a *app) readStatuses(ctx context.Context, services []*admin.Service) []admin.Status {
	statuses := admin.ReadStatuses(ctx, services...)
	if a.service == "" && a.queue == "" {
		return statuses
	}
	for i, s := range services {
		for _, problem := range s.ListOrphanProblems(ctx) {
			if !slices.Contains(statuses[i].Problems, problem) {
				statuses[i].Problems = append(statuses[i].Problems, problem)
			}
		}
	}
	return statuses[:len(services)]
}

func formatOptional(count *int) any {
	if count == nil {
		return "-"
	}
	return *count
}

func (a *app) printStatuses(statuses []admin.Status) error {
	outboxes := a.newListing("SERVICE", "PENDING", "HELD", "WAITING", "OLDEST", "SCHEDULED")
	listeners := a.newListing("SERVICE", "LISTENER", "QUEUED", "CONSUMERS", "REPLICAS", "PARKED", "WAITING", "DEAD LETTERS", "KEPT IN", "STATE")
	var orphans, problems string
	for _, s := range statuses {
		if b := s.Outbox; b != nil && s.Scheduled != nil {
			outboxes.row([]any{s.Service, b.Pending, b.Held, b.Waiting, text.Duration(b.OldestAge), *s.Scheduled})
		}
		for _, l := range s.Listeners {
			var parked, waiting, dead any = "-", "-", "?"
			if l.Inbox != nil {
				parked, waiting = l.Inbox.Parked, l.Inbox.Waiting
			}
			switch {
			case l.DeadLetters != nil:
				dead = *l.DeadLetters
			case l.HasOtherReader:
				dead = "being read"
			case a.brokerURL == "":
				dead = "needs --broker"
			}
			listeners.row([]any{s.Service, l.Queue, formatOptional(l.Queued), formatOptional(l.Consumers), formatOptional(l.Replicas), parked, waiting, dead, cmp.Or(l.DeadLetterQueue, "the table"), cmp.Or(l.FormatState(), "-")})
		}
		for _, orphan := range s.Orphans {
			orphans += "\n" + text.Printable(fmt.Sprintf("Not running: %s, with %s", orphan.Owner, orphan.Summary()), "")
		}
		for _, queue := range s.UnusedQueues {
			orphans += "\n" + text.Printable(fmt.Sprintf("No listener: queue %q, with %s", queue.Name, text.Count(queue.MessageCount, "message")), "")
		}
		for _, unknown := range s.Unknowns {
			problems += "\n" + text.Printable(fmt.Sprintf("? %s: %s", s.Service, unknown), "")
		}
		for _, problem := range s.Problems {
			problems += "\n" + text.Printable(fmt.Sprintf("! %s: %s", s.Service, problem), "")
		}
	}
	return cmp.Or(outboxes.end(nil), a.result(nil, ""), listeners.end(nil), a.result(nil, "%s%s", orphans, cmp.Or(problems, "\nNothing needs attention.")))
}
