package admin

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/millbus/millbus/internal/statcache"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

// resubscribeDelay is longer than a listener is without a consumer when it changes its prefetch.
const resubscribeDelay = 200 * time.Millisecond

type queueStats struct {
	depth         int
	consumerCount *int // nil if the transport cannot count them
}

// newQueueStats returns nil if the broker cannot look into the listener's queue.
func newQueueStats(broker transport.Client, info ListenerInfo) *statcache.Value[queueStats] {
	browser, canBrowse := broker.(transport.Browser)
	if !canBrowse || info.Queue == info.DeadLetterQueue {
		return nil
	}
	counter, canCount := broker.(transport.ConsumerCounter)
	return statcache.New(func(ctx context.Context) (queueStats, error) {
		if !canCount {
			depth, err := browser.Depth(ctx, info.Queue)
			return queueStats{depth: depth}, err
		}
		depth, consumerCount, err := counter.CountConsumers(ctx, info.Queue)
		if err == nil && consumerCount == 0 && depth > 0 && wake.Sleep(ctx, resubscribeDelay) {
			depth, consumerCount, err = counter.CountConsumers(ctx, info.Queue)
		}
		return queueStats{depth, &consumerCount}, err
	})
}

// readStatusWithConsumers adds what shows that no process consumes a queue, which a bus's health check knows by itself.
func (s *Service) readStatusWithConsumers(ctx context.Context) Status {
	var group sync.WaitGroup
	replicaCounts := fetchAsync(ctx, &group, s.cachedStats.replicaCounts)
	queues := make([]*asyncResult[queueStats], len(s.Listeners))
	for i, l := range s.Listeners {
		queues[i] = fetchAsync(ctx, &group, l.cachedStats.queue)
	}
	status := s.Status(ctx)
	group.Wait()
	serviceReplicaCount, hasHadHeartbeat := replicaCounts.getOrZero()[""]
	status.IsStopped = hasHadHeartbeat && serviceReplicaCount == 0
	if s.cachedStats.broker == nil && len(s.Listeners) > 0 {
		status.Unknowns = append(status.Unknowns, "its queues and the dead letters in them are unknown without --broker")
	}
	for i, queue := range queues {
		l := &status.Listeners[i]
		if l.HasOtherReader {
			status.Unknowns = append(status.Unknowns, fmt.Sprintf("another reader has the queue %s, so it may have more dead letters", l.DeadLetterQueue))
		}
		if count, isKnown := replicaCounts.getOrZero()[l.Queue]; isKnown {
			l.Replicas = &count
		}
		if queue.value != nil {
			l.Queued, l.Consumers = &queue.value.depth, queue.value.consumerCount
		}
		switch {
		case queue.err != nil && !l.isStopped() && !errors.Is(queue.err, errors.ErrUnsupported): // a stopped listener's queue may be deleted
			status.Unknowns = append(status.Unknowns, fmt.Sprintf("cannot read the queue %s: %s", l.Queue, text.FormatError(queue.err)))
		case l.isUnconsumed():
			status.addProblem("%s has %s and no consumer", l.Queue, text.Count(*l.Queued, "message"))
		}
	}
	return status
}

func (l ListenerStatus) isStopped() bool { return l.Replicas != nil && *l.Replicas == 0 }

// isUnconsumed excludes a pause and an open circuit breaker, which are problems of their own.
func (l ListenerStatus) isUnconsumed() bool {
	hasNoConsumer := l.isStopped()
	if l.Consumers != nil {
		hasNoConsumer = *l.Consumers == 0
	}
	return hasNoConsumer && l.Queued != nil && *l.Queued > 0 && l.Pause == nil && len(l.OpenBreakers) == 0
}
