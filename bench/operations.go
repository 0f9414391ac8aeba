package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
)

const deadLetters = 100_000

// timeOperations times what an operator waits for, and what telemetry costs.
func timeOperations() {
	program, remove := build("./cmd/millbus")
	defer remove()
	table := newTable("100,000 dead letters in\tdashboard's first page\tdlq list\tdlq replay\tits memory\tsearch by id\tsearch by body")
	for _, listener := range []struct{ name, database, queues string }{
		{"a classic queue", "postgres", "classic"}, {"a quorum queue", "postgres", "quorum"},
		{"a table on PostgreSQL", "postgres", "local"}, {"a table on MySQL", "mysql", "local"}, {"a table on SQLite", "sqlite", "local"},
	} {
		if !selected(*only, listener.name) {
			continue
		}
		log.Print(listener.name)
		s := standard
		s.database, s.queues = listener.database, listener.queues
		var measurements [6]series
		for range *rounds {
			for i, measurement := range measureRun(s, openMillbus, func(t *benchmarkRun, _ stack) [6]float64 { return measureReplay(t, program) }) {
				measurements[i] = append(measurements[i], measurement)
			}
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n", listener.name,
			measurements[0].median("%.0f ms"), measurements[1].median("%.0f ms"), measurements[2].median("%.0f/s"), measurements[3].median("%.0f MB"),
			measurements[4].median("%.0f ms"), measurements[5].median("%.0f ms"))
	}
	check(table.Flush())
	if selected(*only, "telemetry") {
		timeTelemetry()
	}
}

func milliseconds(work func()) float64 {
	startTime := time.Now()
	work()
	return time.Since(startTime).Seconds() * 1000
}

func (t *benchmarkRun) service(listener admin.ListenerInfo) *admin.Service {
	return admin.New(admin.Servers{DB: dburl.Store(t.db).DB, Broker: t.client, Log: slog.Default()}, "bench", listener)
}

// measureReplay makes dead letters, in a table if the transport is the local one, and then lists and replays them.
func measureReplay(t *benchmarkRun, program string) (measurements [6]float64) {
	ctx, listener, args := context.Background(), admin.ListenerInfo{Queue: t.name}, []string{"--db", t.databaseURL}
	if t.queues != "local" {
		listener.DeadLetterQueue = t.name + ".dead-letter"
		args = []string{"--broker", brokerServer().URL, "--queue", listener.DeadLetterQueue}
	}
	service := t.service(listener)
	check(service.Register(ctx))
	t.fillDeadLetters(listener)
	t.settle()

	handler := dashboard.New(dashboard.Config{Auth: func(next http.Handler) http.Handler { return next }}, service)
	loadPage := func(query, expected string) {
		page := httptest.NewRecorder()
		handler.ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/?page=letters"+query, nil))
		if !strings.Contains(page.Body.String(), expected) {
			log.Panic(page.Body)
		}
	}
	measurements[0] = milliseconds(func() { loadPage("", "1,000 of 100,000") })
	loadPage("&older=0", "Messages, newest first") // as the page's script does, so that the dashboard's read has ended
	command := func(more ...string) *exec.Cmd {
		waitUntil(func() bool { return must(t.service(listener).Listeners[0].DeadLetters.Depth(ctx)) == deadLetters })
		cmd := exec.Command(program, append(more, args...)...)
		cmd.Stdout, cmd.Stderr = io.Discard, io.Discard
		return cmd
	}
	list := command("dlq", "list", "--json")
	measurements[1] = milliseconds(func() { check(list.Run()) })
	for i, flag := range []string{"--id", "--body"} {
		search := command("dlq", "list", "--json", flag, "no letter has this")
		measurements[4+i] = milliseconds(func() { check(search.Run()) })
	}
	replay := command("dlq", "replay", "--all")
	measurements[2] = deadLetters * 1000 / milliseconds(func() {
		check(replay.Start())
		measurements[3] = float64(peakMemory(ctx, replay.Process.Pid) >> 20)
		check(replay.Wait())
	})
	waitUntil(func() bool { return t.depth()+t.number("SELECT COUNT(*) FROM millbus_inbox") == deadLetters })
	return measurements
}

func (t *benchmarkRun) fillDeadLetters(listener admin.ListenerInfo) {
	ctx, db := context.Background(), dburl.Store(t.db).DB
	seal := func(e event) contracts.Envelope {
		failure := deadletter.Describe(fmt.Errorf("account %d: %w", e.Account, errors.ErrUnsupported), strings.TrimSpace)
		failure.FailedAt, failure.Origin = time.Now(), deadletter.FormatQueueURI("rabbitmq", t.name)
		return deadletter.Letter{Envelope: e.envelope(), Failure: failure}.ToEnvelope()
	}
	for events := range slices.Chunk(t.events(0, deadLetters), 1000) {
		if name := listener.DeadLetterQueue; name != "" {
			t.send(events, func(e event) transport.Outgoing {
				return transport.Outgoing{Envelope: seal(e), To: transport.Destination{Queue: name, Declare: []string{name}}}
			})
			continue
		}
		check((*sqldb.DB)(db).Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error {
			for _, e := range events {
				check(deadletter.Table{DB: (*sqldb.DB)(db), Service: "bench", Listener: t.name}.Add(ctx, tx, seal(e)))
			}
			return nil
		}))
	}
}

func timeTelemetry() {
	endToEnd := func(t *benchmarkRun, s stack) float64 { return endToEndRate(t, s, 12_000) }
	withSDK := standard
	tracers := trace.NewTracerProvider(trace.WithBatcher(tracetest.NewNoopExporter()))
	withSDK.config.TracerProvider, withSDK.config.MeterProvider = tracers, metric.NewMeterProvider(metric.WithReader(metric.NewManualReader()))
	var plain, traced series
	for range *rounds {
		plain, traced = append(plain, measureRun(standard, openMillbus, endToEnd)), append(traced, measureRun(withSDK, openMillbus, endToEnd))
	}
	check(tracers.Shutdown(context.Background()))
	calls := costWithoutSDK()
	fmt.Printf("telemetry with no SDK: %v a message, which is %.2f%% of its time end to end\n", calls, 100*calls.Seconds()*plain.quantile(0.5))
	fmt.Printf("with the SDK, sampling all: %s against %s, %s\n", traced.median("%.0f/s"), plain.median("%.0f/s"), traced.over(plain))

	measureRun(standard, openMillbus, func(t *benchmarkRun, s stack) bool {
		t.makeModel(s)
		t.copyModel(1_000_000, "due_at, destination", "due_at + n, destination")
		service := t.service(admin.ListenerInfo{Queue: t.name})
		read := func() { service.Status(context.Background()) }
		fmt.Printf("gauges with 1,000,000 rows waiting: %.0f ms to count, then %.1f ms while that is reused\n", milliseconds(read), milliseconds(read))
		return true
	})
}

// costWithoutSDK times the calls that one message causes, since Millbus has no switch that leaves them out.
func costWithoutSDK() time.Duration {
	t := must(telemetry.New(telemetry.Config{
		Log: slog.Default(), Tracers: otel.GetTracerProvider(), Meters: otel.GetMeterProvider(),
		Propagator: propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{}),
	}))
	origin, stream, envelope := t.NewPublishTracer("exchange", "type"), t.NewHandlerMetrics("queue", "type"), event{}.envelope()
	return time.Duration(testing.Benchmark(func(b *testing.B) {
		for b.Loop() {
			telemetry.End(origin.Create(b.Context(), envelope), "")
			t.CountConfirmed(b.Context(), time.Millisecond)
			t.RecordSends(b.Context(), []transport.Outgoing{{Envelope: envelope}}, []error{nil}, time.Time{})
			ctx, span := stream.Process(telemetry.WithHandlerMetrics(b.Context(), stream), 1, []contracts.Envelope{envelope})
			stream.RecordDuration(ctx, time.Millisecond, "")
			telemetry.End(span, "")
			stream.Count(ctx, telemetry.Handled)
		}
	}).NsPerOp())
}
