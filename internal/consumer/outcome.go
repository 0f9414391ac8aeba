package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/errtree"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/history"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/reply"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/retry"
)

const (
	// A deferred message waits deferralDelay for each deferral so far, up to maxDeferralFactor of them.
	deferralDelay     = 200 * time.Millisecond
	maxDeferralFactor = 10
)

// classify adds what takes I/O to a result, and guards against a retry rule that panics.
func (c *Consumer) classify(d *delivery, result retry.Result, batchSize int) (outcome retry.Outcome) {
	if batchSize > 1 {
		result.HandlerCalled = false // a batch's lost connection cannot be attributed to one message
	}
	if result.DependsOnOutage() {
		result.Outage = c.store.isOutage(c.lifecycle.recording, result.Err)
	}
	result.Trial = c.isInTrialPeriod(d)
	panicErr := executor.CallWithRecover(func() error {
		outcome = retry.Classify(result, d.handler.Policy, d.retryState.Budget, c.flow.MaxSnooze)
		return nil
	})
	if panicErr != nil {
		return retry.Outcome{Action: retry.DeadLetter, UsesAttempt: true, Cause: fmt.Errorf("a retry rule failed on the error (%s): %w", fmt.Sprint(result.Err), panicErr)}
	}
	isDelayed := outcome.Action == retry.Retry || outcome.Action == retry.Snoozed
	if isDelayed && reply.IsRequest(d.Envelope) && d.ExpiresWithin(c.getClockAdvance()+outcome.Delay) {
		return retry.Outcome{Action: retry.DeadLetter, UsesAttempt: true, Cause: outcome.Cause} // its caller need not wait for the deadline
	}
	return outcome
}

// complete stores an attempt's outcome, and acks the delivery.
func (c *Consumer) complete(d *delivery, result retry.Result, outcome retry.Outcome) {
	attempt := d.Attempts + 1
	if outcome.UsesAttempt {
		d.Attempts, d.UnfinishedAttempts = attempt, 0
	}
	d.retryState.Budget = d.retryState.Charge(outcome)
	if outcome.Cause != nil {
		d.Reason = c.formatRedactedError(outcome.Cause)
	}
	if c.config.TestHooks != nil {
		outcome.Delay = max(outcome.Delay, time.Microsecond) // under bustest even a cooldown of 0 lasts until it is skipped
	}
	switch outcome.Action {
	case retry.Handled:
		c.completeHandled(d, result)
	case retry.Duplicate:
		c.completeDuplicate(d)
	case retry.Retry:
		if c.park(d, outcome.Delay, outcome.Cause) {
			c.getLogger(d, attempt).Warn("handler failed and will be retried", "error", d.Reason, "cooldown", outcome.Delay)
			d.handler.Metrics.Count(c.lifecycle.recording, telemetry.Retried)
			c.recordOutcome(d, history.Kind(telemetry.Retried), outcome.Cause, outcome.Delay)
		}
	case retry.Snoozed:
		d.UnfinishedAttempts = 0
		if c.park(d, outcome.Delay, outcome.Cause) {
			c.getLogger(d, attempt).Info("handler snoozed the message", "error", d.Reason, "delay", outcome.Delay)
			d.handler.Metrics.Count(c.lifecycle.recording, telemetry.Snoozed)
			c.recordOutcome(d, history.Kind(telemetry.Snoozed), outcome.Cause, outcome.Delay)
		}
	case retry.FailedTrial:
		d.UnfinishedAttempts = 0
		c.recordOutcome(d, history.FailedTrial, outcome.Cause, 0)
		c.parkAfterTrial(d)
	case retry.Defer:
		c.deferWithoutAttempt(d, outcome)
	case retry.Release:
		if d.IsLeased() { // the broker requeues any other
			c.deferWithoutAttempt(d, outcome)
		}
	case retry.Discard:
		if outcome.Cause != nil {
			c.getLogger(d, attempt).Warn("handler failed and the message is discarded", "error", d.Reason)
		}
		c.markProcessed(d, telemetry.Discarded, outcome.Cause)
		c.sendFailure(d, cmp.Or(errtree.GetTypeName(outcome.Cause), reply.NoReplyType), cmp.Or(d.Reason, "middleware discarded the request"))
	case retry.DeadLetter:
		c.deadLetter(d, outcome.Cause)
	}
}

func (c *Consumer) completeHandled(d *delivery, result retry.Result) {
	switch outcome := d.attempt.getOutcome(); {
	case outcome == telemetry.Ignored:
		defer c.sendFailure(d, "millbus.Ignored", "its saga ignores late messages of the type")
	case outcome == telemetry.Handled && reply.IsAckRequest(d.Envelope):
		defer c.config.Responder.SendAcknowledgement(c.lifecycle.recording, d.Envelope)
	case outcome == telemetry.Handled && d.handler.Role != executor.Replies:
		defer c.sendFailure(d, reply.NoReplyType, "the message was handled by a handler that has no reply; register it with bus.HandleRequest")
	}
	if result.TxState != retry.Committed {
		c.markProcessed(d, telemetry.Handled, nil)
		return
	}
	if result.Err != nil {
		c.getLogger(d, d.Attempts+1).Warn("error after the message was committed as handled", "error", c.formatRedactedError(result.Err))
	}
	c.countAndAck(d, d.attempt.getOutcome()) // its transaction has recorded it
}

// completeDuplicate acks a delivery whose id the inbox has, unless that id belongs to a message of another type.
func (c *Consumer) completeDuplicate(d *delivery) {
	match := inboxdb.SameMessage
	if !d.IsLeased() { // otherwise the row was this message's own
		var aliases []string
		if d.handler != nil {
			aliases = d.handler.Names
		}
		err := c.retryUntilAvailable(func(ctx context.Context) (err error) {
			var isProcessed bool
			match, isProcessed, err = c.config.Database.Inbox.CompareDuplicate(ctx, &d.Entry, aliases)
			if err == nil && match == inboxdb.SameMessage && reply.IsRequest(d.Envelope) {
				err = c.config.Responder.AnswerDuplicate(ctx, &d.Entry, isProcessed)
			}
			return err
		})
		if err != nil {
			return
		}
	}
	switch match {
	case inboxdb.DifferentType:
		c.deadLetterIDConflict(d, "a message of another type has the same id; publish each message under an id of its own")
	case inboxdb.NoRow:
		c.deadLetterIDConflict(d, "another message had the same id, and left the inbox before the two could be compared")
	case inboxdb.DifferentBody:
		c.getLogger(d, d.Attempts+1).Warn("duplicate id with a different body; the message is dropped")
		c.sendFailure(d, "millbus.IDConflict", "a request with another body had the same id")
		c.ack(d, telemetry.Duplicate, nil)
	case inboxdb.SameMessage:
		c.ack(d, telemetry.Duplicate, nil)
	}
}

func (c *Consumer) completeExpired(d *delivery) {
	if d.handler.Mode == executor.WithoutTransaction && d.UnfinishedAttempts > 1 {
		c.deadLetter(d, &executor.UndeliverableError{Kind: "Expired",
			Cause: errors.New("its deliver-by time passed after an unfinished attempt, which may have had effects")})
		return
	}
	c.getLogger(d, d.Attempts+1).Info("message expired")
	switch {
	case !d.IsLeased():
		c.ack(d, telemetry.Expired, nil)
	case reply.IsRequest(d.Envelope): // its caller may send it again
		if removed, _ := c.storeOrCompleteDuplicate(d, c.store.(*inboxStore).remove); removed {
			c.ack(d, telemetry.Expired, nil)
		}
	default:
		c.markProcessed(d, telemetry.Expired, nil)
	}
}

// sendFailure tells the caller of a request that no reply will come. It does nothing for any other message.
func (c *Consumer) sendFailure(d *delivery, errorType, errorText string) {
	if reply.IsRequest(d.Envelope) {
		c.config.Responder.SendFailure(c.lifecycle.recording, d.Envelope, errorType, errorText)
	}
}

func (c *Consumer) deferWithoutAttempt(d *delivery, outcome retry.Outcome) {
	if !outcome.Unfinished {
		d.undoUnfinishedAttempt()
	}
	d.deferralCount++
	delay := deferralDelay * time.Duration(min(d.deferralCount, maxDeferralFactor))
	if c.config.TestHooks != nil {
		delay = 0 // bustest's clock stands still, and a deferral is no cooldown to skip
	}
	if c.park(d, delay, outcome.Cause) && outcome.Unfinished {
		c.getLogger(d, d.Attempts+1).Warn("handler interrupted; attempt not counted", "error", d.Reason)
		c.recordOutcome(d, history.Interrupted, outcome.Cause, delay)
	}
}

// park stores d to run again after delay, and reports whether it did. If d cannot be stored, it is dead-lettered
// with cause.
func (c *Consumer) park(d *delivery, delay time.Duration, cause error) bool {
	d.totalRetryDelay += delay
	parked, err := c.storeOrCompleteDuplicate(d, func(ctx context.Context, d *delivery) (bool, error) { return c.store.park(ctx, d, delay) })
	if errors.Is(err, errNotStorable) {
		c.deadLetter(d, fmt.Errorf("%w (%s)", cause, err.Error()))
	}
	return parked
}

func (c *Consumer) markProcessed(d *delivery, outcome telemetry.Outcome, cause error) {
	if marked, _ := c.storeOrCompleteDuplicate(d, c.store.markProcessed); marked {
		c.ack(d, outcome, cause)
	}
}

// ack takes the error that led to the outcome, or nil.
func (c *Consumer) ack(d *delivery, outcome telemetry.Outcome, cause error) {
	c.countAndAck(d, outcome)
	c.recordOutcome(d, history.Kind(outcome), cause, 0)
}

func (c *Consumer) countAndAck(d *delivery, outcome telemetry.Outcome) {
	c.getMetrics(d).Count(c.lifecycle.recording, outcome)
	d.ack()
}

func (c *Consumer) getMetrics(d *delivery) *telemetry.HandlerMetrics {
	if d.handler == nil {
		return c.unhandledMetrics
	}
	return d.handler.Metrics
}

// storeOrCompleteDuplicate calls write until it has an answer. If that is false, the inbox has another row with the id, and d is
// completed as a duplicate. If the bus stops first, the message stays with the broker or under its lease.
func (c *Consumer) storeOrCompleteDuplicate(d *delivery, write func(context.Context, *delivery) (bool, error)) (written bool, err error) {
	err = c.retryUntilAvailable(func(ctx context.Context) (err error) {
		written, err = write(ctx, d)
		if err != nil && (errors.Is(err, errNotStorable) || d.isRevoked()) {
			return backoff.Permanent(err)
		}
		return err
	})
	if err == nil && !written {
		c.completeDuplicate(d)
	}
	return written && err == nil, err
}

// retryUntilAvailable retries operation with back-off until it succeeds. During shutdown it returns the first error.
func (c *Consumer) retryUntilAvailable(operation func(context.Context) error) error {
	monitor := c.config.Telemetry.Database
	if c.config.Database == nil {
		monitor = c.config.Telemetry.Broker
	}
	return monitor.Retry(c.lifecycle.recording, func() error {
		err := operation(c.lifecycle.recording)
		if err != nil && c.lifecycle.intake.Err() != nil {
			return backoff.Permanent(err)
		}
		return err
	})
}

// formatRedactedError returns an error's text as it may be stored and logged.
func (c *Consumer) formatRedactedError(err error) string {
	return text.Truncate(c.redact(fmt.Sprint(err)), text.MaxErrorBytes)
}

func (c *Consumer) redact(original string) string {
	if c.config.RedactError == nil {
		return original
	}
	redacted := "(RedactError panicked)"
	_ = executor.CallWithRecover(func() error {
		redacted = c.config.RedactError(original)
		return nil
	})
	return redacted
}

func (c *Consumer) getLogger(d *delivery, attempt int) *slog.Logger {
	return handler.NewDelivery(d.Envelope, attempt).Logger(c.config.Logger)
}
