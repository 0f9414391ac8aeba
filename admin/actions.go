package admin

import (
	"cmp"
	"context"
	"log/slog"
	"slices"

	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/stored"
	"github.com/millbus/millbus/internal/text"
)

// RetryHeld puts the selected held messages back in the relay's queue, and returns how many.
func (s *Service) RetryHeld(ctx context.Context, selection deadletter.Selection) (int, error) {
	return s.Held().apply(ctx, selection, s.log, "held message retried", changeBySeq(s.Outbox.Retry))
}

// DiscardHeld deletes the selected held messages, and returns how many.
func (s *Service) DiscardHeld(ctx context.Context, selection deadletter.Selection) (int, error) {
	return s.Held().apply(ctx, selection, s.log, "held message discarded", changeBySeq(s.Outbox.Discard))
}

// SendScheduled makes the selected scheduled messages due now, and returns how many.
func (s *Service) SendScheduled(ctx context.Context, selection deadletter.Selection) (int, error) {
	return s.Scheduled().apply(ctx, selection, s.log, "scheduled message sent early", changeBySeq(s.Outbox.SendNow))
}

// CancelScheduled deletes the selected scheduled messages, and returns how many.
func (s *Service) CancelScheduled(ctx context.Context, selection deadletter.Selection) (int, error) {
	return s.Scheduled().apply(ctx, selection, s.log, "scheduled message cancelled", changeBySeq(s.Outbox.Unschedule))
}

// RetryParked ends the cooldown or the snooze of the selected parked messages, and returns how many had one.
func (l *Listener) RetryParked(ctx context.Context, selection deadletter.Selection) (int, error) {
	return l.Parked().apply(ctx, selection, l.log, "parked message retried", changeEach(func(ctx context.Context, m StoredMessage) (int, error) {
		return inboxdb.NewWriter(l.db, l.service, l.Queue).SkipCooldown(ctx, m.Cursor.RowKey)
	}))
}

// DeadLetterParked has the listener dead-letter the selected parked messages in place of their next attempt, and at once
// unless it is stopped or paused. It returns how many were not running.
func (l *Listener) DeadLetterParked(ctx context.Context, selection deadletter.Selection) (int, error) {
	return l.Parked().apply(ctx, selection, l.log, "parked message dead-lettered", changeEach(func(ctx context.Context, m StoredMessage) (int, error) {
		return inboxdb.NewWriter(l.db, l.service, l.Queue).RequestDeadLetter(ctx, m.Cursor.RowKey, m.Reason)
	}))
}

// pageChange returns how many messages it changed, and those to log.
type pageChange func(context.Context, []StoredMessage) (changedCount int, logged []StoredMessage, err error)

func changeBySeq(change func(context.Context, ...int64) (int, error)) pageChange {
	return func(ctx context.Context, page []StoredMessage) (int, []StoredMessage, error) {
		seqs := make([]int64, len(page))
		for i, m := range page {
			seqs[i] = m.Cursor.Seq
		}
		changedCount, err := change(ctx, seqs...)
		if err != nil {
			page = nil
		}
		return changedCount, page, err
	}
}

func changeEach(change func(context.Context, StoredMessage) (int, error)) pageChange {
	return func(ctx context.Context, page []StoredMessage) (_ int, changed []StoredMessage, err error) {
		for i := 0; i < len(page) && err == nil; i++ {
			var rowCount int
			if rowCount, err = change(ctx, page[i]); rowCount > 0 {
				changed = append(changed, page[i])
			}
		}
		return len(changed), changed, err
	}
}

// apply changes each selected message once, though a change or a failed attempt may move it to a later page.
func (l List) apply(ctx context.Context, selection deadletter.Selection, log *slog.Logger, done string, change pageChange) (total int, err error) {
	if !selection.HasCriteria() {
		return 0, cmp.Or(l.err, deadletter.ErrNoSelection)
	}
	isVisited := map[stored.Cursor]bool{}
	_, err = l.Each(ctx, Search{Selection: selection}, func(page []StoredMessage) error {
		changedCount, logged, err := change(ctx, slices.DeleteFunc(page, func(m StoredMessage) bool {
			row := stored.Cursor{Seq: m.Cursor.Seq, RowKey: m.Cursor.RowKey}
			wasVisited := isVisited[row]
			isVisited[row] = true
			return wasVisited
		}))
		total += changedCount
		for _, m := range logged {
			log.InfoContext(ctx, done, "message_id", text.Name(m.ID))
		}
		return err
	})
	return total, err
}
