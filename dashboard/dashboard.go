// Package dashboard is a web page for the person on call: live charts, dead letters by cause, parked and
// held messages, and buttons to replay or discard. It fetches nothing from outside.
//
//	mux.Handle("/ops/bus", dashboard.New(dashboard.Config{Auth: requireLogin}, b.Admin()))
package dashboard

import (
	"context"
	"embed"
	"net/http"
	"sync"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/transform"
)

// Config holds a dashboard's settings.
type Config struct {
	// Auth wraps every request. The pages show messages' bodies, so without it the dashboard answers
	// only requests from this machine, to a loopback name.
	Auth func(http.Handler) http.Handler
	// AllowActions turns on replaying, retrying and discarding.
	AllowActions bool
	// RedactBody, if set, rewrites a body before it is shown or searched. For a saga instance's state, messageType is the saga's name.
	RedactBody func(messageType string, body []byte) []byte
	// Transforms, if set, decrypt bodies before RedactBody. Without them an encrypted body is neither shown nor searched.
	Transforms transform.Chain
	// FindServices, if set, is called every few seconds while a page is open, and its result replaces the services.
	FindServices func(context.Context) ([]*admin.Service, error)
}

//go:embed assets
var assets embed.FS

type dashboard struct {
	Config
	services serviceList
	// browsing has a mutex for each listener: a broker hides from one reader what another has taken.
	browsing sync.Map
}

// New returns the dashboard of some services. It keeps its state in the query, so it works under any
// path. It refuses cross-site requests for an action.
func New(config Config, services ...*admin.Service) http.Handler {
	if config.Auth == nil {
		config.Auth = loopbackOnly
	}
	return config.Auth(http.NewCrossOriginProtection().Handler(&dashboard{Config: config, services: serviceList{known: services, find: config.FindServices}}))
}

// loopbackOnly checks the Host too, since another site's page can point its own name at this machine, and
// refuses what a proxy on this machine has passed on.
func loopbackOnly(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !text.IsLoopback(r.Host) || !text.IsLoopback(r.RemoteAddr) || r.Header.Get("X-Forwarded-For")+r.Header.Get("Forwarded") != "" {
			http.Error(w, "This dashboard answers only on loopback. To open it to others, set dashboard.Config.Auth.", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func (d *dashboard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	header.Set("Content-Security-Policy", "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "+
		"connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")

	query := r.URL.Query()
	switch asset := query.Get("asset"); {
	case r.Method == http.MethodPost:
		d.serveAction(w, r)
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		header.Set("Allow", "GET, HEAD, POST")
		http.Error(w, "Method not allowed", http.StatusMethodNotAllowed)
	case asset == "app.css" || asset == "app.js" || asset == "icon.svg":
		http.ServeFileFS(w, r, assets, "assets/"+asset)
	case r.Header.Get("Sec-Fetch-Site") == "cross-site" && r.Header.Get("Sec-Fetch-Dest") != "document":
		http.Error(w, "Cross-site requests are refused", http.StatusForbidden)
	case query.Get("page") == "figures":
		d.serveStats(w, r)
	case query.Get("page") == "asyncapi":
		d.serveAsyncAPI(w, r)
	default:
		d.servePage(w, r)
	}
}

// withBrowseLock serializes this dashboard's operations on a listener's dead letters.
func (d *dashboard) withBrowseLock(l *admin.Listener, operation func()) {
	lock, _ := d.browsing.LoadOrStore(l.ListenerInfo, &sync.Mutex{})
	lock.(*sync.Mutex).Lock()
	defer lock.(*sync.Mutex).Unlock()
	operation()
}
