package inboxdb

import (
	"context"
	"strings"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
)

// MaxUnfinishedAttempts is how many consecutive attempts may begin and not end before a message is dead-lettered.
const MaxUnfinishedAttempts = 5

const deadLetterRequestReason = "an operator dead-lettered the parked message"

// SkipCooldowns makes the messages due now that wait out a cooldown or a snooze, and returns how many.
func (in *Writer) SkipCooldowns(ctx context.Context) (int, error) {
	return in.skipCooldowns(ctx, sqldb.Statement{Query: ListenerCondition + " AND due_at > {now}", Args: []any{in.service, in.listener}})
}

// SkipCooldown is [Writer.SkipCooldowns] for one row.
func (in *Writer) SkipCooldown(ctx context.Context, rowKey string) (int, error) {
	return in.skipCooldowns(ctx, sqldb.Statement{Query: rowCondition + " AND due_at + 0 > {now}", Args: []any{in.service, in.listener, []byte(rowKey)}})
}

func (in *Writer) skipCooldowns(ctx context.Context, where sqldb.Statement) (int, error) {
	where = where.And(sqldb.Statement{Query: "claim = 0 AND NOT (" + IsTypeParked + ") AND reason <> ? AND reason <> ?", Args: []any{ReasonKeyRateLimit, ReasonSaga}})
	rowCount, err := in.db.Exec(ctx, in.db.SQL("UPDATE {inbox} SET due_at = {now} WHERE "+where.Query), where.Args...)
	return int(rowCount), err
}

// RequestDeadLetter has the listener dead-letter a parked message, so that its hook runs and its key advances. It returns
// 0 if the message is gone, is running, or has that request already.
func (in *Writer) RequestDeadLetter(ctx context.Context, rowKey, lastReason string) (int, error) {
	if strings.HasPrefix(lastReason, deadLetterRequestReason) {
		return 0, nil
	}
	reason := deadLetterRequestReason
	if lastReason != "" {
		reason = text.Truncate(reason+"; it was parked because: "+lastReason, text.MaxErrorBytes)
	}
	rowCount, err := in.db.Exec(ctx, in.db.SQL("UPDATE {inbox} {index:primary} SET due_at = {now}, starts = ?, reason = ? WHERE "+rowCondition+" AND claim = 0 AND due_at + 0 IS NOT NULL"),
		MaxUnfinishedAttempts, reason, in.service, in.listener, []byte(rowKey))
	return int(rowCount), err
}

// IsDeadLetterRequested needs a claimed entry. The count keeps a handler's error with the same text from being a request.
func (e *Entry) IsDeadLetterRequested() bool {
	return e.UnfinishedAttempts > MaxUnfinishedAttempts && strings.HasPrefix(e.Reason, deadLetterRequestReason)
}
