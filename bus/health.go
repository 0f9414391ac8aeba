package bus

import (
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"

	"github.com/millbus/millbus/internal/consumer"
	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/text"
)

// Condition is how a bus is doing.
type Condition string

const (
	// Healthy means that messages flow.
	Healthy Condition = "healthy"
	// Degraded means that the service still takes writes, but that messages wait.
	Degraded Condition = "degraded"
	// Down means that the database does not answer or is read-only, or that the bus is not running.
	Down Condition = "down"
)

// Health is a bus's condition, and why. It holds no error text, but it does repeat a pause's reason.
type Health struct {
	Status   Condition `json:"status"`
	Problems []string  `json:"problems,omitempty"`
}

const (
	pingTimeout = 2 * time.Second
	// statusTimeout keeps an answer within the second that Kubernetes gives a probe.
	statusTimeout = 500 * time.Millisecond
	// gaugeTimeout keeps an unavailable server from failing the scrape of all other metrics.
	gaugeTimeout = 2 * time.Second
)

// Health checks the bus in a few round trips, however many listeners it has. It is degraded if the broker is
// unavailable, or if messages are not advancing.
func (c *core) Health(ctx context.Context) Health {
	if c.state.Load() != stateRunning {
		return Health{Down, []string{"the bus is not running"}}
	}
	if problem := c.checkDatabase(ctx); problem != "" {
		return Health{Down, []string{problem}}
	}
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	problems := slices.Concat(c.admin.ListBackendProblems(ctx), c.admin.ListOrphanProblems(ctx), c.tasks.listListenerProblems())
	if c.storage != nil && c.storage.schedules != nil {
		problems = append(problems, c.storage.schedules.ListProblems()...)
	}
	if c.telemetry.Database.Err() != nil {
		problems = append(problems, "internal database queries are failing")
	}
	if len(problems) > 0 {
		return Health{Degraded, problems}
	}
	return Health{Status: Healthy}
}

func (c *core) checkDatabase(ctx context.Context) (problem string) {
	if c.storage == nil {
		return ""
	}
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	switch err := c.storage.db.CheckWritable(ctx); {
	case err == nil:
		return ""
	case c.storage.db.Dialect().Classify(err) == sqldb.ReadOnly:
		return "the database is read-only"
	}
	return "the database does not answer"
}

func (t *tasks) listListenerProblems() (problems []string) {
	for _, status := range t.consumers.GetStatuses() {
		if status.SubscriberErr != nil {
			problems = append(problems, "the listener on "+status.Queue+" is not consuming")
		}
		if status.AbandonedCount > 0 {
			problems = append(problems, "the listener on "+status.Queue+" has "+text.Count(status.AbandonedCount, "handler")+" running past the timeout")
		}
		if pause := status.Flow.Pause; pause != nil {
			problems = append(problems, pause.FormatProblem(status.Queue))
		}
		if breaker := status.Flow.Breaker; breaker != nil {
			problems = append(problems, breaker.FormatProblem(status.Queue))
		}
		if t.poller == nil {
			continue
		}
		if messageType := t.poller.GetUnhandledType(status.Queue); messageType != "" {
			problems = append(problems, inboxdb.FormatUnhandledType(status.Queue, messageType))
		}
		if slices.Contains(t.poller.ListStalledListeners(), status.Queue) && !status.Flow.IsClosed() && !status.IsLimited {
			problems = append(problems, "the listener on "+status.Queue+" has parked messages that are overdue")
		}
	}
	return problems
}

// Readiness answers with the bus's [Health] as JSON: 503 if it is down, and otherwise 200.
func (c *core) Readiness() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { c.Health(r.Context()).write(w) })
}

// Liveness answers 200 until Stop has returned. It asks no server, so that an outage restarts no process.
func (c *core) Liveness() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		health := Health{Status: Healthy}
		if c.state.Load() == stateStopped {
			health = Health{Down, []string{"the bus has stopped"}}
		}
		health.write(w)
	})
}

func (h Health) write(w http.ResponseWriter) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	if h.Status == Down {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(h) // fails only if the client has disconnected
}

// readGauges omits a value that it cannot read, since a zero would look like good news.
func (c *core) readGauges(ctx context.Context, report telemetry.Report) {
	ctx, cancel := context.WithTimeout(ctx, gaugeTimeout)
	defer cancel()
	status := c.admin.Status(ctx)
	if backlog := status.Outbox; backlog != nil {
		report(telemetry.Pending, "", float64(backlog.Pending))
		report(telemetry.Held, "", float64(backlog.Held))
		report(telemetry.OldestAge, "", backlog.OldestAge.Seconds())
	}
	if status.Scheduled != nil {
		report(telemetry.Scheduled, "", float64(*status.Scheduled))
	}
	for _, saga := range status.Sagas {
		report(telemetry.SagasRunning, saga.Name, float64(saga.Running))
	}
	for _, schedule := range status.Schedules {
		report(telemetry.ScheduleLag, schedule.Name, schedule.Overdue.Seconds())
	}
	reportUp := func(gauge telemetry.Gauge, label string, up bool) {
		report(gauge, label, map[bool]float64{true: 1}[up])
	}
	if status.DatabaseUp != nil {
		reportUp(telemetry.ServerUp, "database", *status.DatabaseUp && c.telemetry.Database.Err() == nil)
	}
	reportUp(telemetry.ServerUp, "broker", *status.BrokerUp)
	var consumers []consumer.Status
	if c.state.Load() == stateRunning {
		consumers = c.tasks.consumers.GetStatuses()
	}
	for i, l := range status.Listeners {
		if l.Inbox != nil {
			report(telemetry.Parked, l.Queue, float64(l.Inbox.Parked))
			report(telemetry.Waiting, l.Queue, float64(l.Inbox.Waiting))
		}
		if l.DeadLetters != nil {
			report(telemetry.DeadLetters, l.Queue, float64(*l.DeadLetters))
		}
		reportUp(telemetry.ListenerUp, l.Queue, consumers != nil && consumers[i].SubscriberErr == nil)
		reportFlowState(report, l.Queue, c.consumers[i].gate.GetState())
	}
}

func reportFlowState(report telemetry.Report, queue string, state flow.State) {
	if state.Pause == nil {
		report(telemetry.Paused, queue, 0)
	} else {
		report(telemetry.Paused, queue, 1, attribute.String("millbus.reason", text.Name(state.Pause.Reason)))
	}
	if state.Breaker == nil {
		report(telemetry.BreakerOpen, queue, 0)
	} else {
		report(telemetry.BreakerOpen, queue, 1, attribute.String("millbus.reason", state.Breaker.ErrorType))
	}
}
