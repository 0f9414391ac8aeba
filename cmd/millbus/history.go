package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/internal/text"
)

type historyMessageView struct {
	*admin.HistoryMessage
	Headers map[string]binarySafeString `json:"headers,omitempty"`
	Body    *binarySafeString           `json:"body,omitempty"`
}

func (a *app) historyCommand() *cobra.Command {
	var correlationID, tenant string
	var others otherDatabases
	cmd := a.command("history", "Show each publish, attempt and outcome of a conversation, as a tree", func(ctx context.Context) error {
		if correlationID == "" {
			return usageError("name the conversation with --correlation-id")
		}
		services, err := others.findAllServices(ctx, a)
		if err != nil {
			return err
		}
		conversation, err := admin.ReadConversation(ctx, correlationID, tenant, services...)
		switch {
		case err != nil:
			return err
		case len(conversation.Messages) > 0:
			err = a.printConversation(conversation)
		case len(conversation.Gaps) == 0:
			return errors.New("no event has this correlation id; a service records events only with Config.History, and keeps them for that long")
		}
		return cmp.Or(err, joinGaps(conversation.Gaps))
	})
	cmd.Flags().StringVar(&correlationID, "correlation-id", "", "the conversation's correlation id")
	cmd.Flags().StringVar(&tenant, "tenant", "", "only this tenant's messages")
	return rejectEmptyFlags(others.addFlag(cmd), "tenant")
}

func joinGaps(gaps []string) error {
	if len(gaps) == 0 {
		return nil
	}
	return errors.New(strings.Join(gaps, "\n"))
}

func (a *app) printConversation(conversation admin.Conversation) error {
	if a.json {
		views := make([]historyMessageView, len(conversation.Messages))
		for i, m := range conversation.Messages {
			views[i].HistoryMessage = m
			if m.Envelope != nil {
				views[i].Headers, views[i].Body = toBinarySafe(m.Envelope.Headers), new(binarySafeString(m.Envelope.Body))
			}
		}
		return writeJSON(a.out, "", views, "\n")
	}
	const maxIndent = 12
	start, duration := conversation.GetSpan()
	var out strings.Builder
	fmt.Fprintf(&out, "%s over %s, from %s\n", text.Count(len(conversation.Messages), "message"), text.FormatPreciseDuration(duration), formatTime(start))
	for _, m := range conversation.Messages {
		indent := strings.Repeat("  ", min(m.Depth, maxIndent))
		fmt.Fprintf(&out, "\n%9s  %s%s", "", indent, text.Printable(formatHistoryMessage(m), ""))
		for _, e := range m.Events {
			fmt.Fprintf(&out, "\n%9s  %s- %s", "+"+text.FormatPreciseDuration(e.StartedAt.Sub(start)), indent, text.Printable(formatEvent(e), ""))
		}
	}
	return a.result(nil, "%s", &out)
}

func formatHistoryMessage(m *admin.HistoryMessage) string {
	line := m.Type + " " + m.ID
	if m.Tenant != "" {
		line += ", tenant " + m.Tenant
	}
	if m.IsCancelled {
		line += ", cancelled"
	}
	return line
}

func formatEvent(e admin.HistoryEvent) string {
	line := fmt.Sprintf("%s: %s %s", e.Service, e.FormatKind(), e.FormatDetails())
	if duration := e.GetDuration(); duration > 0 {
		line += " (" + text.FormatPreciseDuration(duration) + ")"
	}
	if e.Error != "" {
		line += ": " + e.Error
	}
	return line
}
