package reply

import (
	"context"
	"log/slog"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/transport"
)

const (
	// failureSendTimeout bounds how long an unavailable broker keeps a worker from its next message.
	failureSendTimeout = 2 * time.Second
	// duplicateDelay is how long the copy of a request waits for its original, which is parked or running.
	duplicateDelay = 500 * time.Millisecond

	rowCondition = "row_key = ? AND listener = ? AND service = ?"
)

// Responder answers the requests of one listener.
type Responder struct {
	Service, Listener string
	Logger            *slog.Logger
	// Send sends straight to the broker.
	Send func(context.Context, ...transport.Outgoing) error

	// The rest is nil or zero without a database.
	DB *sqldb.DB
	// Write publishes in a transaction.
	Write     func(context.Context, sqldb.Querier, []transport.Outgoing, outboxdb.Schedule) error
	Retention time.Duration
}

// Reply sends answer to the sender of request, if that waits for one. With a database it does so in tx, and stores the answer.
func (r *Responder) Reply(ctx context.Context, tx sqldb.Querier, request *inboxdb.Entry, answer contracts.Envelope) error {
	if !IsRequest(request.Envelope) || IsAckRequest(request.Envelope) {
		return nil
	}
	answer.Headers[contracts.HeaderIsResponse] = "true"
	outgoing := address(answer, request.Envelope)
	if r.DB == nil {
		return r.Send(ctx, outgoing)
	}
	if err := r.Write(ctx, tx, []transport.Outgoing{outgoing}, outboxdb.Schedule{}); err != nil {
		return err
	}
	insert := r.DB.SQL("{insert_ignore} {replies} (expires_at, row_key, listener, service, message_id, headers, body) VALUES ({now} + ?, ?, ?, ?, ?, ?, ?) {on_conflict_do_nothing}")
	args := rows.Values(append([]any{r.Retention.Microseconds()}, r.getRowArgs(request)...), outgoing.Envelope)
	insertedCount, err := tx.Exec(ctx, insert, args...)
	if err != nil || insertedCount > 0 {
		return err
	}
	// The id's deduplication record was pruned before its reply, so this is a new request.
	if _, err := tx.Exec(ctx, r.DB.SQL("DELETE FROM {replies} WHERE "+rowCondition), r.getRowArgs(request)...); err != nil {
		return err
	}
	_, err = tx.Exec(ctx, insert, args...)
	return err
}

// getRowArgs scopes by tenant under any setting, so that one tenant never gets another's reply.
func (r *Responder) getRowArgs(request *inboxdb.Entry) []any {
	return []any{[]byte(rows.ScopeID(request.DedupeKey(), request.Tenant())), r.Listener, r.Service}
}

// AnswerDuplicate sends the stored reply to a duplicate's own address. While the original is not processed, it has the
// duplicate delivered again later.
func (r *Responder) AnswerDuplicate(ctx context.Context, request *inboxdb.Entry, isProcessed bool) error {
	if !isProcessed {
		return r.DB.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error {
			again := transport.Outgoing{Envelope: request.Envelope, To: transport.Destination{Queue: r.Listener}}
			return r.Write(ctx, tx, []transport.Outgoing{again}, outboxdb.Schedule{After: duplicateDelay})
		})
	}
	if IsAckRequest(request.Envelope) {
		r.SendAcknowledgement(ctx, request.Envelope)
		return nil
	}
	outgoing := newFailure(request.Envelope, r.Service, ExpiredType, "a request with this id was handled before, and its reply is no longer stored")
	err := r.DB.Read(ctx, func(row sqldb.Row) error {
		stored, err := rows.Scanner()(row)
		if err == nil {
			outgoing = address(stored, request.Envelope)
		}
		return err
	}, r.DB.SQL("SELECT message_id, headers, body FROM {replies} WHERE "+rowCondition+" AND expires_at > {now}"), r.getRowArgs(request)...)
	if err == nil {
		r.sendOrLog(ctx, request.Envelope, outgoing)
	}
	return err
}

// SendAcknowledgement tells a request's sender that it was handled.
func (r *Responder) SendAcknowledgement(ctx context.Context, request contracts.Envelope) {
	r.sendOrLog(ctx, request, newAcknowledgement(request, r.Service))
}

// SendFailure tells a request's sender that no reply will come.
func (r *Responder) SendFailure(ctx context.Context, request contracts.Envelope, errorType, errorText string) {
	r.sendOrLog(ctx, request, newFailure(request, r.Service, errorType, errorText))
}

func (r *Responder) sendOrLog(ctx context.Context, request contracts.Envelope, outgoing transport.Outgoing) {
	ctx, cancel := context.WithTimeout(ctx, failureSendTimeout)
	defer cancel()
	if err := r.Send(ctx, outgoing); err != nil {
		r.Logger.Warn("the answer to a request was not sent, so its caller will time out", "message_id", text.Name(request.ID), "error", text.FormatError(err))
	}
}

// Prune deletes expired replies until ctx ends.
func Prune(ctx context.Context, db *sqldb.DB, monitor *outage.Monitor) {
	db.PruneExpired(ctx, "{replies}", time.Minute, monitor)
}

// Move copies the stored replies of a renamed listener to its new name. The originals expire.
func Move(ctx context.Context, db *sqldb.DB, fromService, fromListener, toService, toListener string) error {
	_, err := db.Exec(ctx, db.SQL("{insert_ignore} {replies} (service, listener, expires_at, row_key, message_id, headers, body) SELECT ?, ?, expires_at, row_key, message_id, headers, body "+
		"FROM {replies} WHERE service = ? AND listener = ? AND expires_at > {now} {on_conflict_do_nothing}"), toService, toListener, fromService, fromListener)
	return err
}
