package dashboard

import (
	"context"
	"fmt"
	"html/template"
	"net/http"
	"net/url"
	"strings"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/text"
)

// maxActionSize keeps a confirmation's fingerprints under 1 MiB, which proxies commonly set as a request's limit.
const maxActionSize = 50_000

type action struct {
	page, verb, noun, done string
	findFingerprints       func(context.Context, *dashboard, *view, deadletter.Selection) ([]deadletter.Fingerprint, error)
	run                    func(context.Context, *dashboard, *view, deadletter.Selection) (int, error)
}

var actions = map[string]action{
	"replay":       newLetterAction("Replay", "replayed", (*deadletter.Queue).Replay),
	"discard":      newLetterAction("Discard", "discarded", (*deadletter.Queue).Discard),
	"retry-held":   newOutboxAction("held", "Retry", "retried", (*admin.Service).RetryHeld),
	"discard-held": newOutboxAction("held", "Discard", "discarded", (*admin.Service).DiscardHeld),
	"send":         newOutboxAction("scheduled", "Send", "made due", (*admin.Service).SendScheduled),
	"cancel":       newOutboxAction("scheduled", "Cancel", "cancelled", (*admin.Service).CancelScheduled),
	"retry-parked": newParkedAction("Retry", "made due", (*admin.Listener).RetryParked),
	"dead-letter":  newParkedAction("Dead-letter", "marked for dead-lettering", (*admin.Listener).DeadLetterParked),
}

func newLetterAction(verb, done string, change func(*deadletter.Queue, context.Context, deadletter.Selection) (deadletter.Report, error)) action {
	return action{
		page: "letters", verb: verb, noun: "dead letter", done: done,
		findFingerprints: func(ctx context.Context, d *dashboard, v *view, selection deadletter.Selection) (found []deadletter.Fingerprint, err error) {
			letters := v.Listener.DeadLetters.WithProgress(func(report deadletter.Report) { v.CompensatedCount = report.Compensated })
			d.withBrowseLock(v.Listener, func() { found, err = letters.Fingerprints(ctx, selection) })
			return found, err
		},
		run: func(ctx context.Context, d *dashboard, v *view, selection deadletter.Selection) (_ int, err error) {
			var report deadletter.Report
			d.withBrowseLock(v.Listener, func() { report, err = change(v.Listener.DeadLetters, ctx, selection) })
			if err == nil && report.Unseen > 0 {
				err = fmt.Errorf("another reader had %d others", report.Unseen)
			}
			return report.Done, err
		},
	}
}

func newOutboxAction(page, verb, done string, change func(*admin.Service, context.Context, deadletter.Selection) (int, error)) action {
	return newListAction(page, verb, done, func(ctx context.Context, _ *dashboard, v *view, selection deadletter.Selection) (int, error) {
		return change(v.Service, ctx, selection)
	})
}

func newParkedAction(verb, done string, change func(*admin.Listener, context.Context, deadletter.Selection) (int, error)) action {
	return newListAction("parked", verb, done, func(ctx context.Context, _ *dashboard, v *view, selection deadletter.Selection) (int, error) {
		return change(v.Listener, ctx, selection)
	})
}

func newListAction(page, verb, done string, run func(context.Context, *dashboard, *view, deadletter.Selection) (int, error)) action {
	return action{
		page: page, verb: verb, noun: page + " message", done: done, run: run,
		findFingerprints: func(ctx context.Context, _ *dashboard, v *view, selection deadletter.Selection) ([]deadletter.Fingerprint, error) {
			return getList(v, page).Fingerprints(ctx, selection)
		},
	}
}

// serveAction changes only the messages whose fingerprints the request has. Given any other selection, it renders
// a confirmation that has their fingerprints, so no state is kept and any replica can serve the next request.
func (d *dashboard) serveAction(w http.ResponseWriter, r *http.Request) {
	if !d.AllowActions {
		http.Error(w, "This dashboard is read-only", http.StatusForbidden)
		return
	}
	if err := r.ParseForm(); err != nil {
		http.Error(w, "The form cannot be parsed", http.StatusBadRequest)
		return
	}
	v, err := d.newView(r)
	name := v.Query.Get("do")
	selection, selectionErr := d.parseSelection(v)
	selection.All, selection.Fingerprints, selection.ConfirmCompensated = v.Query.Get("all") == "yes", parseFingerprints(r.Form), r.Form.Get("compensated") == "yes"
	if v.Query.Has("id") && v.Query.Get("id") == "" { // a message with no id
		selection.IDs = []string{""}
	}
	if err == nil && (name == "pause" || name == "resume") {
		servePauseAction(w, r, v)
		return
	}
	if change := scheduleActions[name]; err == nil && change != nil {
		serveScheduleAction(w, r, v, change)
		return
	}
	act, known := actions[name]
	if err != nil || selectionErr != nil || !known || v.Query.Get("service") == "" || !supportsPage(act.page, v.Service) || !selection.HasCriteria() {
		http.Error(w, "An action needs a known service, and a selection", http.StatusBadRequest)
		return
	}
	if selection.Fingerprints == nil {
		selection.Limit = maxActionSize
		fingerprints, err := act.findFingerprints(r.Context(), d, v, selection)
		v.Page, v.Confirmation = "confirm", newConfirmation(act, v.Query, fingerprints)
		render(w, v, err)
		return
	}
	doneCount, err := act.run(r.Context(), d, v, selection)
	if err != nil {
		v.Page, v.Query = act.page, url.Values{"service": {v.Service.Name}}
		v.Warning = fmt.Sprintf("%s %s, and then: %s", text.Count(doneCount, act.noun), act.done, text.FormatError(err))
		render(w, v, d.load(r.Context(), v))
		return
	}
	storeNotice(w, name, doneCount)
	redirect(w, v.Link(act.page))
}

// redirect is not http.Redirect, which would resolve target against a path that a mux may have stripped.
func redirect(w http.ResponseWriter, target template.URL) {
	w.Header().Set("Location", string(target))
	w.WriteHeader(http.StatusSeeOther)
}

// confirmation is what the template of that name gets.
type confirmation struct {
	Page, Verb, Noun string
	Count            int
	IsAtLimit        bool
	Target           template.URL
	Fingerprints     string // separated by spaces
}

func newConfirmation(act action, query url.Values, fingerprints []deadletter.Fingerprint) confirmation {
	return confirmation{
		Page: act.page, Verb: act.verb, Noun: act.noun, Count: len(fingerprints), IsAtLimit: len(fingerprints) == maxActionSize,
		Target:       template.URL("?" + query.Encode()), // Encode has escaped it
		Fingerprints: strings.Trim(fmt.Sprint(fingerprints), "[]"),
	}
}

// parseFingerprints returns nil if the form has none.
func parseFingerprints(form url.Values) (fingerprints []deadletter.Fingerprint) {
	for field := range strings.FieldsSeq(form.Get("fingerprints")) {
		fingerprints = append(fingerprints, deadletter.Fingerprint(field))
	}
	return fingerprints
}
