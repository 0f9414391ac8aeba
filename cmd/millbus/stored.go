package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/stored"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/outbox"
)

// storedView is a message of the outbox or of an inbox.
type storedView struct {
	ID            binarySafeString       `json:"id"`
	Fingerprint   deadletter.Fingerprint `json:"fingerprint"`
	Type          binarySafeString       `json:"type"`
	CorrelationID binarySafeString       `json:"correlation_id,omitempty"`
	Key           binarySafeString       `json:"key,omitempty"`
	Tenant        binarySafeString       `json:"tenant,omitempty"`
	TimerName     binarySafeString       `json:"timer_name,omitempty"`
	Destination   string                 `json:"destination,omitempty"`
	State         string                 `json:"state"`
	Reason        string                 `json:"reason,omitempty"`
	Attempts      int                    `json:"attempts,omitempty"`
	Size          int                    `json:"size,omitempty"`
	AgeSeconds    float64                `json:"age_seconds,omitempty"`
	DueInSeconds  float64                `json:"due_in_seconds,omitempty"`
	// These are set by "show".
	Headers map[string]binarySafeString `json:"headers,omitempty"`
	Body    *binarySafeString           `json:"body,omitempty"`
}

func newStoredView(m admin.StoredMessage) storedView {
	return storedView{
		ID: binarySafeString(m.ID), Fingerprint: m.Fingerprint(), Type: binarySafeString(m.Type()), Key: binarySafeString(m.Key()),
		CorrelationID: binarySafeString(m.Headers[contracts.HeaderCorrelationID]), Tenant: binarySafeString(m.Tenant()),
		TimerName: binarySafeString(m.Headers[contracts.HeaderTimerName]), Destination: m.Destination, State: m.State, Reason: m.Reason,
		Attempts: m.Attempts, Size: m.Size, AgeSeconds: m.Age.Seconds(), DueInSeconds: m.DueIn.Seconds(),
	}
}

// listCommands builds the commands on one kind of list, whose Owner is a service or a listener.
type listCommands[Owner any] struct {
	app *app
	// findOwners returns those that a command reads. A change needs ownerFlag to select one.
	findOwners func(context.Context) ([]Owner, error)
	ownerFlag  string
	getName    func(Owner) string
}

func (a *app) newOutboxCommands() listCommands[*admin.Service] {
	return listCommands[*admin.Service]{a, func(ctx context.Context) ([]*admin.Service, error) {
		s, err := a.withOutbox(ctx)
		return []*admin.Service{s}, err
	}, "--service", func(s *admin.Service) string { return s.Name }}
}

func (a *app) outboxCommand() *cobra.Command {
	var onlyHeld, onlyWaiting bool
	c, held := a.newOutboxCommands(), (*admin.Service).Held
	list := c.newList("List messages that the broker has not confirmed", func(s *admin.Service) admin.List {
		switch {
		case onlyHeld:
			return s.Held()
		case onlyWaiting:
			return s.Waiting()
		}
		return s.Pending()
	})
	list.Flags().BoolVar(&onlyHeld, "held", false, "only those that the relay has held")
	list.Flags().BoolVar(&onlyWaiting, "waiting", false, "only those behind an earlier message of their key")
	list.MarkFlagsMutuallyExclusive("held", "waiting")
	return group("outbox", "Look at a service's outbox, and retry or discard held messages", list, c.newShow((*admin.Service).Pending),
		c.newChange(change{"retry", "Queue held messages for the relay again", "held message", "retried"}, held, (*admin.Service).RetryHeld),
		c.newChange(change{"discard", "Delete held messages", "held message", "discarded"}, held, (*admin.Service).DiscardHeld))
}

func (a *app) scheduledCommand() *cobra.Command {
	c, scheduled := a.newOutboxCommands(), (*admin.Service).Scheduled
	return group("scheduled", "Look at messages that were published for later, and send or cancel them",
		c.newList("List messages whose time has not come, those that are due soonest first", scheduled), c.newShow(scheduled),
		c.newChange(change{"send", "Make scheduled messages due now", "scheduled message", "made due"}, scheduled, (*admin.Service).SendScheduled),
		c.newChange(change{"cancel", "Delete scheduled messages", "scheduled message", "cancelled"}, scheduled, (*admin.Service).CancelScheduled))
}

func (a *app) parkedCommand() *cobra.Command {
	c := listCommands[*admin.Listener]{a, func(ctx context.Context) ([]*admin.Listener, error) {
		services, err := a.findStoredServices(ctx, a.queue)
		return collectListeners(services), err
	}, "--queue", func(l *admin.Listener) string { return l.Queue }}
	var onlyWaiting bool
	getList := func(l *admin.Listener) admin.List {
		if onlyWaiting {
			return l.Waiting()
		}
		return l.Parked()
	}
	list, show := c.newList("List messages that wait for their next attempt, those that are due soonest first", getList), c.newShow(getList)
	for _, cmd := range []*cobra.Command{list, show} {
		cmd.Flags().BoolVar(&onlyWaiting, "waiting", false, "look at those behind a parked message of their key instead")
	}
	return group("parked", "Look at listeners' parked messages, and retry or dead-letter them", list, show,
		c.newChange(change{"retry", "End the cooldown or the snooze of parked messages", "parked message", "made due"}, getList, (*admin.Listener).RetryParked),
		c.newChange(change{"dead-letter", "Have the listener dead-letter parked messages", "parked message", "marked for dead-lettering"}, getList, (*admin.Listener).DeadLetterParked))
}

func (c listCommands[Owner]) newList(summary string, getList func(Owner) admin.List) *cobra.Command {
	var flags selectionFlags
	return flags.addFlags(c.app.command("list", summary, func(ctx context.Context) error {
		owners, err := c.findOwners(ctx)
		if err != nil {
			return err
		}
		return c.printList(ctx, owners, getList, flags.Selection)
	}), deadletter.DefaultScanLimit)
}

func (c listCommands[Owner]) newShow(getList func(Owner) admin.List) *cobra.Command {
	var flags selectionFlags
	return flags.acceptID(flags.addFlags(c.app.command("show [ID]", "Show a message's headers and body", func(ctx context.Context) error {
		owners, err := c.findOwners(ctx)
		if err != nil {
			return err
		}
		total, err := c.visitMessages(ctx, owners, getList, flags.Selection, func(owner Owner, m admin.StoredMessage) error {
			return c.app.showStored(ctx, getList(owner), m)
		})
		if err == nil && total == 0 {
			return errors.New("no message matches")
		}
		return err
	}), 1))
}

// visitMessages applies the selection's limit to all of the owners' lists together.
func (c listCommands[Owner]) visitMessages(ctx context.Context, owners []Owner, getList func(Owner) admin.List, selection deadletter.Selection, visit func(Owner, admin.StoredMessage) error) (total int, err error) {
	for _, owner := range owners {
		count, err := getList(owner).Each(ctx, admin.Search{Selection: selection}, func(page []admin.StoredMessage) (err error) {
			for i := 0; i < len(page) && err == nil; i++ {
				err = visit(owner, page[i])
			}
			return err
		})
		if total += count; err != nil || count > 0 && count == selection.Limit {
			return total, err
		}
		selection.Limit = max(selection.Limit-count, 0)
	}
	return total, nil
}

type change struct{ verb, summary, noun, done string }

func (c listCommands[Owner]) newChange(change change, getList func(Owner) admin.List, apply func(Owner, context.Context, deadletter.Selection) (int, error)) *cobra.Command {
	var flags selectionFlags
	a := c.app
	return flags.addChangeFlags(a.command(change.verb, change.summary, func(ctx context.Context) error {
		if err := flags.check(); err != nil {
			return err
		}
		owners, err := c.findOwners(ctx)
		owner, choiceErr := requireSingle(owners, c.ownerFlag, c.getName)
		if err = cmp.Or(err, choiceErr); err != nil {
			return err
		}
		if flags.dryRun {
			return c.printList(ctx, owners, getList, flags.Selection)
		}
		selection, err := a.confirmSelection(&flags, change.verb, change.noun, c.getName(owner), func() ([]deadletter.Fingerprint, error) {
			return getList(owner).Fingerprints(ctx, flags.Selection)
		})
		if err != nil {
			return err
		}
		changedCount, err := apply(owner, ctx, selection)
		return cmp.Or(err, flags.checkFound(changedCount), a.result(map[string]int{"done": changedCount}, "%s %s", text.Count(changedCount, change.noun), change.done))
	}))
}

func (c listCommands[Owner]) printList(ctx context.Context, owners []Owner, getList func(Owner) admin.List, selection deadletter.Selection) error {
	a := c.app
	list := a.newListing("ID", "TYPE", "KEY", "DESTINATION", "STATE", "AGE", "FINGERPRINT", "TENANT", "REASON")
	total, err := c.visitMessages(ctx, owners, getList, selection, func(owner Owner, m admin.StoredMessage) error {
		view, age := newStoredView(m), "-" // another producer may give no time
		if m.Age != 0 {
			age = text.Duration(m.Age)
		}
		view.Destination = cmp.Or(view.Destination, c.getName(owner))
		return list.add(view, text.Name(m.ID), text.Truncate(m.Type(), 80), text.Truncate(m.Key(), 40), view.Destination, m.State,
			age, view.Fingerprint, formatTenant(m.Tenant()), text.Truncate(formatReason(m), 160))
	})
	if err = list.end(err); err == nil && total > 0 && total == selection.Limit {
		fmt.Fprintf(a.errOut, "These are the first %d; --limit changes that.\n", total)
	}
	return err
}

func formatReason(m admin.StoredMessage) string {
	if m.State != string(outbox.Scheduled) && m.State != stored.Parked {
		return m.Reason
	}
	reason := fmt.Sprintf("due in %s (%s)", text.Duration(max(m.DueIn, 0)), formatTime(time.Now().Add(m.DueIn)))
	if name := m.Headers[contracts.HeaderTimerName]; name != "" {
		reason += ", as the timer " + name
	}
	if m.Reason != "" {
		reason += ": " + m.Reason
	}
	return reason
}

func (a *app) showStored(ctx context.Context, list admin.List, m admin.StoredMessage) error {
	body, exists, err := list.ReadBody(ctx, m)
	if !exists {
		return cmp.Or(err, fmt.Errorf("the message %.255q has just left the list", m.ID))
	}
	m.Body = body
	view := newStoredView(m)
	if a.json {
		view.Headers, view.Body = toBinarySafe(m.Headers), new(binarySafeString(body))
		return writeJSON(a.out, "", view, "\n")
	}
	return a.printMessage(m.Envelope, [][]any{{"Fingerprint", view.Fingerprint}, {"Type", m.Type()}, {"State", m.State}, {"Reason", cmp.Or(formatReason(m), "-")}})
}
