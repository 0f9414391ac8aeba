package dashboard_test

import (
	"context"
	"html"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

var (
	formPattern        = regexp.MustCompile(`(?s)<form method="post" action="\?([^"]*)"(.*?)<button[^>]*>([^<]*)</button>`)
	hiddenFieldPattern = regexp.MustCompile(`<input type="hidden" name="([^"]*)" value="([^"]*)">`)
	letterLinkPattern  = regexp.MustCompile(`href="\?([^"]*page=letter&[^"]*)"`)
)

func getPage(h http.Handler, query string) string {
	return sendRequest(h, http.MethodGet, query).Body.String()
}

// submitForm submits the form of a page's button, as a browser would. index counts the buttons with that label.
func submitForm(t *testing.T, h http.Handler, page, label string, index int) *httptest.ResponseRecorder {
	t.Helper()
	var forms [][]string
	for _, form := range formPattern.FindAllStringSubmatch(page, -1) {
		if form[3] == label {
			forms = append(forms, form)
		}
	}
	require.Greater(t, len(forms), index, "buttons labelled %q in %s", label, page)
	fields := url.Values{}
	for _, field := range hiddenFieldPattern.FindAllStringSubmatch(forms[index][2], -1) {
		fields.Add(field[1], html.UnescapeString(field[2]))
	}
	request := httptest.NewRequest(http.MethodPost, "http://localhost/?"+html.UnescapeString(forms[index][1]), strings.NewReader(fields.Encode()))
	request.RemoteAddr = "127.0.0.1:1"
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	response := httptest.NewRecorder()
	h.ServeHTTP(response, request)
	return response
}

// confirmAction requests an action, and submits its confirmation page.
func confirmAction(t *testing.T, h http.Handler, query, label string) *httptest.ResponseRecorder {
	t.Helper()
	return submitForm(t, h, sendRequest(h, http.MethodPost, "service=test&"+query).Body.String(), label, 0)
}

func requireDoneCount(t *testing.T, expected string, response *httptest.ResponseRecorder) {
	t.Helper()
	require.Regexp(t, "^millbus-notice=[a-z-]+:"+expected+";", response.Header().Get("Set-Cookie"), response.Body.String())
}

func eachDeadLetterBackend(t *testing.T, test func(*testing.T, *testharness.Fixture, bus.Listener)) {
	t.Run("table", func(t *testing.T) {
		testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) { test(t, w, bus.Listener{DeadLettersInTable: true}) }, testenv.Engines...)
	})
	t.Run("queue", func(t *testing.T) {
		testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) { test(t, w, bus.Listener{}) })
	})
}

func TestAGroupActionChangesOnlyTheConfirmedLetters(t *testing.T) {
	eachDeadLetterBackend(t, func(t *testing.T, w *testharness.Fixture, listener bus.Listener) {
		s, l, _ := testharness.StartFailingService(w, listener)
		h := dashboard.New(dashboard.Config{AllowActions: true}, s.Admin())
		w.Send("a")
		w.WaitForDeadLetters(l.DeadLetters(), 1)
		page := getPage(h, "page=letters&error=stock")
		w.Send("b", "c")
		w.WaitForDeadLetters(l.DeadLetters(), 3)

		confirmation := submitForm(t, h, page, "Discard", 0).Body.String()
		require.Contains(t, confirmation, "Discard 3 dead letters?")
		w.Send("d", "e")
		w.WaitForDeadLetters(l.DeadLetters(), 5)
		requireDoneCount(t, "3", submitForm(t, h, confirmation, "Discard", 0))
		w.WaitForDeadLetters(l.DeadLetters(), 2)
		requireDoneCount(t, "0", submitForm(t, h, confirmation, "Discard", 0))
		remaining := w.WaitForDeadLetters(l.DeadLetters(), 2)
		assert.ElementsMatch(t, []string{"d", "e"}, []string{remaining[0].ID, remaining[1].ID})
	})
}

func TestAnActionOnALetterLeavesAnotherWithItsID(t *testing.T) {
	eachDeadLetterBackend(t, func(t *testing.T, w *testharness.Fixture, listener bus.Listener) {
		s, l, _ := testharness.StartFailingService(w, listener)
		h := dashboard.New(dashboard.Config{AllowActions: true}, s.Admin())
		for i, key := range []string{"first", "second"} {
			message := testharness.Envelope(key)
			message.ID = "shared"
			w.SendRaw(message)
			w.WaitForDeadLetters(l.DeadLetters(), i+1)
		}
		links := letterLinkPattern.FindAllStringSubmatch(getPage(h, "page=letters"), -1)
		require.Len(t, links, 2)
		testenv.WaitUntilEqual(t, 2, testharness.Depth(l.DeadLetters()))
		page := getPage(h, html.UnescapeString(links[0][1]))
		assert.Contains(t, page, "second")
		testenv.WaitUntilEqual(t, 2, testharness.Depth(l.DeadLetters()))
		requireDoneCount(t, "1", submitForm(t, h, page, "Discard", 0))
		assert.Contains(t, w.WaitForDeadLetters(l.DeadLetters(), 1)[0].Error, "first")
	})
}

func TestAnActionOnAnOutboxRowLeavesOthersWithItsID(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, _, _ := testharness.StartFailingService(w, bus.Listener{})
		h := dashboard.New(dashboard.Config{AllowActions: true}, s.Admin())
		publish := func(options ...bus.PublishOption) {
			require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				return s.Publish(ctx, tx, testharness.FollowUpEvent{}, append(options, bus.WithID("shared"))...)
			}))
		}
		for range 3 {
			publish()
			publish(bus.WithDelay(time.Hour))
		}
		testenv.WaitUntilEqual(t, 3, w.DB.Rows("millbus_outbox WHERE hold IS NOT NULL"))

		held := getPage(h, "page=held")
		requireDoneCount(t, "1", submitForm(t, h, held, "Discard", 1))
		assert.Equal(t, 2, w.DB.Rows("millbus_outbox WHERE seq IN (1, 3)")())
		confirmation := submitForm(t, h, held, "Retry all", 0).Body.String()
		require.Contains(t, confirmation, "Retry 2 held messages?")
		publish()
		testenv.WaitUntilEqual(t, 3, w.DB.Rows("millbus_outbox WHERE hold IS NOT NULL"))
		requireDoneCount(t, "2", submitForm(t, h, confirmation, "Retry", 0))
		testenv.WaitUntilEqual(t, 3, w.DB.Rows("millbus_outbox WHERE hold IS NOT NULL"))
		requireDoneCount(t, "1", submitForm(t, h, held, "Retry", 0))

		scheduled := getPage(h, "page=scheduled")
		requireDoneCount(t, "1", submitForm(t, h, scheduled, "Cancel", 1))
		requireDoneCount(t, "1", submitForm(t, h, scheduled, "Send now", 2))
		testenv.WaitUntilEqual(t, 1, w.DB.Rows("millbus_scheduled"))
		assert.Equal(t, 1, w.DB.Rows("millbus_scheduled WHERE seq = 1")())
	}, testenv.Engines...)
}
