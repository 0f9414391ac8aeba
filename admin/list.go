package admin

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/stored"
	"github.com/millbus/millbus/outbox"
)

const (
	listPageSize = 500
	// A page with bodies is shorter, so that large ones fit in a query's timeout.
	bodyPageSize = 50
)

// List is some of the messages that wait in a database, to search and to act on.
type List struct {
	rows stored.List
	err  error // why there is no such list
}

// StoredMessage is a message of a [List]. It has an Envelope with no body, a State, a Reason, a Destination, an Age, DueIn, Attempts and a Cursor.
type StoredMessage struct{ stored.Message }

// Pending lists what the broker has not confirmed, oldest first.
func (s *Service) Pending() List { return newList(s.db, stored.ListOutbox(s.db, s.Name, stored.IsAny)) }

// Held is [Service.Pending] for the messages that the relay holds.
func (s *Service) Held() List { return newList(s.db, stored.ListOutbox(s.db, s.Name, stored.IsHeld)) }

// Waiting is [Service.Pending] for the messages that wait for an earlier one of their key.
func (s *Service) Waiting() List {
	return newList(s.db, stored.ListOutbox(s.db, s.Name, stored.IsWaiting))
}

// Scheduled lists the messages that were published for later, those that are due soonest first.
func (s *Service) Scheduled() List {
	return newList(s.db, stored.ListScheduled(s.db, s.Name, "due_at"))
}

// Parked lists the messages that wait for their next attempt, those that are due soonest first.
func (l *Listener) Parked() List { return newList(l.db, stored.ListParked(l.db, l.service, l.Queue)) }

// Waiting lists the messages that wait behind a parked one of their key.
func (l *Listener) Waiting() List {
	return newList(l.db, stored.ListBehindParked(l.db, l.service, l.Queue))
}

func newList(db *sqldb.DB, rows stored.List) List {
	if db == nil {
		return List{err: errNoDatabase}
	}
	return List{rows: rows}
}

// Search selects from a [List]. Its Error is matched against the reason, and its ages count from the publishing.
type Search struct {
	deadletter.Selection
	// After is the Cursor of the last message of the previous page, as a string.
	After string
}

// Each gives visit the selected messages, a page at a time, and returns how many there were.
func (l List) Each(ctx context.Context, search Search, visit func([]StoredMessage) error) (total int, err error) {
	page := stored.Page{Limit: listPageSize, WithBodies: search.Body != ""}
	if page.WithBodies {
		page.Limit = bodyPageSize
	}
	page.After, err = stored.ParseCursor(search.After)
	selector, err := newStoredSelector(search.Selection), cmp.Or(l.err, err)
	for rowCount := page.Limit; err == nil && rowCount == page.Limit && !selector.isDone(); {
		var selected []StoredMessage
		rowCount = 0
		err = l.rows.Read(ctx, page, func(row stored.Message) {
			rowCount, page.After = rowCount+1, row.Cursor
			if m := (StoredMessage{row}); selector.selectNext(m) {
				m.Body = nil
				selected = append(selected, m)
			}
		})
		if err == nil && len(selected) > 0 {
			total, err = total+len(selected), visit(selected)
		}
	}
	return total, err
}

// Collect returns the selected messages. Give the search a Limit.
func (l List) Collect(ctx context.Context, search Search) (messages []StoredMessage, err error) {
	_, err = l.Each(ctx, search, func(page []StoredMessage) error {
		messages = append(messages, page...)
		return nil
	})
	return messages, err
}

// ReadBody returns the body of one of the list's messages, and false if that has left the list.
func (l List) ReadBody(ctx context.Context, m StoredMessage) (body []byte, exists bool, err error) {
	err = l.rows.Narrow(m.Cursor).Read(ctx, stored.Page{Limit: 1, WithBodies: true}, func(row stored.Message) {
		body, exists = row.Body, StoredMessage{row}.Fingerprint() == m.Fingerprint()
	})
	return body, exists, err
}

// Fingerprints is [deadletter.Queue.Fingerprints] for a list.
func (l List) Fingerprints(ctx context.Context, selection deadletter.Selection) ([]deadletter.Fingerprint, error) {
	fingerprints := []deadletter.Fingerprint{}
	_, err := l.Each(ctx, Search{Selection: selection}, func(page []StoredMessage) error {
		for _, m := range page {
			fingerprints = append(fingerprints, m.Fingerprint())
		}
		return nil
	})
	return fingerprints, err
}

// Key returns the message's ordering key, or "".
func (m StoredMessage) Key() string { return m.Headers[contracts.HeaderGroupID] }

// Fingerprint returns the value that selects m's row, and no other, in [deadletter.Selection.Fingerprints].
func (m StoredMessage) Fingerprint() deadletter.Fingerprint { return m.getIdentity().Fingerprint() }

// getIdentity has more than the seq, which a failover can reuse, and no body, which a list need not read.
func (m StoredMessage) getIdentity() deadletter.Letter {
	return deadletter.Letter{Envelope: contracts.Envelope{
		ID: m.ID, Headers: contracts.Headers{contracts.HeaderType: m.Type(), contracts.HeaderTenantID: m.Tenant()},
		Body: fmt.Appendf(nil, "%d %q %d %q %q", m.Cursor.Seq, m.Cursor.RowKey, m.Size, m.Destination, m.Key()),
	}}
}

// storedSelector applies a selection's conditions to a message, and its fingerprints and limit to the message's identity.
type storedSelector struct{ conditions, identities *deadletter.Selector }

func newStoredSelector(selection deadletter.Selection) storedSelector {
	identities := deadletter.NewSelector(deadletter.Selection{Fingerprints: selection.Fingerprints, Limit: selection.Limit})
	selection.Fingerprints, selection.Limit = nil, 0
	return storedSelector{deadletter.NewSelector(selection), identities}
}

func (s storedSelector) isDone() bool { return s.conditions.IsDone() || s.identities.IsDone() }

func (s storedSelector) selectNext(m StoredMessage) bool {
	letter := deadletter.Letter{Envelope: m.Envelope, Failure: deadletter.Failure{ErrorType: m.State, Error: m.Reason}}
	if m.Age != 0 || m.Destination != "" {
		letter.FailedAt = time.Now().Add(-m.Age)
	}
	return s.conditions.Select(letter) && s.identities.Select(m.getIdentity())
}

// Lister is one of an outbox's lists, such as [outbox.Outbox.Held].
type Lister func(ctx context.Context, after int64, limit int) ([]outbox.Message, error)

// EachPage is [List.Each] for a [Lister], whose messages have no body and no correlation id to select by.
func EachPage(ctx context.Context, list Lister, selection deadletter.Selection, visit func([]outbox.Message) error) (total int, err error) {
	selector := newStoredSelector(selection)
	for after := int64(0); ; {
		page, err := list(ctx, after, listPageSize)
		if err != nil {
			return total, err
		}
		var selected []outbox.Message
		for _, m := range page {
			after = m.Seq
			headers := contracts.Headers{contracts.HeaderType: m.Type, contracts.HeaderTenantID: m.Tenant, contracts.HeaderGroupID: m.Key}
			if selector.selectNext(StoredMessage{stored.Message{
				Envelope: contracts.Envelope{ID: m.ID, Headers: headers}, State: string(m.State), Reason: m.Reason, Destination: m.Destination,
				Size: m.Size, Age: max(m.Age, 1), Cursor: stored.Cursor{Seq: m.Seq},
			}}) {
				selected = append(selected, m)
			}
		}
		if err := visit(selected); err != nil {
			return total, err
		}
		total += len(selected)
		if len(page) < listPageSize || selector.isDone() {
			return total, nil
		}
	}
}
