// Package browsertest drives the dashboard in Chromium. It is a module of its own, so that programs do not depend on chromedp.
package browsertest

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func newBrowser(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), 3*testenv.DefaultTimeout)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(filepath.Join(testenv.RequireEnv(t, servers.BinVariable), "chromium")), chromedp.WSURLReadTimeout(testenv.DefaultTimeout),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), chromedp.Flag("disable-gpu", true), chromedp.Flag("disable-quic", true),
		chromedp.Flag("disable-component-update", true), chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	return ctx
}

// session is a browser that is logged in to a dashboard, on a sub-path behind nginx.
type session struct {
	t       *testing.T
	browser context.Context
	baseURL string
}

func newSession(t *testing.T, config dashboard.Config, services ...*admin.Service) *session {
	config.AllowActions, config.Auth = true, func(next http.Handler) http.Handler { return next }
	backend := httptest.NewServer(dashboard.New(config, services...))
	t.Cleanup(backend.Close)
	proxy := testenv.StartDedicatedServer(t, servers.Nginx,
		`location = /login { add_header Set-Cookie "session=valid; Path=/"; return 302 /ops/bus/; }`,
		`location /ops/bus/ { if ($cookie_session != valid) { return 302 /login; } proxy_set_header Host $http_host; proxy_pass `+backend.URL+`/; }`)
	s := &session{t, newBrowser(t), proxy.URL + "/ops/bus/"}
	s.open("")
	return s
}

func (s *session) open(query string) {
	s.t.Helper()
	require.NoError(s.t, chromedp.Do(s.browser, chromedp.Navigate(s.baseURL+query)))
	s.checkEscaping()
}

func (s *session) follow(selector string) {
	s.t.Helper()
	_, err := chromedp.RunResponse(s.browser, chromedp.Click(selector))
	require.NoError(s.t, err, selector)
	s.checkEscaping()
}

func (s *session) checkEscaping() {
	s.t.Helper()
	assert.Equal(s.t, "false", s.evaluate(`String(!!(window.broken || document.querySelector("main img, main script")))`))
}

// search fills in one field of the page's form, and submits it.
func (s *session) search(field, value string) {
	s.t.Helper()
	s.evaluate(fmt.Sprintf(`document.querySelector("form.search [name=%s]").value = %q`, field, value))
	s.follow("form.search button")
}

// evaluate returns "" while a page is loading.
func (s *session) evaluate(expression string) string {
	value, _ := chromedp.Run(s.browser, chromedp.Evaluate[string](expression))
	return value
}

func (s *session) getText(selector string) string {
	return s.evaluate(fmt.Sprintf(`document.querySelector(%q).textContent`, selector))
}

// waitForText waits for the page to update itself.
func (s *session) waitForText(selector, pattern string) {
	s.t.Helper()
	testenv.WaitUntilEqual(s.t, pattern, func() string {
		text := s.getText(selector)
		if regexp.MustCompile("(?s)" + pattern).MatchString(text) {
			return pattern
		}
		return regexp.MustCompile(`\d+ ?[smh]\b|\s+`).ReplaceAllString(text, " ") // a changing age would renew the timeout
	})
}

// acceptDialogs answers the page's next questions with yes.
func (s *session) acceptDialogs() { s.evaluate(`window.confirm = () => true, ""`) }
