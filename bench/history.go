package main

import (
	"crypto/md5"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"
	"uuid"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/dashboard"
)

const historyRowCount = 10_000_000

// timeHistory shows what Config.History costs, and that a large history is quick to read and to prune.
func timeHistory() {
	withHistory := standard
	withHistory.config.History = time.Hour
	if selected(*only, "cost") {
		ratio := compareRuns(withHistory, standard, func(t *benchmarkRun, s stack) float64 { return endToEndRate(t, s, 12_000) })
		fmt.Println("end to end with a history:", ratio)
	}
	if selected(*only, "size") {
		measureRun(withHistory, openMillbus, measureLargeHistory)
	}
}

// compareRuns alternates which setting goes first.
func compareRuns(changed, base setting, measure func(*benchmarkRun, stack) float64) string {
	var results [2]series
	for round := range *rounds {
		for _, i := range []int{round % 2, 1 - round%2} {
			results[i] = append(results[i], measureRun([]setting{changed, base}[i], openMillbus, measure))
		}
	}
	return fmt.Sprintf("%s against %s, %s", results[0].median("%.0f/s"), results[1].median("%.0f/s"), results[0].over(results[1]))
}

func measureLargeHistory(t *benchmarkRun, s stack) bool {
	const eventsPerConversation = 20
	endToEndRate(t, s, eventsPerConversation/2)
	t.db.MustExec(`INSERT INTO millbus_history SELECT expires_at + n, service, md5(n::text)::uuid::text::bytea, event, message_id, headers, body
		FROM generate_series(1, $1::int) AS n, millbus_history ORDER BY n`, historyRowCount/eventsPerConversation)
	handler := dashboard.New(dashboard.Config{Auth: func(next http.Handler) http.Handler { return next }}, t.service(admin.ListenerInfo{Queue: t.name}))
	var durations series
	for i := range 50 {
		id := uuid.UUID(md5.Sum(fmt.Append(nil, 1+i*9973)))
		durations = append(durations, milliseconds(func() {
			page := httptest.NewRecorder()
			handler.ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/?page=history&correlation_id="+id.String(), nil))
			if !strings.Contains(page.Body.String(), "10 messages over") {
				log.Panic(page.Body)
			}
		}))
	}
	fmt.Printf("one conversation's page among 10,000,000 events: %s, at most %.1f ms; an event takes %d bytes\n",
		durations.median("%.1f ms"), durations.quantile(1), t.number("SELECT pg_total_relation_size('millbus_history')")/historyRowCount)

	const expiredCount = 500_000
	t.db.MustExec("UPDATE millbus_history SET expires_at = 1 WHERE ctid = ANY (ARRAY(SELECT ctid FROM millbus_history ORDER BY expires_at LIMIT $1))", expiredCount)
	startTime := t.settle()
	s.start(false, notHandled, nil)
	waitUntil(func() bool {
		time.Sleep(100 * time.Millisecond)
		return t.number("SELECT MIN(expires_at) FROM millbus_history") > 1
	})
	fmt.Printf("pruning: %.0f events/s\n", rate(expiredCount, startTime))
	return true
}
