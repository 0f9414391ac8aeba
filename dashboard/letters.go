package dashboard

import (
	"cmp"
	"context"
	"fmt"
	"html/template"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/deadletter"
)

const maxGroupsShown = 1000

var filterNames = []string{"id", "correlation_id", "type", "tenant", "error", "body", "newer_than", "older_than", "group"}

// parseSelection returns the conditions of a search, or of an action.
func (d *dashboard) parseSelection(v *view) (deadletter.Selection, error) {
	query := v.Query
	selection := deadletter.Selection{
		CorrelationID: query.Get("correlation_id"), Type: query.Get("type"), Tenant: query.Get("tenant"), Error: query.Get("error"),
		Body: query.Get("body"), RedactBody: d.RedactBody, Transforms: d.Transforms, Group: query.Get("group"),
		OnEncryptedBody: func() {
			v.Warning = "The search skipped encrypted bodies, which dashboard.Config.Transforms cannot decrypt."
		},
	}
	if id := query.Get("id"); id != "" {
		selection.IDs = slices.Compact([]string{id, cmp.Or(strings.TrimSpace(id), id)}) // a pasted id may have spaces around it
	}
	for name, age := range map[string]*time.Duration{"newer_than": &selection.NewerThan, "older_than": &selection.OlderThan} {
		if value := query.Get(name); value != "" {
			*age, _ = time.ParseDuration(value)
			if *age <= 0 {
				return selection, badRequestError(fmt.Sprintf("%s is %.40q, and must be a duration above zero, such as 90m or 48h", name, value))
			}
		}
	}
	return selection, nil
}

// IsFiltered reports whether the page shows a search's results.
func (v *view) IsFiltered() bool {
	return slices.ContainsFunc(filterNames, func(name string) bool { return v.Query.Get(name) != "" })
}

// LinkWithFilters is [view.Link] to the same page, with its search.
func (v *view) LinkWithFilters(pairs ...any) template.URL {
	var filters []any
	for _, name := range append([]string{"list"}, filterNames...) {
		if value := v.Query.Get(name); value != "" {
			filters = append(filters, name, value)
		}
	}
	return v.Link(v.Page, append(filters, pairs...)...)
}

// loadLetterCounts selects the first listener that has dead letters, unless the request names one.
func (v *view) loadLetterCounts(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	v.LetterCounts = map[*admin.Listener]*int{}
	isSelected := v.Query.Get("service")+v.Query.Get("listener") != ""
	for _, s := range v.Services {
		for i, status := range s.Status(ctx).Listeners {
			v.LetterCounts[s.Listeners[i]] = status.DeadLetters
			if !isSelected && status.DeadLetters != nil && *status.DeadLetters > 0 {
				v.Service, v.Listener, isSelected = s, s.Listeners[i], true
			}
		}
	}
}

// loadLetters reads only the oldest letters for a page that is not a search. That page then requests the rest.
func (d *dashboard) loadLetters(ctx context.Context, v *view) error {
	v.loadLetterCounts(ctx)
	selection, err := d.parseSelection(v)
	if err != nil {
		return err
	}
	olderCount, _ := strconv.Atoi(v.Query.Get("older"))
	if !v.IsFiltered() && !v.Query.Has("older") {
		selection.Within = deadletter.DefaultScanLimit
	}
	if selection.Within > 0 {
		v.Survey, err = d.surveyOldest(ctx, v.Listener, selection)
	} else {
		d.withBrowseLock(v.Listener, func() { v.Survey, err = v.Listener.DeadLetters.SurveyOlder(ctx, selection, olderCount) })
	}
	v.IsPartial = selection.Within > 0 && v.Survey.Seen == selection.Within && v.Survey.Seen < v.Survey.Depth
	for _, hidden := range v.Survey.Groups[min(len(v.Survey.Groups), maxGroupsShown):] {
		v.Survey.Ungrouped += hidden.Count
	}
	v.Survey.Groups = v.Survey.Groups[:min(len(v.Survey.Groups), maxGroupsShown)]
	if err == nil && !v.Survey.HasOtherReader {
		v.LetterCounts[v.Listener] = &v.Survey.Depth
	}
	return err
}

// surveyOldest returns once it has its result. The read of a quorum queue goes on, and keeps the browse lock.
func (d *dashboard) surveyOldest(ctx context.Context, l *admin.Listener, selection deadletter.Selection) (deadletter.Survey, error) {
	type result struct {
		survey deadletter.Survey
		err    error
	}
	results := make(chan result, 1)
	var once sync.Once
	send := func(survey deadletter.Survey, err error) { once.Do(func() { results <- result{survey, err} }) }
	readCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	go d.withBrowseLock(l, func() {
		defer cancel()
		send(l.DeadLetters.SurveyOldest(readCtx, selection, func(survey deadletter.Survey) {
			if survey.Seen < survey.Depth {
				send(survey, nil)
			}
		}))
	})
	defer context.AfterFunc(ctx, cancel)()
	r := <-results
	return r.survey, r.err
}

func (d *dashboard) loadLetter(ctx context.Context, v *view) (err error) {
	var letters []deadletter.Letter
	d.withBrowseLock(v.Listener, func() {
		selection := deadletter.Selection{IDs: []string{v.Query.Get("id")}, Fingerprints: parseFingerprints(v.Query), Limit: 1}
		letters, err = v.Listener.DeadLetters.List(ctx, selection)
	})
	if len(letters) == 0 {
		return cmp.Or[error](err, errNotFound)
	}
	v.Letter = letters[0]
	v.Body = d.formatBody(v.Letter.Envelope, "millbus dlq show")
	return nil
}
