package bus_test

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transform"
)

// keyService fails while it is down.
type keyService struct {
	transform.StaticKeys
	isDown *atomic.Bool
}

func (s keyService) GetKey(ctx context.Context, id string) ([]byte, error) {
	if s.isDown.Load() {
		return nil, errors.New("connection refused")
	}
	return s.StaticKeys.GetKey(ctx, id)
}

func newEncryption(currentID string, isDown *atomic.Bool) transform.Chain {
	keys := transform.StaticKeys{CurrentID: currentID, ByID: map[string][]byte{"old": make([]byte, 32), "new": bytes.Repeat([]byte("k"), 32)}}
	return transform.Chain{transform.Gzip{}, transform.Encryption{Keys: keyService{keys, isDown}}}
}

func TestEncryptedBodyIsNeverStoredAndSurvivesAKeyOutage(t *testing.T) {
	testharness.EachStore(t, func(t *testing.T, w *testharness.Fixture) {
		var isDown atomic.Bool
		isDown.Store(true)
		attempts := make(chan int, 1)
		s, l := w.Consumer(bus.Listener{DeadLettersInTable: true, Retry: retry.Policy{retry.Any().DeadLetter()}}, func(ctx context.Context, _ testharness.Tx, e testharness.Event) error {
			assert.Equal(t, "s3cret", e.Data)
			attempts <- handler.DeliveryOf(ctx).Attempt
			return errBoom
		}, testharness.SetHistory, func(s *testharness.Settings) { s.Transforms = newEncryption("new", &isDown) })
		sender := w.NewBus(func(s *testharness.Settings) { s.Service, s.Transforms = "sender", newEncryption("old", &isDown) })
		w.Start(sender)
		testharness.Commit(t.Context(), t, sender, testharness.Event{Data: "s3cret"}, bus.WithID("1"))
		testharness.Commit(t.Context(), t, sender, testharness.Event{Data: "s3cret"}, bus.WithDelay(time.Hour))
		testenv.WaitUntilEqual(t, true, func() bool { return w.Counted("snoozed")() > 0 })
		requireNoPlainText := func(table string) {
			var bodies [][]byte
			require.NoError(t, w.DB.Select(&bodies, "SELECT body FROM millbus_"+table))
			require.NotEmpty(t, bodies, table)
			require.NotContains(t, string(bytes.Join(bodies, nil)), "s3cret", table)
		}
		requireNoPlainText("inbox")
		isDown.Store(false)
		assert.Equal(t, 1, testenv.Receive(t, attempts))
		w.WaitForDeadLetters(l.DeadLetters(), 1)
		for _, table := range []string{"dead_letters", "scheduled", "history"} {
			requireNoPlainText(table)
		}
		assert.NotContains(t, w.Logs.String(), "s3cret")

		getPage := func(transforms transform.Chain, query string) string {
			page := httptest.NewRecorder()
			config := dashboard.Config{Transforms: transforms, Auth: func(next http.Handler) http.Handler { return next }}
			dashboard.New(config, s.Admin()).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/?"+query, nil))
			return page.Body.String()
		}
		assert.Contains(t, getPage(nil, "page=letter&id=1"), "The body is encrypted")
		assert.Contains(t, getPage(nil, "page=letters&body=s3cret"), "The search skipped encrypted bodies")
		assert.Contains(t, getPage(newEncryption("new", &isDown), "page=letter&id=1"), "s3cret")
		assert.Contains(t, getPage(newEncryption("new", &isDown), "page=letters&body=s3cret"), "Matches: 1")
	}, testenv.Engines...)
}

func TestEncryptedRequestCanBeSentAgain(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	b := w.NewBus(testharness.SetMultiTenant, func(s *testharness.Settings) { s.Transforms = newEncryption("new", &atomic.Bool{}) })
	bus.HandleRequest(b.Listen(w.Listener(bus.Listener{})), func(ctx context.Context, tx testharness.Tx, e testharness.Event) (testharness.FollowUpEvent, error) {
		return testharness.FollowUpEvent{Key: e.Key}, testharness.Record(ctx, tx, e)
	})
	w.Start(b)
	for range 2 {
		assert.Equal(t, "a", testenv.Must(b.Request[testharness.FollowUpEvent](bus.WithTenant(t.Context(), "t"), testharness.Event{Key: "a"}, bus.WithID("1"))).Key)
	}
	w.WaitForProcessedKeys("a")
}

func TestStartRefusesTransformsThatWouldNotEncrypt(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	encryption := newEncryption("new", &atomic.Bool{})[1]
	for expected, invalid := range map[string]transform.Transform{
		`ForTypes names "Test.event", which`: transform.ForTypes(encryption, "Test.event"),
		`must also name "Test.Former"`:       transform.ForTypes(encryption, "Test.Event"),
		`lacks the CurrentID "1"`:            transform.Encryption{Keys: transform.StaticKeys{CurrentID: "1"}},
		`key "1" is 5 bytes`:                 transform.ForTypes(transform.Encryption{Keys: transform.StaticKeys{ByID: map[string][]byte{"1": make([]byte, 5)}}}),
		"Encryption.Keys is nil":             transform.Encryption{},
	} {
		b := w.NewBus(func(s *testharness.Settings) { s.Transforms = transform.Chain{invalid} })
		bus.Alias[testharness.Event](b, "Test.Former")
		assert.ErrorContains(t, b.Start(t.Context()), expected)
	}
}
