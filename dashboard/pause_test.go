package dashboard_test

import (
	"html"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestPauseAndResume(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	s, _ := w.Consumer(bus.Listener{}, testharness.Record)
	h := dashboard.New(dashboard.Config{AllowActions: true}, s.Admin())
	target := url.Values{"service": {"test"}, "listener": {w.Queue}}.Encode()
	form := getPage(h, "page=pause&"+target)
	assert.Equal(t, http.StatusBadRequest, submitForm(t, h, form, "Pause", 0).Code, "it has no reason")
	filled := strings.Replace(form, `<input name="reason"`, `<input type="hidden" name="reason" value="`+html.EscapeString(testharness.Markup)+`">`, 1)
	assert.Equal(t, http.StatusSeeOther, submitForm(t, h, filled, "Pause", 0).Code)
	assert.Equal(t, bus.Degraded, s.Health(t.Context()).Status)

	overview := getPage(h, "")
	assert.Contains(t, overview, "is paused: &lt;/pre&gt;&lt;script&gt;")
	assert.Contains(t, getPage(h, "page=figures"), "Resume")
	readOnly := dashboard.New(dashboard.Config{}, s.Admin())
	assert.NotContains(t, getPage(readOnly, ""), "Resume")
	assert.Equal(t, http.StatusForbidden, sendRequest(readOnly, http.MethodPost, "do=resume&"+target).Code)
	assert.Equal(t, http.StatusSeeOther, submitForm(t, h, overview, "Resume", 0).Code)
	assert.Equal(t, bus.Healthy, s.Health(t.Context()).Status)
}

func TestReplayOfCompensatedLettersIsOptIn(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	s, l, fixed := testharness.StartCompensatingService(w)
	w.Send("compensated", "hook fails")
	w.WaitForDeadLetters(l.DeadLetters(), 2)
	fixed.Store(true)
	h := dashboard.New(dashboard.Config{AllowActions: true}, s.Admin())
	confirmation := submitForm(t, h, getPage(h, "page=letters"), "Replay all", 0).Body.String()
	assert.Contains(t, confirmation, "Include 1 letter whose dead-letter hook has committed")
	assert.Contains(t, getPage(h, "page=letter&id=hook+fails"), "The dead-letter hook failed")
	partial := submitForm(t, h, confirmation, "Replay", 0).Body.String()
	assert.Contains(t, partial, "must be confirmed")
	assert.Contains(t, partial, "id=compensated", "the list stays")
	w.WaitForProcessedKeys("hook fails")
	checked := strings.Replace(confirmation, `type="checkbox"`, `type="hidden"`, 1)
	assert.Equal(t, http.StatusSeeOther, submitForm(t, h, checked, "Replay", 0).Code)
	w.WaitForProcessedKeys("compensated", "hook fails")
}
