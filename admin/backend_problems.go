package admin

import (
	"context"
	"sync"
)

// ListBackendProblems returns what keeps the outbox from draining, without error texts. It is the part of
// [Service.Status] that a health check needs, and makes no query for each listener.
func (s *Service) ListBackendProblems(ctx context.Context) []string {
	var group sync.WaitGroup
	broker, backlog := fetchAsync(ctx, &group, s.cachedStats.broker), fetchAsync(ctx, &group, s.cachedStats.backlog)
	group.Wait()
	problems := Status{Outbox: backlog.value}.OutboxProblems()
	if broker.err != nil {
		problems = append(problems, "the broker does not take messages")
	}
	return problems
}
