package tablequeue

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/wake"
)

const (
	// notifyInterval is the least time between two notifications for a queue. It is longer for one that this process
	// consumes itself, since other replicas then only need to learn of a backlog.
	notifyInterval, notifyIntervalIfConsumed = 2 * time.Millisecond, 50 * time.Millisecond
	notifyTimeout                            = time.Second
)

type notification struct {
	queue       string
	isCommitted bool
}

// notifier wakes other processes, outside the transactions that wrote: a NOTIFY takes a lock that would make all of
// their commits wait for each other. It has a goroutine only while it has notified recently.
type notifier struct {
	senderID string
	added    wake.Signal

	mu        sync.Mutex
	pending   map[notification]time.Duration // with the interval that follows it
	notBefore map[notification]time.Time
	done      chan struct{} // nil without a goroutine
}

func newNotifier() *notifier {
	return &notifier{senderID: rand.Text(), added: wake.New(), pending: map[notification]time.Duration{}, notBefore: map[notification]time.Time{}}
}

func (n *notifier) add(db *sqldb.DB, added notification, isConsumedHere bool) {
	if db.Dialect().Notifications == nil {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if _, isPending := n.pending[added]; isPending {
		return
	}
	n.pending[added] = notifyInterval
	if isConsumedHere {
		n.pending[added] = notifyIntervalIfConsumed
	}
	n.added.Set()
	if n.done == nil {
		n.done = make(chan struct{})
		go n.run(db, n.done)
	}
}

func (n *notifier) run(db *sqldb.DB, done chan struct{}) {
	defer close(done)
	for {
		payloads, nextAt := n.takeDue()
		if nextAt.IsZero() {
			return
		}
		if len(payloads) > 0 {
			ctx, cancel := context.WithTimeout(context.Background(), notifyTimeout)
			_ = db.Read(ctx, ignoreRow, db.SQL(db.Dialect().Notifications.Send), payloads) // polls cover a lost one
			cancel()
		}
		n.added.Wait(context.Background(), time.Until(nextAt))
	}
}

// takeDue returns what can be sent now, and when the next interval ends. If none is running, the goroutine must end.
func (n *notifier) takeDue() (payloads []string, nextAt time.Time) {
	n.mu.Lock()
	defer n.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(n.notBefore, func(_ notification, at time.Time) bool { return !at.After(now) })
	for due, interval := range n.pending {
		if _, mustWait := n.notBefore[due]; !mustWait {
			payloads = append(payloads, fmt.Sprintf("%s %t %s", n.senderID, due.isCommitted, due.queue))
			n.notBefore[due] = now.Add(interval)
			delete(n.pending, due)
		}
	}
	if len(n.notBefore) == 0 {
		n.done = nil
		return nil, time.Time{}
	}
	return payloads, slices.MinFunc(slices.Collect(maps.Values(n.notBefore)), time.Time.Compare)
}

// parse reports false for this process's own notifications, and for any text that is not one.
func (n *notifier) parse(payload string) (_ notification, isForeign bool) {
	fields := strings.SplitN(payload, " ", 3)
	if len(fields) < 3 || fields[0] == n.senderID {
		return notification{}, false
	}
	return notification{fields[2], fields[1] == "true"}, true
}

// flush waits for the notifications that have been added, so that a process which publishes and exits still wakes others.
func (n *notifier) flush() {
	n.mu.Lock()
	done := n.done
	n.mu.Unlock()
	if done != nil {
		wake.Signal(done).Wait(context.Background(), notifyTimeout)
	}
}
