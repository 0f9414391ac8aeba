package consumer

import (
	"context"
	"fmt"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/errtree"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/history"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/transaction"
)

func (c *Consumer) hasHistory() bool {
	return c.config.Database != nil && c.config.Database.History != nil
}

// newRecord describes d's last attempt, or else d's arrival.
func (c *Consumer) newRecord(d *delivery, kind history.Kind) history.Record {
	event := d.lastAttempt
	event.Kind, event.Listener, event.Source = kind, c.config.Queue.Name, text.Name(d.Headers[contracts.HeaderSource])
	if event.StartedAt.IsZero() {
		event.StartedAt = time.Now().UTC()
	}
	return history.Record{Event: event, Message: d.Envelope}
}

// recordOutcome adds an outcome that has been stored. cause may be nil, and retryDelay 0.
func (c *Consumer) recordOutcome(d *delivery, kind history.Kind, cause error, retryDelay time.Duration) {
	if !c.hasHistory() {
		return
	}
	record := c.newRecord(d, kind)
	if cause != nil {
		record.ErrorType, record.Error = text.Name(errtree.GetTypeName(cause)), c.formatRedactedError(cause)
	}
	if retryDelay > 0 {
		record.DueAt = record.EndedAt.Add(retryDelay)
	}
	c.config.Database.History.AddOrLog(c.lifecycle.recording, record)
}

// recordAttempt makes a request's transaction also add its successes. Call end after the attempt.
func (c *Consumer) recordAttempt(batch []*delivery, request *executor.Request) (end func()) {
	if !c.hasHistory() {
		return func() {}
	}
	records, startTime := make([]history.Record, len(batch)), time.Now().UTC() // copies, since an abandoned handler outlives the attempt
	for i, d := range batch {
		d.lastAttempt = history.Event{Attempt: request.Attempts[i], StartedAt: startTime}
		records[i] = c.newRecord(d, "")
	}
	transact, attempt := request.Transact, batch[0].attempt
	request.Transact = func(ctx context.Context, work func(context.Context, any, []bool) error) error {
		return transact(ctx, func(ctx context.Context, tx any, isFirstDelivery []bool) error {
			if err := work(ctx, tx, isFirstDelivery); err != nil {
				return err
			}
			return c.recordSuccesses(ctx, records, isFirstDelivery, attempt)
		})
	}
	return func() {
		for _, d := range batch {
			d.lastAttempt.EndedAt = time.Now().UTC()
		}
	}
}

func (c *Consumer) recordSuccesses(ctx context.Context, records []history.Record, isFirstDelivery []bool, attempt *Attempt) error {
	successes, endTime := make([]history.Record, 0, len(records)), time.Now().UTC()
	for i, record := range records {
		if isFirstDelivery[i] {
			record.Kind, record.EndedAt, record.Saga = history.Kind(attempt.getOutcome()), endTime, attempt.getSagaStep()
			successes = append(successes, record)
		}
	}
	database := c.config.Database
	if err := database.History.AddInTx(ctx, transaction.FromContext(ctx, database.DB).Querier, successes...); err != nil {
		return fmt.Errorf("history: %w", err)
	}
	return nil
}
