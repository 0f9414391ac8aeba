package dashboard

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/history"
	"github.com/millbus/millbus/internal/telemetry"
)

// maxIndent keeps a long chain within the page.
const maxIndent = 8

// timeline is a conversation, and the time that it spans.
type timeline struct {
	admin.Conversation
	Start    time.Time
	Duration time.Duration

	formatBody func(contracts.Envelope, string) string
}

func (d *dashboard) loadHistory(ctx context.Context, v *view) (err error) {
	correlationID := strings.TrimSpace(v.Query.Get("correlation_id"))
	if correlationID == "" {
		return nil
	}
	t := &timeline{formatBody: d.formatBody}
	t.Conversation, err = admin.ReadConversation(ctx, correlationID, v.Query.Get("tenant"), v.Services...)
	t.Start, t.Duration = t.GetSpan()
	v.Timeline = t
	return err
}

// GetIndent returns the CSS class's number.
func (*timeline) GetIndent(m *admin.HistoryMessage) int { return min(m.Depth, maxIndent) }

// GetOffset returns the time from the conversation's start to an event's.
func (t *timeline) GetOffset(e admin.HistoryEvent) time.Duration { return e.StartedAt.Sub(t.Start) }

// FormatPercent returns a duration as a share of the conversation's.
func (t *timeline) FormatPercent(d time.Duration) string {
	return fmt.Sprintf("%.2f%%", 100*float64(d)/float64(max(t.Duration, 1)))
}

// FormatBody needs a message with an envelope.
func (t *timeline) FormatBody(m *admin.HistoryMessage) string {
	return t.formatBody(*m.Envelope, "millbus history --json")
}

// GetTone returns the CSS class of an event.
func (*timeline) GetTone(e admin.HistoryEvent) string {
	switch {
	case e.Kind == history.Kind(telemetry.DeadLettered):
		return "bad"
	case e.Error != "":
		return "warn"
	case e.Kind == history.Kind(telemetry.Handled):
		return "good"
	}
	return "neutral"
}
