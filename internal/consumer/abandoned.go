package consumer

import (
	"context"
	"slices"
	"sync"
)

// abandonedSet holds the handlers that are still running past their timeout. Each occupies one of its listener's
// workers, which bounds their number, and nothing that other listeners need.
type abandonedSet struct {
	mu       sync.Mutex
	running  []<-chan struct{}
	unjoined []<-chan struct{} // those that no worker is waiting for yet
}

func (c *Consumer) trackAbandoned(d *delivery, done <-chan struct{}) {
	if done == nil {
		return
	}
	c.getLogger(d, d.Attempts+1).Error("handler ignores its context and is still running", "timeout", c.config.Executor.Timeout)
	c.abandoned.mu.Lock()
	defer c.abandoned.mu.Unlock()
	c.abandoned.running = append(slices.DeleteFunc(c.abandoned.running, isClosed), done)
	c.abandoned.unjoined = append(c.abandoned.unjoined, done)
}

// wait blocks a worker for as long as it stands for an abandoned handler. It reports false once ctx has ended.
func (s *abandonedSet) wait(ctx context.Context) bool {
	for done := s.takeUnjoined(); done != nil && ctx.Err() == nil; done = s.takeUnjoined() {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

func (s *abandonedSet) takeUnjoined() (done <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.unjoined) > 0 {
		done, s.unjoined = s.unjoined[0], s.unjoined[1:]
	}
	return done
}

func (s *abandonedSet) count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running = slices.DeleteFunc(s.running, isClosed)
	return len(s.running)
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
