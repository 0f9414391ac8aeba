package inboxdb

import (
	"context"
	"time"

	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

// A saga parks a message in its handler's transaction, under the lock on its instance. The instance's messages share a
// key hash, and so run in order like those of an ordering key.

// ParkFirstInTx turns the record that tx has written for e into the first message under keyHash, due after delay.
func (in *Writer) ParkFirstInTx(ctx context.Context, tx sqldb.Querier, e *Entry, keyHash, position int64, delay time.Duration) error {
	return in.parkInTx(ctx, tx, e, keyHash, position, buildDueIn(delay))
}

// ParkBehindInTx is [Writer.ParkFirstInTx] for a message that may have predecessors. Call [Writer.UnblockKey] after the commit.
func (in *Writer) ParkBehindInTx(ctx context.Context, tx sqldb.Querier, e *Entry, keyHash, position int64) error {
	return in.parkInTx(ctx, tx, e, keyHash, position, sqldb.Statement{Query: "NULL"})
}

func (in *Writer) parkInTx(ctx context.Context, tx sqldb.Querier, e *Entry, keyHash, position int64, dueAt sqldb.Statement) error {
	if err := in.CheckSize(e.Envelope); err != nil {
		return err
	}
	args := rows.Values(append(dueAt.Args, keyHash, position, e.Attempts, ReasonSaga), e.getStoredEnvelope())
	_, err := tx.Exec(ctx, in.db.SQL("UPDATE {inbox} SET due_at = "+dueAt.Query+", line = ?, place = ?, attempts = ?, reason = ?, "+
		"message_id = ?, headers = ?, body = ?, expires_at = NULL, claim = 0, starts = 0 WHERE "+rowCondition), append(args, in.service, in.listener, e.getRowKey())...)
	return err
}

// MakeFirstDue ends the wait of the first message under keyHash, unless that is in an attempt, which may wait for tx's lock.
func (in *Writer) MakeFirstDue(ctx context.Context, tx sqldb.Querier, keyHash int64) error {
	var listener string
	var rowKey []byte
	var isIdle bool
	err := tx.Query(ctx, sqldb.Into(&listener, &rowKey, &isIdle), in.db.SQL("SELECT listener, message_key, claim = 0 AND reason = ? "+fromFirstOfKey), ReasonSaga, keyHash, keyHash)
	if err != nil || !isIdle {
		return err
	}
	_, err = tx.Exec(ctx, in.db.SQL("UPDATE {inbox} {index:primary} SET due_at = {now} WHERE "+rowCondition+" AND claim = 0 AND expires_at IS NULL"), in.service, listener, rowKey)
	return err
}

// ReleaseSagaMessages makes the messages due that wait for a start, since their instance may have been moved to the service.
func ReleaseSagaMessages(ctx context.Context, db *sqldb.DB, service string) error {
	_, err := db.Exec(ctx, db.SQL("UPDATE {inbox} {index:due} SET due_at = {now} WHERE service = ? AND due_at > {now} AND claim = 0 AND reason = ?"), service, ReasonSaga)
	return err
}
