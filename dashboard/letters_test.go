package dashboard_test

import (
	"bytes"
	"context"
	"errors"
	"html"
	"net/http"
	"net/url"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store"
)

func listLetterIDs(page string) (ids []string) {
	for _, link := range letterLinkPattern.FindAllStringSubmatch(page, -1) {
		ids = append(ids, testenv.Must(url.ParseQuery(html.UnescapeString(link[1]))).Get("id"))
	}
	return ids
}

func TestSearchAndPaging(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		s := w.Service()
		w.Listen(s, bus.Listener{Queue: w.Broker.Name("empty"), Bind: []string{}, DeadLettersInTable: true}).Handle(testharness.Record)
		l := w.Listen(s, bus.Listener{DeadLettersInTable: true, Retry: retry.Policy{retry.Any().DeadLetter()}})
		l.Handle(func(context.Context, testharness.Tx, testharness.Event) error { return errors.New("no stock") })
		w.Start(s)
		h := dashboard.New(dashboard.Config{RedactBody: func(_ string, body []byte) []byte { return bytes.ReplaceAll(body, []byte("4111"), nil) }}, s.Admin())
		keys := testharness.Keys(120)
		w.Send(keys...)
		testenv.WaitUntilEqual(t, len(keys), testharness.Depth(l.DeadLetters()))
		last := testharness.Envelope("last")
		last.Headers[contracts.HeaderCorrelationID], last.Headers[contracts.HeaderTenantID] = "order-7", "acme"
		last.Body = []byte(`{"key": "last", "data": "M\u00FCller \u0026 Co, card 4111"}`)
		w.SendRaw(last)
		testenv.WaitUntilEqual(t, len(keys)+1, testharness.Depth(l.DeadLetters()))

		first := getPage(h, "page=letters")
		assert.Equal(t, "last", listLetterIDs(first)[0], "of the listener that has letters")
		assert.Contains(t, first, "tenant acme")
		assert.Contains(t, first, "older=21")
		assert.ElementsMatch(t, append(keys, "last"), append(listLetterIDs(first), listLetterIDs(getPage(h, "page=letters&older=21"))...))
		for _, query := range []string{"id=last", "id=+last", "correlation_id=order-7", "tenant=acme&newer_than=1h", "body=CARD", "body=m%C3%BCller+%26+co"} {
			assert.Equal(t, []string{"last"}, listLetterIDs(getPage(h, "page=letters&"+query)), query)
		}
		for _, query := range []string{"body=4111", "older_than=1h", "type=Other"} {
			assert.Contains(t, getPage(h, "page=letters&"+query), "Nothing matches", query)
		}
		assert.Equal(t, http.StatusBadRequest, sendRequest(h, http.MethodGet, "page=letters&older_than=soon").Code)
	}, testenv.Engines...)
}

func TestOverviewShowsAQueueThatNothingConsumes(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		s, _ := w.Consumer(bus.Listener{}, testharness.Record)
		servers := admin.Servers{DB: (*store.DB)(s.DB), Broker: w.Broker.Client(t), Log: w.Logs.Logger()}
		newDashboard := func(servers admin.Servers) http.Handler {
			return dashboard.New(dashboard.Config{FindServices: func(ctx context.Context) ([]*admin.Service, error) { return admin.Discover(ctx, servers) }})
		}
		waitForText := func(h http.Handler, pattern string) {
			testenv.WaitUntilEqual(t, true, func() bool { return regexp.MustCompile(pattern).MatchString(getPage(h, "")) }, pattern)
		}
		h := newDashboard(servers)
		waitForText(h, "(?s)Flowing.*1 replica")
		waitForText(newDashboard(admin.Servers{DB: servers.DB, Log: servers.Log}), "(?s)>Unknown<.*--broker")

		require.NoError(t, s.Stop())
		waitForText(h, "Not running")
		w.Send("a", "b")
		waitForText(h, "(?s)Needs attention.*has 2 messages and no consumer")
		w.Start(w.Service(func(c *testharness.Settings) { c.Service = "later" }))
		waitForText(h, "<h2>later</h2>")
	})
}

func TestCountIncludesLettersThatThisProcessIsReading(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		_, l, _ := testharness.StartFailingService(w, bus.Listener{})
		w.Send("a", "b", "c")
		testenv.WaitUntilEqual(t, 3, testharness.Depth(l.DeadLetters()))
		report := testenv.Must(l.DeadLetters().Each(t.Context(), deadletter.Selection{Limit: 1}, func(deadletter.Letter) error {
			testenv.WaitUntilEqual(t, 3, testharness.Depth(l.DeadLetters()))
			return nil
		}))
		assert.Equal(t, 1, report.Done)
	}, testenv.Classic, testenv.Quorum)
}
