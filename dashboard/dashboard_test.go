package dashboard_test

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func sendRequest(h http.Handler, method, query string, headers ...string) *httptest.ResponseRecorder {
	request := httptest.NewRequest(method, "http://localhost/any/path?"+query, nil)
	request.RemoteAddr = "127.0.0.1:1"
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	response := httptest.NewRecorder()
	h.ServeHTTP(response, request)
	return response
}

func TestGuards(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	s, l, _ := testharness.StartFailingService(w, bus.Listener{})
	w.Send("secret")
	w.WaitForDeadLetters(l.DeadLetters(), 1)
	const discard = "service=test&do=discard&all=yes"
	readOnly := dashboard.New(dashboard.Config{RedactBody: func(_ string, body []byte) []byte {
		return bytes.ReplaceAll(body, []byte("secret"), []byte("hidden"))
	}}, s.Admin())
	active := dashboard.New(dashboard.Config{AllowActions: true}, s.Admin())
	guarded := dashboard.New(dashboard.Config{Auth: func(http.Handler) http.Handler { return http.NotFoundHandler() }}, s.Admin())

	page := sendRequest(readOnly, http.MethodGet, "page=letter&id=secret").Body.String()
	assert.Contains(t, page, "&#34;key&#34;: &#34;hidden&#34;")
	assert.NotContains(t, page, "<button")
	for name, response := range map[string]*httptest.ResponseRecorder{
		"read-only":       sendRequest(readOnly, http.MethodPost, discard),
		"cross-site":      sendRequest(active, http.MethodPost, discard, "Sec-Fetch-Site", "cross-site"),
		"another origin":  sendRequest(active, http.MethodPost, discard, "Origin", "http://shop.example"),
		"cross-site read": sendRequest(active, http.MethodGet, "page=letters", "Sec-Fetch-Site", "cross-site"),
		"through a proxy": sendRequest(active, http.MethodGet, "", "X-Forwarded-For", "192.0.2.1"),
	} {
		assert.Equal(t, http.StatusForbidden, response.Code, name)
	}
	assert.Equal(t, http.StatusNotFound, sendRequest(guarded, http.MethodGet, "page=figures").Code)
	assert.Equal(t, http.StatusNotFound, sendRequest(active, http.MethodGet, "page=letter&id=other").Code)
	assert.Equal(t, http.StatusBadRequest, sendRequest(active, http.MethodPost, "service=test&do=discard").Code)
	assert.Equal(t, http.StatusOK, sendRequest(active, http.MethodGet, discard).Code)
	assert.Equal(t, 1, testharness.Depth(l.DeadLetters())(), "none of these changed anything")
}

func TestActionsOnGroupsAndHeldMessages(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s, l, fixed := testharness.StartFailingService(w, bus.Listener{DeadLettersInTable: w.DB.Store == testenv.MySQL})
		h := dashboard.New(dashboard.Config{AllowActions: true}, s.Admin())
		keys := testharness.Keys(1010)
		w.Send(keys...)
		testenv.WaitUntilEqual(t, len(keys), testharness.Depth(l.DeadLetters()))
		other := testharness.Envelope("other")
		other.Body = nil
		w.SendRaw(other)
		testenv.WaitUntilEqual(t, len(keys)+1, testharness.Depth(l.DeadLetters()))

		page := sendRequest(h, http.MethodGet, "page=letters").Body.String()
		assert.Contains(t, page, "the first 1,000 of 1,011 dead letters")
		testenv.WaitUntilEqual(t, len(keys)+1, testharness.Depth(l.DeadLetters()))
		assert.Contains(t, getPage(h, "page=letters&older=0"), "millbus.BadBody", "a new cause behind a large one")
		testenv.WaitUntilEqual(t, len(keys)+1, testharness.Depth(l.DeadLetters()))
		fixed.Store(true)
		group := regexp.MustCompile(`group=(\w+)`).FindStringSubmatch(page)[1]
		requireDoneCount(t, "1010", confirmAction(t, h, "do=replay&group="+group, "Replay"))
		w.WaitForProcessedKeys(keys...)
		assert.Equal(t, "other", w.WaitForDeadLetters(l.DeadLetters(), 1)[0].ID)

		require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
			return s.Publish(ctx, tx, testharness.FollowUpEvent{}, bus.WithID("stuck"))
		}))
		testenv.WaitUntilEqual(t, true, func() bool {
			return bytes.Contains(sendRequest(h, http.MethodGet, "page=held").Body.Bytes(), []byte("id=stuck"))
		})
		requireDoneCount(t, "1", confirmAction(t, h, "do=discard-held&id=stuck", "Discard"))
		w.Logs.WaitForText(t, `"held message discarded" service=test message_id=stuck`)
	}, testenv.Postgres, testenv.MySQL)
}

func TestScheduledMessagesAndWaitingKeys(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	s, _, fixed := testharness.StartFailingService(w, bus.Listener{Ordered: true})
	h := dashboard.New(dashboard.Config{AllowActions: true}, s.Admin())
	require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
		return errors.Join(
			s.Publish(ctx, tx, testharness.Event{Key: "early"}, bus.WithID("early"), bus.WithDelay(time.Hour)),
			s.Publish(ctx, tx, testharness.Event{Key: "never"}, bus.WithID("never"), bus.WithDelay(time.Hour)),
			s.Publish(ctx, tx, bus.Many([]testharness.Event{{Key: "waits"}, {}, {}}), bus.WithKey("<order>")),
			s.Publish(ctx, tx, bus.Many([]testharness.FollowUpEvent{{}, {}}), bus.WithKey("<echo>")))
	}))
	for page, expected := range map[string]string{"scheduled": "id=never", "parked": "Holds up 2 messages", "held&list=waiting": "&lt;echo&gt;"} {
		testenv.WaitUntilEqual(t, true, func() bool {
			return bytes.Contains(sendRequest(h, http.MethodGet, "page="+page).Body.Bytes(), []byte(expected))
		}, page)
	}
	fixed.Store(true)
	requireDoneCount(t, "1", confirmAction(t, h, "do=cancel&id=never", "Cancel"))
	requireDoneCount(t, "1", confirmAction(t, h, "do=send&all=yes", "Send"))
	w.WaitForProcessedKeys("early")
}
