package dashboard

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"html/template"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/text"
)

const (
	rowsShown      = 100
	bodyBytesShown = 256 << 10
	statusTimeout  = 700 * time.Millisecond
)

type notFoundError string

func (e notFoundError) Error() string { return string(e) }

type badRequestError string

func (e badRequestError) Error() string { return string(e) }

const errNotFound = notFoundError("it is not here; it may have been replayed or discarded")

// view is what the templates get.
type view struct {
	Page, Notice string
	// Warning is shown above a page, and Failure in its place.
	Warning, Failure string
	AllowActions     bool
	Services         []*admin.Service
	Service          *admin.Service
	Listener         *admin.Listener
	Query            url.Values

	Statuses         []admin.Status
	Survey           deadletter.Survey
	IsPartial        bool // whether Survey stopped before the newest letters
	LetterCounts     map[*admin.Listener]*int
	Letter           deadletter.Letter
	Body             string
	Stored           storedPage
	Message          *admin.StoredMessage
	Timeline         *timeline
	Graph            *graph
	Gaps             []string
	Sagas            []admin.SagaSummary
	Instances        []admin.SagaInstance
	Schedules        []admin.Schedule
	Confirmation     confirmation
	CompensatedCount int
}

// Link returns the address of a page for the same service and listener, unless pairs name others.
func (v *view) Link(page string, pairs ...any) template.URL {
	query := url.Values{"page": {page}}
	if v.Service != nil {
		query.Set("service", v.Service.Name)
	}
	if v.Listener != nil {
		query.Set("listener", v.Listener.Queue)
	}
	for pair := range slices.Chunk(pairs, 2) {
		query.Set(fmt.Sprint(pair[0]), fmt.Sprint(pair[1]))
	}
	return template.URL("?" + query.Encode()) // Encode has escaped it
}

var templates = template.Must(template.New("").Funcs(template.FuncMap{
	"line":            func(limit int, s string) string { return text.Printable(text.Truncate(s, limit), "") },
	"lines":           func(s string) string { return text.Printable(s, "\n\t") },
	"count":           text.Count,
	"number":          func(n int) string { return humanize.Comma(int64(n)) },
	"size":            func(n int) string { return humanize.IBytes(uint64(n)) },
	"duration":        text.Duration,
	"preciseDuration": text.FormatPreciseDuration,
	"ago": func(t time.Time) string {
		if t.IsZero() {
			return "unknown"
		}
		return text.Duration(time.Since(t)) + " ago"
	},
	"timestamp": func(t time.Time) string {
		if t.IsZero() {
			return "–"
		}
		return t.UTC().Format("2006-01-02 15:04:05 UTC")
	},
	"segments":  func(name string) []string { return strings.SplitAfter(name, ".") },
	"fromNow":   func(d time.Duration) time.Time { return time.Now().Add(d) },
	"list":      func(items ...any) []any { return items },
	"rowsShown": func() int { return rowsShown },
}).ParseFS(assets, "assets/*.html"))

// newView finds the service and the listener that a request names. If it names none, the first will do.
func (d *dashboard) newView(r *http.Request) (*view, error) {
	query := r.URL.Query()
	v := &view{Page: cmp.Or(query.Get("page"), "overview"), AllowActions: d.AllowActions, Services: d.services.get(r.Context()), Query: query}
	service, listener := query.Get("service"), query.Get("listener")
	for _, s := range v.Services {
		if service != "" && s.Name != service || service == "" && !supportsPage(v.Page, s) {
			continue
		}
		v.Service = s
		if i := slices.IndexFunc(s.Listeners, func(l *admin.Listener) bool { return listener == "" || l.Queue == listener }); i >= 0 {
			v.Listener = s.Listeners[i]
		}
		break
	}
	if service != "" && v.Service == nil || listener != "" && v.Listener == nil {
		return v, errNotFound
	}
	return v, nil
}

func supportsPage(page string, s *admin.Service) bool {
	switch page {
	case "letters":
		return len(s.Listeners) > 0
	case "parked":
		return len(s.Listeners) > 0 && s.Outbox != nil
	}
	return s.Outbox != nil
}

func (d *dashboard) servePage(w http.ResponseWriter, r *http.Request) {
	v, err := d.newView(r)
	if err == nil && v.Query.Get("service") == "" && (v.Page == "sagas" || v.Page == "schedules") {
		d.selectServiceWithRows(r.Context(), v)
	}
	if err == nil {
		err = d.load(r.Context(), v)
	}
	takeNotice(w, r, v)
	render(w, v, err)
}

func (d *dashboard) load(ctx context.Context, v *view) (err error) {
	switch l := v.Listener; {
	case v.Page == "overview":
		v.Statuses = d.statuses(ctx)
	case v.Page == "letters" && l != nil:
		return d.loadLetters(ctx, v)
	case v.Page == "pause" && l != nil && d.AllowActions:
	case v.Page == "letter" && l != nil:
		return d.loadLetter(ctx, v)
	case slices.Contains([]string{"parked", "held", "scheduled"}, v.Page) && v.Service != nil && supportsPage(v.Page, v.Service):
		return d.loadStored(ctx, v)
	case v.Page == "history":
		return d.loadHistory(ctx, v)
	case v.Page == "topology":
		d.loadTopology(ctx, v)
	case (v.Page == "sagas" || v.Page == "instance") && v.Service != nil && v.Service.Outbox != nil:
		return d.loadSagas(ctx, v)
	case v.Page == "schedules" && v.Service != nil && v.Service.Outbox != nil:
		v.Schedules, err = v.Service.ListSchedules(ctx)
	case !slices.Contains([]string{"letters", "parked", "held", "scheduled", "sagas", "schedules"}, v.Page):
		return errNotFound
	}
	return err
}

// formatBody takes the command that prints the whole body.
func (d *dashboard) formatBody(e contracts.Envelope, command string) string {
	body, isReadable := deadletter.OpenBody(e, d.Transforms)
	if !isReadable {
		return "The body is encrypted, and dashboard.Config.Transforms cannot decrypt it."
	}
	if d.RedactBody != nil {
		body = d.RedactBody(e.Type(), body)
	}
	formatted := text.Body(body[:min(len(body), bodyBytesShown)])
	if len(body) > bodyBytesShown {
		formatted += fmt.Sprintf("\n… truncated; %q prints it all", command)
	}
	return formatted
}

func render(w http.ResponseWriter, v *view, failure error) {
	status := http.StatusOK
	if failure != nil {
		status, v.Failure = http.StatusBadGateway, text.FormatError(failure)
		if _, isNotFound := errors.AsType[notFoundError](failure); isNotFound {
			status = http.StatusNotFound
		}
		if _, isBadRequest := errors.AsType[badRequestError](failure); isBadRequest {
			status = http.StatusBadRequest
		}
	}
	var page bytes.Buffer
	if err := templates.ExecuteTemplate(&page, "layout", v); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = page.WriteTo(w)
}

func (d *dashboard) statuses(ctx context.Context) []admin.Status {
	services := d.services.get(ctx)
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	return admin.ReadStatuses(ctx, services...)
}

// serveStats gives the overview what it redraws: the statistics to chart, and its tables.
func (d *dashboard) serveStats(w http.ResponseWriter, r *http.Request) {
	v := &view{AllowActions: d.AllowActions, Statuses: d.statuses(r.Context())}
	var tables bytes.Buffer
	if err := templates.ExecuteTemplate(&tables, "status", v); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(map[string]any{"services": v.Statuses, "html": tables.String()})
}
