package consumer

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/transaction"
)

// maxHookAttempts gets a hook past a deadlock or a lost connection.
const maxHookAttempts = 3

// deadLetter stores d as a dead letter, together with the effects of its hook if it has one, and acks it.
func (c *Consumer) deadLetter(d *delivery, cause error) {
	letter := c.newLetter(d, cause)
	stored, _ := c.storeOrCompleteDuplicate(d, func(ctx context.Context, d *delivery) (bool, error) {
		if !d.hasHook() {
			return c.store.deadLetter(ctx, d, letter)
		}
		withHook := letter
		withHook.HookCommitted = true
		stored, hookErr, err := c.deadLetterWithHook(ctx, d, withHook)
		if hookErr == nil {
			return stored, err
		}
		withoutHook := letter
		withoutHook.HookError = c.formatRedactedError(hookErr)
		c.getLogger(d, d.Attempts).Error("dead-letter hook failed, and took no effect", "error", withoutHook.HookError)
		return c.store.deadLetter(ctx, d, withoutHook)
	})
	if stored {
		c.ackDeadLetter(d, letter, cause)
	}
}

// deadLetterIDConflict runs no hook, because only an inbox row of the message's own could show that it had committed.
func (c *Consumer) deadLetterIDConflict(d *delivery, reason string) {
	cause := &executor.UndeliverableError{Kind: "IDConflict", Cause: errors.New(reason)}
	letter := c.newLetter(d, cause)
	err := c.retryUntilAvailable(func(ctx context.Context) error { return c.config.Database.DeadLetters.Add(ctx, letter) })
	if err == nil {
		c.ackDeadLetter(d, letter, cause)
	}
}

func (c *Consumer) newLetter(d *delivery, cause error) deadletter.Letter {
	failure := deadletter.Describe(cause, c.redact)
	failure.Attempts, failure.FailedAt, failure.Origin = d.Attempts, time.Now(), c.config.Origin
	return deadletter.Letter{Envelope: d.Envelope, Failure: failure}
}

func (c *Consumer) ackDeadLetter(d *delivery, letter deadletter.Letter, cause error) {
	c.getLogger(d, d.Attempts).Error("message dead-lettered", "error_type", text.Name(letter.ErrorType), "error", c.formatRedactedError(cause))
	c.ack(d, telemetry.DeadLettered, cause)
	c.sendFailure(d, letter.ErrorType, c.formatRedactedError(cause))
}

// hasHook excludes a hook that may be what keeps crashing the process.
func (d *delivery) hasHook() bool {
	return d.handler != nil && d.handler.DeadLetterHook != nil && d.UnfinishedAttempts <= maxUnfinishedAttempts+exclusiveAfterAttempts
}

// deadLetterWithHook returns a hookErr if the letter must be stored without the hook.
func (c *Consumer) deadLetterWithHook(ctx context.Context, d *delivery, letter deadletter.Letter) (stored bool, hookErr, err error) {
	if !d.IsLeased() {
		// Only a row that the hook's commit removes can show that it has committed.
		leased, err := c.store.lease(ctx, d)
		if errors.Is(err, errNotStorable) {
			return false, err, nil
		}
		if !leased {
			return false, nil, err
		}
	}
	for range maxHookAttempts {
		// Each attempt decodes again, since the last may have changed the message.
		msg, decodeErr := c.decodeOutsideAttempt(d.handler.DeadLetterHook.Decoder, d)
		if contracts.IsRetryable(decodeErr) {
			err = decodeErr
			continue
		}
		if decodeErr != nil {
			return false, errors.New("the body does not decode"), nil
		}
		stored, err = c.executeHook(d, letter, msg)
		if err == nil || c.lifecycle.handling.Err() != nil || c.store.isOutage(ctx, err) {
			return stored, nil, err
		}
	}
	return false, err, nil
}

type failureKey struct{}

// GetFailure returns the failure in the context of a dead-letter hook.
func GetFailure(ctx context.Context) deadletter.Failure {
	return ctx.Value(failureKey{}).(deadletter.Failure)
}

func (c *Consumer) executeHook(d *delivery, letter deadletter.Letter, msg any) (bool, error) {
	database, entry, hook := c.config.Database, d.Entry, d.handler.DeadLetterHook
	var moved atomic.Bool // an abandoned hook may set it late
	ctx := context.WithValue(c.lifecycle.handling, failureKey{}, letter.Failure)
	abandoned, err := c.config.Executor.ExecuteHook(ctx, entry.Envelope, entry.Attempts, func(ctx context.Context) error {
		return database.RunTx(ctx, sqldb.TxOptions{Isolation: database.Isolation}, func(ctx context.Context, tx *transaction.Tx) error {
			removed, err := database.DeadLetters.MoveInTx(ctx, tx.Querier, entry, letter)
			if err != nil || !removed {
				return err
			}
			moved.Store(true)
			tx.AfterCommit(database.DeadLetters.NotifyCommitted)
			return hook.Call(ctx, tx.Value, []any{msg})
		})
	})
	c.trackAbandoned(d, abandoned)
	return moved.Load(), err
}

func newUnstorableError(cause error) error {
	return &executor.UndeliverableError{Kind: "Unstorable", Cause: cause}
}

// crashLoopError ends a message whose attempts never finish.
type crashLoopError struct{ lastReason string }

func (e *crashLoopError) Error() string {
	message := fmt.Sprintf("%d attempts began and none finished: each time the process died or lost its database connection", maxUnfinishedAttempts)
	if e.lastReason != "" {
		message += "; the last error was: " + e.lastReason
	}
	return message
}

func (*crashLoopError) ExceptionType() string { return "millbus.Unfinished" }
