package history

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"slices"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
)

const (
	// maxEventCount bounds what is read of one service, and maxTotalBodyBytes the bodies among that.
	maxEventCount     = 5000
	maxTotalBodyBytes = 8 << 20
)

// Conversation is the history of the messages that share a correlation id.
type Conversation struct {
	CorrelationID string `json:"correlation_id"`
	// Messages are in the order of a tree: each is followed by those that it caused, oldest first.
	Messages []*Message `json:"messages"`
	// Gaps says why events may be missing.
	Gaps []string `json:"gaps,omitempty"`
}

// Message is one message of a [Conversation].
type Message struct {
	ID          string `json:"id"`
	Type        string `json:"type"`
	Tenant      string `json:"tenant,omitempty"`
	CausationID string `json:"causation_id,omitempty"`
	// Depth is the number of messages above it in the tree.
	Depth int `json:"depth"`
	// IsCancelled is set for a saga's timeout that the saga cancelled.
	IsCancelled bool    `json:"cancelled,omitempty"`
	Events      []Event `json:"events"`
	// Envelope is nil unless a service recorded the body.
	Envelope *contracts.Envelope `json:"-"`

	children []*Message
	idScope  string
}

// Read returns a service's oldest records of a correlation id, and whether it has more.
func Read(ctx context.Context, db *sqldb.DB, service, correlationID string) (records []Record, hasMore bool, err error) {
	var encoded []byte
	bodyBytes, scan := 0, rows.Scanner(&encoded)
	err = db.Read(ctx, func(row sqldb.Row) (err error) {
		record := Record{Event: Event{Service: service}}
		if record.Message, err = scan(row); err != nil {
			return err
		}
		if bodyBytes += len(record.Message.Body); bodyBytes > maxTotalBodyBytes {
			record.Message = contracts.Envelope{}
		}
		err = json.Unmarshal(encoded, &record.Event)
		records = append(records, record)
		return err
	}, db.SQL("SELECT event, message_id, headers, body FROM {history} {index:id} WHERE correlation_id = ? AND service = ? AND expires_at + 0 > {now} "+ // "+ 0" keeps planners off the expiry index
		"ORDER BY expires_at + 0 LIMIT ?"), []byte(text.Name(correlationID)), service, maxEventCount+1)
	return records[:min(len(records), maxEventCount)], len(records) > maxEventCount, err
}

type messageKey struct{ tenant, id string }

// matches tells apart messages that share an id. A publisher records no scope, and a dead letter may lack a type.
func (m *Message) matches(e Event) bool {
	isCompatible := func(a, b string) bool { return a == b || a == "" || b == "" }
	return isCompatible(m.Type, e.Type) && isCompatible(m.idScope, e.IDScope)
}

// BuildTree groups records by message, and orders the messages as in [Conversation.Messages].
func BuildTree(records []Record) []*Message {
	// The messages of one Publish share a time, and their generated ids ascend.
	slices.SortStableFunc(records, func(a, b Record) int {
		return cmp.Or(a.StartedAt.Compare(b.StartedAt), cmp.Compare(a.MessageID, b.MessageID))
	})
	var messages []*Message
	byKey, isCancelled := map[messageKey][]*Message{}, map[string]bool{}
	for _, r := range records {
		key := messageKey{r.Tenant, r.MessageID}
		m := &Message{ID: r.MessageID, Tenant: r.Tenant, CausationID: r.CausationID}
		if i := slices.IndexFunc(byKey[key], func(m *Message) bool { return m.matches(r.Event) }); i >= 0 {
			m = byKey[key][i]
		} else {
			byKey[key], messages = append(byKey[key], m), append(messages, m)
		}
		m.Type, m.idScope, m.Events = cmp.Or(m.Type, r.Type), cmp.Or(m.idScope, r.IDScope), append(m.Events, r.Event)
		if m.Envelope == nil && r.Message.ID != "" {
			m.Envelope = &r.Message
		}
		for i := 0; r.Saga != nil && i < len(r.Saga.CancelledIDs); i++ {
			isCancelled[r.Saga.CancelledIDs[i]] = true
		}
	}
	var roots []*Message
	for _, m := range messages {
		m.IsCancelled = isCancelled[m.ID]
		parents := byKey[messageKey{m.Tenant, m.CausationID}]
		if parents == nil {
			parents = byKey[messageKey{"", m.CausationID}]
		}
		if parents != nil {
			parents[0].children = append(parents[0].children, m)
		} else {
			roots = append(roots, m)
		}
	}
	return flatten(append(roots, messages...)) // a sender's ids can form a cycle, which has no root
}

func flatten(roots []*Message) []*Message {
	ordered, isVisited := []*Message{}, map[*Message]bool{}
	var visit func(messages []*Message, depth int)
	visit = func(messages []*Message, depth int) {
		for _, m := range messages {
			if !isVisited[m] {
				m.Depth, isVisited[m], ordered = depth, true, append(ordered, m)
				visit(m.children, depth+1)
			}
		}
	}
	visit(roots, 0)
	return ordered
}

// GetSpan returns the start of the first event, and the time from then to the end of the last.
func (c Conversation) GetSpan() (start time.Time, duration time.Duration) {
	var end time.Time
	for _, m := range c.Messages {
		for _, e := range m.Events {
			if start.IsZero() || e.StartedAt.Before(start) {
				start = e.StartedAt
			}
			if eventEnd := e.StartedAt.Add(e.GetDuration()); eventEnd.After(end) {
				end = eventEnd
			}
		}
	}
	return start, end.Sub(start)
}
