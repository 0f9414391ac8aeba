package admin

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/inbox"
	"github.com/millbus/millbus/internal/heartbeat"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/statcache"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/transport"
)

// maxOutboxAge is the age at which a message in the outbox counts as a problem.
const maxOutboxAge = 30 * time.Second

// Status holds a service's statistics. One that could not be read, or does not apply, is nil.
type Status struct {
	Service   string           `json:"service"`
	Outbox    *outbox.Backlog  `json:"outbox"`
	Scheduled *int             `json:"scheduled"`
	Listeners []ListenerStatus `json:"listeners"`
	Sagas     []SagaSummary    `json:"sagas,omitempty"`
	Schedules []Schedule       `json:"schedules,omitempty"`
	// DatabaseUp and BrokerUp say whether each server answers.
	DatabaseUp *bool `json:"database_up"`
	BrokerUp   *bool `json:"broker_up"`
	// Orphans is set by [ReadStatuses].
	Orphans []Orphan `json:"orphans,omitempty"`
	// UnusedQueues is set by [ReadStatuses] too. They are the queues of a dbqueue that no listener uses.
	UnusedQueues []transport.QueueInfo `json:"unused_queues,omitempty"`
	// Problems says what needs an operator, in words.
	Problems []string `json:"problems"`
	// Unknowns is set by [ReadStatuses]. It says which queues could not be read, and so may hide a problem.
	Unknowns []string `json:"unknowns,omitempty"`
	// IsStopped is set by [ReadStatuses] if the service has had a heartbeat, and has none now.
	IsStopped bool `json:"stopped,omitempty"`
}

// ListenerStatus holds a listener's statistics.
type ListenerStatus struct {
	ListenerInfo
	Inbox       *inbox.Counts `json:"inbox"`
	DeadLetters *int          `json:"dead_letters"`
	// HasOtherReader is set if another process reads the dead-letter queue. DeadLetters is then too low, and nil in place of 0.
	HasOtherReader bool   `json:"has_other_reader,omitempty"`
	Pause          *Pause `json:"pause,omitempty"`
	// Queued, the queue's depth, Consumers and Replicas are set by [ReadStatuses]. Only RabbitMQ counts consumers.
	Queued    *int `json:"queued,omitempty"`
	Consumers *int `json:"consumers,omitempty"`
	Replicas  *int `json:"replicas,omitempty"`
	// OpenBreakers has one element for each replica whose circuit breaker is open.
	OpenBreakers []OpenBreaker `json:"open_breakers,omitempty"`
}

type serviceStats struct {
	backlog                    *statcache.Value[outbox.Backlog]
	scheduled                  *statcache.Value[int]
	database, broker           *statcache.Value[bool]
	relatedOrphans, allOrphans *statcache.Value[[]Orphan]
	flow                       *statcache.Value[flowStates]
	replicaCounts              *statcache.Value[map[string]int]
	sagas                      *statcache.Value[[]SagaSummary]
	schedules                  *statcache.Value[[]Schedule]
	queues                     *statcache.Value[[]transport.QueueInfo]
}

type listenerStats struct {
	inbox         *statcache.Value[inbox.Counts]
	depth         *statcache.Value[deadLetterCount]
	unhandledType *statcache.Value[string]
	queue         *statcache.Value[queueStats]
}

func newServiceStats(s *Service, broker transport.Client) (f serviceStats) {
	samplePing := func(ping func(context.Context) error) *statcache.Value[bool] {
		return statcache.New(func(ctx context.Context) (bool, error) { return true, ping(ctx) })
	}
	if s.db != nil {
		f.backlog, f.database = statcache.New(s.Outbox.Backlog), samplePing(s.db.Ping)
		f.scheduled = statcache.New(s.Outbox.CountScheduled)
		f.sagas, f.schedules = statcache.New(s.ListSagas), statcache.New(s.ListSchedules)
		f.replicaCounts = statcache.NewUncached(func(ctx context.Context) (map[string]int, error) { return heartbeat.CountReplicas(ctx, s.db, s.Name) })
		f.relatedOrphans = statcache.New(s.findRelatedOrphans)
		f.allOrphans = statcache.New(func(ctx context.Context) ([]Orphan, error) { return findAllOrphans(ctx, s.db) })
	}
	f.flow = statcache.NewUncached(s.readFlowStates)
	if manager, ok := broker.(transport.QueueManager); ok {
		f.queues = statcache.New(manager.ListQueues)
	}
	if broker != nil {
		f.broker = samplePing(broker.Ping)
	}
	return f
}

type deadLetterCount struct {
	count          *int
	hasOtherReader bool
}

func (l *Listener) countDeadLetters(ctx context.Context) (deadLetterCount, error) {
	count, err := l.DeadLetters.Count(ctx)
	switch {
	case !errors.Is(err, deadletter.ErrOtherReader):
		return deadLetterCount{count: &count}, err
	case count == 0:
		return deadLetterCount{hasOtherReader: true}, nil
	}
	return deadLetterCount{&count, true}, nil
}

func newListenerStats(l *Listener, broker transport.Client) listenerStats {
	f := listenerStats{depth: statcache.New(l.countDeadLetters), queue: newQueueStats(broker, l.ListenerInfo)}
	if l.Inbox != nil {
		f.inbox = statcache.New(l.Inbox.Count)
	}
	return f
}

// asyncResult is one part of a status, set when its goroutine returns.
type asyncResult[T any] struct {
	value *T
	err   error
}

func (r *asyncResult[T]) getOrZero() (value T) {
	if r.value != nil {
		return *r.value
	}
	return value
}

func fetchAsync[T any](ctx context.Context, group *sync.WaitGroup, from *statcache.Value[T]) *asyncResult[T] {
	f := &asyncResult[T]{}
	if from != nil {
		group.Go(func() {
			value, err := from.Get(ctx)
			if f.err = err; err == nil {
				f.value = &value
			}
		})
	}
	return f
}

// Status reads the service's statistics. It is cheap to call often: a count that took long to count is
// reused for fifty times as long, up to 30 s, and one that is not ready when ctx ends keeps its last value.
func (s *Service) Status(ctx context.Context) Status {
	var group sync.WaitGroup
	database, broker, backlog := fetchAsync(ctx, &group, s.cachedStats.database), fetchAsync(ctx, &group, s.cachedStats.broker), fetchAsync(ctx, &group, s.cachedStats.backlog)
	scheduled, flowStates := fetchAsync(ctx, &group, s.cachedStats.scheduled), fetchAsync(ctx, &group, s.cachedStats.flow)
	sagas, schedules := fetchAsync(ctx, &group, s.cachedStats.sagas), fetchAsync(ctx, &group, s.cachedStats.schedules)
	var inboxes []*asyncResult[inbox.Counts]
	var depths []*asyncResult[deadLetterCount]
	for _, l := range s.Listeners {
		inboxes, depths = append(inboxes, fetchAsync(ctx, &group, l.cachedStats.inbox)), append(depths, fetchAsync(ctx, &group, l.cachedStats.depth))
	}
	group.Wait()

	status := Status{Service: s.Name, Outbox: backlog.value, Scheduled: scheduled.value, Listeners: []ListenerStatus{}, Problems: []string{}}
	status.DatabaseUp, status.BrokerUp = status.recordPing("database", database), status.recordPing("broker", broker)
	outage := len(status.Problems) > 0
	reportReadError := func(what string, err error) {
		if err != nil && !outage && !errors.Is(err, errors.ErrUnsupported) {
			status.addProblem("cannot read %s: %s", what, text.FormatError(err))
		}
	}
	reportReadError("the outbox", backlog.err)
	reportReadError("the scheduled messages", scheduled.err)
	reportReadError("the pauses and circuit breakers", flowStates.err)
	reportReadError("the sagas", sagas.err)
	reportReadError("the schedules", schedules.err)
	status.Sagas, status.Schedules = sagas.getOrZero(), schedules.getOrZero()
	for _, schedule := range status.Schedules {
		if schedule.IsOverdue() {
			status.addProblem("the schedule %q has been due for %s", schedule.Name, text.Duration(schedule.Overdue))
		}
	}
	status.Problems = append(status.Problems, status.OutboxProblems()...)
	for i, l := range s.Listeners {
		deadLetters := depths[i].getOrZero()
		listener := ListenerStatus{ListenerInfo: l.ListenerInfo, Inbox: inboxes[i].value, DeadLetters: deadLetters.count, HasOtherReader: deadLetters.hasOtherReader}
		if states := flowStates.value; states != nil {
			listener.Pause, listener.OpenBreakers = states.pauses[l.Queue], states.breakers[l.Queue]
		}
		status.Listeners, status.Problems = append(status.Listeners, listener), append(status.Problems, listener.listFlowProblems()...)
		reportReadError("the inbox of "+l.Queue, inboxes[i].err)
		reportReadError("the dead letters of "+l.Queue, depths[i].err)
		if counts := inboxes[i].value; counts != nil && counts.Parked > 0 {
			if messageType, _ := l.cachedStats.unhandledType.Get(ctx); messageType != "" { // the inbox has just been read
				status.Problems = append(status.Problems, inboxdb.FormatUnhandledType(l.Queue, messageType))
			}
		}
		if depth := deadLetters.count; depth != nil && *depth > 0 {
			status.addProblem("%s has %s", l.Queue, text.Count(*depth, "dead letter"))
		}
	}
	return status
}

// OutboxProblems returns those of the problems that are the outbox's. They hold only counts and durations.
func (s Status) OutboxProblems() (problems []string) {
	if s.Outbox != nil && s.Outbox.Held > 0 {
		problems = append(problems, "the outbox has "+text.Count(s.Outbox.Held, "held message"))
	}
	if s.Outbox != nil && s.Outbox.OldestAge > maxOutboxAge {
		problems = append(problems, "the outbox's oldest message has waited "+text.Duration(s.Outbox.OldestAge))
	}
	return problems
}

func (s *Status) recordPing(server string, answer *asyncResult[bool]) *bool {
	if answer.err != nil {
		s.addProblem("the %s does not answer: %s", server, text.FormatError(answer.err))
		return new(false)
	}
	return answer.value
}

func (s *Status) addProblem(format string, args ...any) {
	s.Problems = append(s.Problems, fmt.Sprintf(format, args...))
}
