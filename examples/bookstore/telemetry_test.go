package main

import (
	"context"
	"database/sql/driver"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/examples/bookstore/internal/sandbox"
	"github.com/millbus/millbus/internal/testing/testenv"
)

// failFirstRuns makes the first run of each message that it picks fail.
func failFirstRuns(picks func(*message.Message) bool) []message.HandlerMiddleware {
	var seen sync.Map
	return []message.HandlerMiddleware{func(next message.HandlerFunc) message.HandlerFunc {
		return func(m *message.Message) ([]*message.Message, error) {
			if _, again := seen.LoadOrStore(m.UUID, true); !again && picks(m) {
				return nil, driver.ErrBadConn
			}
			return next(m)
		}
	}}
}

func TestOneTraceRunsFromTheRequestAcrossARetry(t *testing.T) {
	t.Parallel()
	spans := tracetest.NewSpanRecorder()
	s := startSandbox(t, sandbox.Options{BrokerURL: testenv.NewBroker(t, testenv.Classic).URL, Config: bus.Config{
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)), Middleware: failFirstRuns(func(*message.Message) bool { return true }),
	}})
	call(t, http.MethodPut, s.CatalogURL+"/api/v1/admin/books/"+emma+"/price", `{"price": 219.90}`)
	call(t, http.MethodPost, s.OrderingURL+"/api/v1/orders", `{"customerEmail": "a@example.com", "lines": [{"isbn": "`+emma+`", "quantity": 1}]}`)
	// Two requests, seven messages with four spans each, three saga steps, and the timeout that one of them sets.
	testenv.WaitUntilEqual(t, 2+7*4+3+1, func() int { return len(spans.Ended()) })
	assert.True(t, slices.ContainsFunc(spans.Ended(), func(span sdktrace.ReadOnlySpan) bool { return span.Name() == "saga checkout" }))

	names, traces := map[trace.SpanID]string{}, map[trace.TraceID]bool{}
	for _, span := range spans.Ended() {
		names[span.SpanContext().SpanID()], traces[span.SpanContext().TraceID()] = span.Name(), true
		if span.SpanKind() == trace.SpanKindServer {
			names[span.SpanContext().SpanID()] = "request"
		}
	}
	var tree []string
	for _, span := range spans.Ended() {
		if strings.HasPrefix(names[span.Parent().SpanID()], "create bookstore.") || strings.HasPrefix(span.Name(), "create bookstore.") {
			tree = append(tree, fmt.Sprint(names[span.Parent().SpanID()], " > ", span.Name(), " failed=", span.Status().Code == codes.Error))
		}
	}
	assert.Len(t, traces, 2)
	assert.ElementsMatch(t, []string{
		"request > create bookstore.catalog failed=false",
		"create bookstore.catalog > send bookstore.catalog failed=false",
		"create bookstore.catalog > process ordering.catalog-events failed=true",
		"create bookstore.catalog > process ordering.catalog-events failed=false",
		"request > create bookstore.ordering failed=false",
		"create bookstore.ordering > send bookstore.ordering failed=false",
		"create bookstore.ordering > process notifications.ordering-events failed=true",
		"create bookstore.ordering > process notifications.ordering-events failed=false",
	}, tree)
}

var sample = regexp.MustCompile(`(?m)^millbus_(\w+)\{.*\} (\S+)$`)

// awaitMetrics compares the sum over each metric's series.
func awaitMetrics(t *testing.T, serviceURL string, expected map[string]float64) (page string) {
	t.Helper()
	testenv.WaitUntilEqual(t, expected, func() map[string]float64 {
		_, page = call(t, http.MethodGet, serviceURL+"/metrics", "")
		got := map[string]float64{}
		for _, match := range sample.FindAllStringSubmatch(page, -1) {
			if _, isExpected := expected[match[1]]; isExpected {
				got[match[1]] += testenv.Must(strconv.ParseFloat(match[2], 64))
			}
		}
		return got
	})
	return page
}

func TestMetricsAndHealthAfterAKnownScenario(t *testing.T) {
	t.Parallel()
	s := startSandbox(t, sandbox.Options{Config: bus.Config{Middleware: failFirstRuns(func(m *message.Message) bool { return m.UUID == "flaky" })}})
	price := func(id, isbn string, version int64) {
		require.NoError(t, s.Catalog.InTx(t.Context(), func(ctx context.Context, tx *sqlx.Tx) error {
			return s.Catalog.Publish(ctx, tx, contracts.BookPriceChanged{ISBN: isbn, NewPrice: "1.00", Currency: "TRY", Version: version}, bus.WithID(id))
		}))
	}
	s.Broker.Cut.Store(true)
	price("fresh", emma, 7)
	price("fresh", emma, 7)
	price("stale", "9780141439549", 1)
	price("unknown", "9780000000002", 2)
	page := awaitMetrics(t, s.CatalogURL, map[string]float64{"outbox_pending": 4, "outbox_held": 0, "connection_up": 1})
	assert.NotRegexp(t, `millbus_outbox_oldest_age_seconds\{.*\} 0\n`, page)
	assert.Contains(t, awaitReady(t, s.CatalogURL), `"degraded"`)

	s.Broker.Cut.Store(false)
	awaitMetrics(t, s.OrderingURL, map[string]float64{"messages_handled_total": 2})
	price("flaky", emma, 8)
	page = awaitMetrics(t, s.CatalogURL, map[string]float64{
		"outbox_pending": 0, "outbox_held": 0, "outbox_oldest_age_seconds": 0, "outbox_lag_seconds_count": 5, "connection_up": 2,
	})
	page += awaitMetrics(t, s.OrderingURL, map[string]float64{
		"messages_handled_total": 3, "messages_repeated_total": 1, "messages_stale_total": 1, "messages_retried_total": 1,
		"messages_discarded_total": 0, "messages_ignored_total": 0, "messages_dead_lettered_total": 1, "handler_duration_seconds_count": 6,
		"inbox_parked": 0, "dead_letters_depth": 1, "listener_up": 2, "connection_up": 2,
	})
	require.NoError(t, s.Ordering.CatalogEvents.Pause(t.Context(), "maintenance"))
	page += awaitMetrics(t, s.OrderingURL, map[string]float64{"listener_paused": 1, "listener_breaker_open": 0, "schedule_overdue_seconds": 0})

	rules := string(testenv.Must(os.ReadFile("../../docs/alerts.yml")))
	for _, name := range slices.Compact(regexp.MustCompile(`\b(millbus|messaging)_\w+`).FindAllString(rules, -1)) {
		assert.True(t, strings.Contains(page, name+"{") || strings.Contains(page, name+"="), "the alert rules use %s", name)
	}
}
