package dashboard

import (
	"cmp"
	"context"
	"strings"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/stored"
	"github.com/millbus/millbus/internal/text"
)

// storedPage is what the pages of parked, held and scheduled messages show.
type storedPage struct {
	Messages []admin.StoredMessage
	// Next is the cursor of the next page, if there is one.
	Next string
}

// IsWaitingList reports whether the page shows the messages that wait for an earlier one of their key.
func (v *view) IsWaitingList() bool { return v.Query.Get("list") == "waiting" }

// getList needs a view that [supportsPage] accepts.
func getList(v *view, page string) admin.List {
	switch {
	case page == "scheduled":
		return v.Service.Scheduled()
	case page == "held" && v.IsWaitingList():
		return v.Service.Waiting()
	case page == "held":
		return v.Service.Held()
	case v.IsWaitingList():
		return v.Listener.Waiting()
	}
	return v.Listener.Parked()
}

// selectListWithRows opens the page on the first service or listener that has something to show there, if any has.
func (v *view) selectListWithRows(ctx context.Context) {
	for _, s := range v.Services {
		listeners := []*admin.Listener{nil}
		if v.Page == "parked" {
			listeners = s.Listeners
		}
		for _, l := range listeners {
			candidate := &view{Service: s, Listener: l, Query: v.Query}
			// The page reports a failing database itself.
			if found, _ := getList(candidate, v.Page).Collect(ctx, admin.Search{Selection: deadletter.Selection{Limit: 1}}); len(found) > 0 {
				v.Service, v.Listener = s, l
				return
			}
		}
	}
}

// loadStored loads a page of a list, or with a fingerprint one message and its body.
func (d *dashboard) loadStored(ctx context.Context, v *view) error {
	if v.Query.Get("service")+v.Query.Get("listener") == "" {
		v.selectListWithRows(ctx)
	}
	selection, err := d.parseSelection(v)
	if _, cursorErr := stored.ParseCursor(v.Query.Get("after")); err != nil || cursorErr != nil {
		return cmp.Or[error](err, badRequestError(text.FormatError(cursorErr)))
	}
	selection.Limit, selection.Fingerprints = rowsShown+1, parseFingerprints(v.Query)
	messages, err := getList(v, v.Page).Collect(ctx, admin.Search{Selection: selection, After: v.Query.Get("after")})
	if err != nil {
		return err
	}
	if selection.Fingerprints == nil {
		v.Stored.Messages = messages[:min(len(messages), rowsShown)]
		if len(messages) > rowsShown {
			v.Stored.Next = messages[rowsShown-1].Cursor.String()
		}
		return nil
	}
	return d.loadStoredBody(ctx, v, messages)
}

func (d *dashboard) loadStoredBody(ctx context.Context, v *view, found []admin.StoredMessage) error {
	const errGone = notFoundError("it is no longer in this list")
	if len(found) == 0 {
		return errGone
	}
	m := &found[0]
	body, exists, err := getList(v, v.Page).ReadBody(ctx, *m)
	if !exists {
		return cmp.Or[error](err, errGone)
	}
	m.Body = body
	v.Message, v.Body = m, d.formatBody(m.Envelope, "millbus "+strings.Replace(v.Page, "held", "outbox", 1)+" show")
	return nil
}
