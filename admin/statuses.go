package admin

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/millbus/millbus/internal/statcache"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/transport"
)

// ReadStatuses returns the [Service.Status] of each service, with its queues and its orphans. It appends a status for every other
// service that has orphans on their databases, such as a former name.
func ReadStatuses(ctx context.Context, services ...*Service) []Status {
	statuses := make([]Status, len(services))
	orphansByService := make([]*asyncResult[[]Orphan], len(services))
	queuesByService := make([]*asyncResult[[]transport.QueueInfo], len(services))
	var group sync.WaitGroup
	for i, s := range services {
		group.Go(func() { statuses[i] = s.readStatusWithConsumers(ctx) })
		queuesByService[i] = fetchAsync(ctx, &group, s.cachedStats.queues)
		if slices.IndexFunc(services, func(other *Service) bool { return other.db == s.db }) == i {
			orphansByService[i] = fetchAsync(ctx, &group, s.cachedStats.allOrphans)
		}
	}
	group.Wait()

	isListed := map[string]bool{}
	for i, queues := range queuesByService {
		if queues.value != nil { // the status reports an unavailable broker by itself
			statuses[i].addUnusedQueues(*queues.value, isListed)
		}
	}
	for i, orphans := range orphansByService {
		switch {
		case orphans == nil:
		case orphans.value != nil:
			for _, orphan := range *orphans.value {
				statuses = addOrphan(statuses, orphan)
			}
		case orphans.err != nil && !errors.Is(orphans.err, statcache.ErrPending):
			statuses[i].addProblem("cannot read the orphaned rows: %s", text.FormatError(orphans.err))
		}
	}
	return statuses
}

// addUnusedQueues skips those that the status of another service has, since they share their queues.
func (s *Status) addUnusedQueues(queues []transport.QueueInfo, isListed map[string]bool) {
	for _, queue := range queues {
		if queue.HasListener || isListed[queue.Name] {
			continue
		}
		isListed[queue.Name], s.UnusedQueues = true, append(s.UnusedQueues, queue)
		if queue.MessageCount > 0 {
			s.addProblem("queue %q has no listener, and has %s; start one, or run \"millbus queue remove\"", queue.Name, text.Count(queue.MessageCount, "message"))
		}
	}
}

func addOrphan(statuses []Status, orphan Orphan) []Status {
	index := slices.IndexFunc(statuses, func(s Status) bool { return s.Service == orphan.Service })
	if index < 0 {
		index = len(statuses)
		statuses = append(statuses, Status{Service: orphan.Service, Listeners: []ListenerStatus{}, Problems: []string{}})
	}
	status := &statuses[index]
	if slices.ContainsFunc(status.Orphans, func(known Orphan) bool { return known.Owner == orphan.Owner }) {
		return statuses // two stores are on one database
	}
	status.Orphans = append(status.Orphans, orphan)
	if orphan.hasMessages() {
		status.Problems = append(status.Problems, orphan.formatProblem())
	}
	return statuses
}
