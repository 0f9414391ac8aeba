package dashboard_test

import (
	"bytes"
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestSagaPages(t *testing.T) {
	t.Parallel()
	s := testharness.StartOperatedService(testharness.OnStore(t, testenv.SQLite))
	h := dashboard.New(dashboard.Config{RedactBody: func(name string, body []byte) []byte {
		return bytes.ReplaceAll(body, []byte("open"), []byte("redacted "+name))
	}}, s.Admin())
	list := getPage(h, "page=sagas")
	assert.Contains(t, list, "cart (1 running)")
	assert.NotContains(t, list, ">closed<")
	assert.Contains(t, getPage(h, "page=sagas&show=completed"), ">closed<")
	assert.Contains(t, getPage(h, "page=sagas&show=1h"), "Nothing matches")

	instance := getPage(h, "page=instance&saga=cart&id=running&tenant="+url.QueryEscape(testharness.Markup))
	assert.Regexp(t, `(?s)redacted cart.*Pending timeouts.*expiry`, instance)
	assert.NotContains(t, list+instance+getPage(h, "page=scheduled"), testharness.Markup)
	assert.Contains(t, getPage(h, "page=instance&id=waiting"), "1 parked message")
	for _, query := range []string{"page=instance&id=running", "page=instance"} {
		assert.Equal(t, http.StatusNotFound, sendRequest(h, http.MethodGet, query).Code)
	}
}

func TestScheduleActions(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	s := testharness.StartOperatedService(w)
	h := dashboard.New(dashboard.Config{AllowActions: true}, s.Admin())
	for _, label := range []string{"Pause", "Run now", "Resume"} {
		assert.Equal(t, http.StatusSeeOther, submitForm(t, h, getPage(h, "page=schedules"), label, 0).Code)
	}
	w.WaitForProcessedKeys("report")
	readOnly := dashboard.New(dashboard.Config{}, s.Admin())
	assert.NotContains(t, getPage(readOnly, "page=schedules"), "<button")
	assert.Equal(t, http.StatusForbidden, sendRequest(readOnly, http.MethodPost, "do=run-schedule&service=test&name=report").Code)
}
