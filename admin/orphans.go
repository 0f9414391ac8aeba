package admin

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/sagadb"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
)

const (
	// overdueAfter is how long a due row may wait before an owner that never had a heartbeat counts as stopped.
	overdueAfter = time.Minute
	// dedupeCountTimeout bounds a scan of the whole inbox.
	dedupeCountTimeout = 2 * time.Second
)

// Owner is the name under which rows are stored.
type Owner struct {
	Service string `json:"service"`
	// Listener is a queue's name, or empty for the service itself.
	Listener string `json:"listener"`
}

func (o Owner) String() string {
	if o.Listener == "" {
		return fmt.Sprintf("service %q", o.Service)
	}
	return fmt.Sprintf("listener %q of service %q", o.Listener, o.Service)
}

// Orphan counts the rows of a service or a listener that no replica runs, as after a rename.
type Orphan struct {
	Owner
	Pending      int `json:"pending"` // in the outbox
	Scheduled    int `json:"scheduled"`
	Parked       int `json:"parked"`
	Waiting      int `json:"waiting"`
	DeadLetters  int `json:"dead_letters"` // in the table
	RunningSagas int `json:"running_sagas"`
	// Addressed counts the service's pending and scheduled messages whose destination names the listener's queue.
	Addressed int `json:"addressed"`
	// DedupeRecords is nil if the inbox is too large to count them quickly.
	DedupeRecords *int `json:"dedupe_records"`

	heartbeatExpiry int64 // 0 if it never had a heartbeat
	isRunning       bool
	hasOverdueRow   bool
}

// Summary lists the counts that are not zero, as in "2 parked messages, 1 dead letter".
func (o Orphan) Summary() string {
	var parts []string
	add := func(count int, noun, suffix string) {
		if count > 0 {
			parts = append(parts, text.Count(count, noun)+suffix)
		}
	}
	add(o.Pending, "pending message", "")
	add(o.Scheduled, "scheduled message", "")
	add(o.Parked, "parked message", "")
	add(o.Waiting, "waiting message", "")
	add(o.DeadLetters, "dead letter", "")
	add(o.RunningSagas, "running saga instance", "")
	add(o.Addressed, "outgoing message", " for its queue")
	if o.DedupeRecords != nil {
		add(*o.DedupeRecords, "deduplication record", "")
	}
	return strings.Join(parts, ", ")
}

func (o Orphan) hasMessages() bool {
	return o.Pending+o.Scheduled+o.Parked+o.Waiting+o.DeadLetters+o.RunningSagas > 0
}

// isStopped needs an overdue row if there was never a heartbeat, because the owner may run a release without one.
func (o Orphan) isStopped() bool { return !o.isRunning && (o.heartbeatExpiry != 0 || o.hasOverdueRow) }

func (o Orphan) formatProblem() string {
	o.Addressed, o.DedupeRecords = 0, nil
	return fmt.Sprintf("%s has no running replica, and has %s; start it, or if it was renamed run \"millbus move\"", o.Owner, o.Summary())
}

// ListOrphanProblems returns a sentence, with no error text, for each former name of this service or of its listeners
// that has messages. Another service counts only if it had one of this service's queues. The result is cached, and
// reading it takes one query.
func (s *Service) ListOrphanProblems(ctx context.Context) (problems []string) {
	if s.db == nil {
		return nil
	}
	orphans, _ := s.cachedStats.relatedOrphans.Get(ctx) // a health check reports a failing database by itself
	for _, orphan := range orphans {
		problems = append(problems, orphan.formatProblem())
	}
	return problems
}

func (s *Service) hasListener(queue string) bool {
	return slices.ContainsFunc(s.Listeners, func(l *Listener) bool { return l.Queue == queue })
}

func (s *Service) findRelatedOrphans(ctx context.Context) ([]Orphan, error) {
	owners, err := countOwnerRows(ctx, s.db, "SELECT service, listener FROM {listeners} WHERE service = ? OR service IN ("+
		"SELECT other.service FROM {listeners} AS other JOIN {listeners} AS own ON own.listener = other.listener "+
		"WHERE own.service = ? AND own.listener <> '')", s.Name, s.Name)
	if err != nil {
		return nil, err
	}
	// A service that went on running without the queue was not renamed: it handed the queue over.
	isFormerName := map[string]bool{}
	serviceExpiry := map[string]int64{}
	for _, o := range owners {
		if o.Listener == "" { // sorted before its listeners
			serviceExpiry[o.Service] = o.heartbeatExpiry
		} else if s.hasListener(o.Listener) && o.heartbeatExpiry >= serviceExpiry[o.Service] {
			isFormerName[o.Service] = true
		}
	}
	return slices.DeleteFunc(owners, func(o Orphan) bool {
		isRelated := isFormerName[o.Service] || s.hasListener(o.Listener)
		if o.Service == s.Name {
			isRelated = o.Listener != "" && !s.hasListener(o.Listener)
		}
		return !isRelated || !o.isStopped() || !o.hasMessages()
	}), nil
}

// selectAllOwners includes a service that published without ever starting.
const selectAllOwners = "SELECT service, listener FROM {listeners} UNION " + outboxdb.SelectOwners

// findAllOrphans returns those of every service on the database.
func findAllOrphans(ctx context.Context, db *sqldb.DB) ([]Orphan, error) {
	owners, err := countOwnerRows(ctx, db, selectAllOwners)
	if err != nil {
		return nil, err
	}
	return addListenerCounts(ctx, db, slices.DeleteFunc(owners, func(o Orphan) bool { return !o.isStopped() }))
}

// countOwnerRows returns each owner that selectOwners selects, sorted. It counts no row of a running one.
func countOwnerRows(ctx context.Context, db *sqldb.DB, selectOwners string, args ...any) (owners []Orphan, err error) {
	countIfStopped := func(condition, query string) string {
		return ", CASE WHEN o.expires_at <= {now} AND o.listener " + condition + " '' THEN (" + query + ") ELSE 0 END"
	}
	dueBefore := fmt.Sprint("{now} - ", overdueAfter.Microseconds())
	query := "SELECT o.service, o.listener, o.expires_at, o.expires_at > {now}" +
		countIfStopped("=", outboxdb.CountPendingOfOwner) + countIfStopped("=", outboxdb.CountScheduledOfOwner) +
		countIfStopped("<>", inboxdb.CountParkedOfOwner) + countIfStopped("<>", inboxdb.CountWaitingOfOwner) +
		countIfStopped("<>", "SELECT COUNT(*) FROM {dead_letters} WHERE service = o.service AND listener = o.listener") +
		countIfStopped("=", sagadb.CountRunningOfOwner) +
		countIfStopped("=", outboxdb.CountPendingOfOwner+" AND due_at < "+dueBefore) +
		countIfStopped("=", outboxdb.CountScheduledOfOwner+" AND due_at < "+dueBefore) +
		countIfStopped("<>", inboxdb.CountParkedOfOwner+" AND due_at < "+dueBefore) +
		" FROM (SELECT l.service, l.listener, COALESCE(MAX(h.expires_at), 0) AS expires_at FROM (" + selectOwners + ") AS l" +
		" LEFT JOIN {heartbeats} AS h ON h.service = l.service AND h.listener = l.listener GROUP BY l.service, l.listener) AS o" +
		" ORDER BY o.service, o.listener"
	err = db.Read(ctx, func(row sqldb.Row) error {
		var o Orphan
		var overdueCounts [3]int
		err := row.Scan(&o.Service, &o.Listener, &o.heartbeatExpiry, &o.isRunning, &o.Pending, &o.Scheduled, &o.Parked, &o.Waiting, &o.DeadLetters, &o.RunningSagas,
			&overdueCounts[0], &overdueCounts[1], &overdueCounts[2])
		o.hasOverdueRow = overdueCounts != [3]int{}
		owners = append(owners, o)
		return err
	}, db.SQL(query), args...)
	return owners, err
}

// addListenerCounts adds the counts that need a table scan, and removes the owners that have no row.
func addListenerCounts(ctx context.Context, db *sqldb.DB, owners []Orphan) ([]Orphan, error) {
	dedupeCtx, cancel := context.WithTimeout(ctx, dedupeCountTimeout)
	defer cancel()
	for i := range owners {
		o := &owners[i]
		if o.Listener == "" {
			o.DedupeRecords = new(0)
			continue
		}
		var err error
		o.Addressed, err = outboxdb.CountAddressed(ctx, outboxdb.New(db, o.Service), o.Listener)
		if err != nil {
			return nil, err
		}
		recordCount, err := inboxdb.CountDedupeRecords(dedupeCtx, inboxdb.NewWriter(db, o.Service, o.Listener))
		if err == nil {
			o.DedupeRecords = &recordCount
		}
	}
	return slices.DeleteFunc(owners, func(o Orphan) bool { return o.Summary() == "" }), nil
}
