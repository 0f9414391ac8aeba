package bustest

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/inbox"
	"github.com/millbus/millbus/internal/testhook"
	"github.com/millbus/millbus/internal/text"
)

// settleTimeout is how long a kit waits for every bus to be idle before it fails the test.
const settleTimeout = time.Minute

// Settle waits until no message is on its way or in a handler. Those that wait for a cooldown, a due time, a pause, a
// circuit breaker, a rate limit or an earlier message of their key do not count. Call it after your own code has published.
func (k *Kit) Settle() {
	k.t.Helper()
	for deadline := time.Now().Add(settleTimeout); ; time.Sleep(time.Millisecond) {
		k.clock.fireDueTimers()
		for _, b := range k.attached() {
			k.check(b.Refresh(context.Background()))
		}
		// Messages move from queues to inboxes to outboxes, and so cannot slip past in that order. Only a
		// send takes them back to the start.
		sentCount, blocked := k.countSent(), k.findBlockedQueues()
		busy := k.describeBusyQueues(blocked)
		if busy == "" {
			busy = k.describeBusyInboxes(blocked)
		}
		if busy == "" {
			busy = k.describeBusyOutboxes()
		}
		if busy == "" && k.countSent() == sentCount && maps.Equal(k.findBlockedQueues(), blocked) {
			return
		}
		if time.Now().After(deadline) {
			k.check(fmt.Errorf("still busy after %v: %s", settleTimeout, busy))
			return
		}
	}
}

// findBlockedQueues returns the queues whose listeners are all blocked, each with a number that changes if one of
// their workers becomes active.
func (k *Kit) findBlockedQueues() map[string]int64 {
	taskCounts, isUnblocked := map[string]int64{}, map[string]bool{}
	for _, b := range k.attached() {
		for i, activity := range b.ListActivities() {
			queue := b.Listeners[i].Queue
			taskCounts[queue] += activity.TaskCount
			isUnblocked[queue] = isUnblocked[queue] || !activity.IsBlocked
		}
	}
	maps.DeleteFunc(taskCounts, func(queue string, _ int64) bool { return isUnblocked[queue] })
	return taskCounts
}

func (k *Kit) describeBusyQueues(blocked map[string]int64) string {
	holdCounts := k.clock.countHolds()
	isCounted := map[string]bool{}
	unsettledCount := 0
	for _, b := range k.attached() {
		for _, l := range b.Listeners {
			if _, isBlocked := blocked[l.Queue]; !isBlocked && !isCounted[l.Queue] {
				count, err := k.client.(testhook.Counter).Unsettled(context.Background(), l.Queue)
				k.check(err)
				isCounted[l.Queue], unsettledCount = true, unsettledCount+count-holdCounts[l.Queue]
			}
		}
	}
	if unsettledCount > 0 {
		return text.Count(unsettledCount, "message") + " in queues or in handlers"
	}
	return ""
}

func (k *Kit) describeBusyInboxes(blocked map[string]int64) string {
	for _, b := range k.attached() {
		for _, l := range b.Listeners {
			if _, isBlocked := blocked[l.Queue]; l.Inbox == nil || isBlocked {
				continue
			}
			if busy := k.describeBusyInbox(l); busy != "" {
				return busy
			}
		}
	}
	return ""
}

func (k *Kit) describeBusyInbox(l *admin.Listener) string {
	counts, err := l.Inbox.Count(context.Background())
	k.check(err)
	if counts == (inbox.Counts{}) {
		return ""
	}
	parked, err := l.Inbox.Parked(context.Background(), noLimit)
	k.check(err)
	for _, m := range parked {
		counts.Waiting -= m.Behind
		if m.InAttempt || m.DueIn <= 0 && (!m.AwaitsHandler || k.hasHandler(l.Queue, m.Type)) {
			return "a handler has the message " + m.ID
		}
	}
	if counts.Waiting != 0 || counts.Parked != len(parked) {
		return "messages wait for their key"
	}
	return ""
}

func (k *Kit) hasHandler(queue, messageType string) bool {
	return slices.ContainsFunc(k.attached(), func(b testhook.Bus) bool { return b.HasHandler(queue, messageType) })
}

func (k *Kit) describeBusyOutboxes() string {
	if schedule := k.schedule(); len(schedule) > 0 && schedule[0].DueIn <= 0 {
		return "a scheduled message is due"
	}
	for _, b := range k.attached() {
		if b.Outbox != nil {
			backlog, err := b.Outbox.Backlog(context.Background())
			k.check(err)
			if backlog.Pending > 0 {
				return fmt.Sprintf("%s in the outbox of %s; is its relay disabled?", text.Count(backlog.Pending, "message"), b.Name)
			}
		}
	}
	return ""
}
