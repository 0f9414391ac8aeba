package consumer

import (
	"math"
	"slices"
	"time"

	"github.com/millbus/millbus/internal/errtree"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/retry"
)

const (
	// trialPollInterval is how soon a breaker with nothing to try notices a message that has come due.
	trialPollInterval = time.Second
	// A breaker that has had nothing to try for idleBreakerTimeout closes, as on a replica that is on standby.
	idleBreakerTimeout = time.Minute
	maxTrialCandidates = 64
)

// runTrials gives a worker one trial at a time while the circuit breaker is open.
func (c *Consumer) runTrials() {
	ctx, f := c.lifecycle.intake, c.flow
	for lastBusyAt := f.Clock.Now(); ctx.Err() == nil; {
		state, nextTrialAt := f.Gate.GetState(), f.Gate.GetNextTrialTime()
		switch {
		case state.Breaker == nil || state.Pause != nil:
			f.trialSignal.Wait(ctx, math.MaxInt64)
		case f.Clock.Now().Before(nextTrialAt):
			f.trialSignal.WaitOn(ctx, f.Clock, nextTrialAt)
		case c.runTrial():
		default:
			if f.Clock.Now().Sub(lastBusyAt) > idleBreakerTimeout {
				f.Gate.RecordSuccess(true)
			}
			f.trialSignal.Wait(ctx, trialPollInterval)
			continue
		}
		lastBusyAt = f.Clock.Now()
	}
}

// runTrial returns after the trial, and reports whether there was a message to try.
func (c *Consumer) runTrial() bool {
	ctx := c.lifecycle.intake
	trial, err := c.selectTrial()
	if trial == nil {
		return err != nil && wake.Sleep(ctx, trialPollInterval)
	}
	done := wake.New()
	select {
	case c.flow.trials <- func() { defer done.Set(); trial() }:
		done.Wait(ctx, math.MaxInt64)
	case <-ctx.Done():
	}
	return true
}

// selectTrial returns the trial of a message with the fewest failures, or nil if none is waiting.
func (c *Consumer) selectTrial() (trial func(), err error) {
	if memory, ok := c.store.(*memoryStore); ok {
		if d := memory.takeLeastFailed(); d != nil {
			return func() { c.processReady(d, true) }, nil
		}
		return nil, nil
	}
	ctx := c.lifecycle.intake
	candidates, err := c.config.Database.Inbox.ListCandidates(ctx, maxTrialCandidates)
	c.config.Telemetry.Database.Observe(ctx, err)
	countFailures := func(candidate inboxdb.Candidate) int {
		return candidate.Attempts + decodeRetryState(candidate.RetryState).TrialFailures
	}
	slices.SortStableFunc(candidates, func(a, b inboxdb.Candidate) int { return countFailures(a) - countFailures(b) })
	if len(candidates) < 2 || countFailures(candidates[1]) > 0 {
		c.flow.Gate.SetBacklog(false) // so that the next trial can take a new message from the broker
	}
	if len(candidates) == 0 {
		return nil, err
	}
	return func() {
		if !c.processDueEntry(candidates[0].DueEntry, true) {
			wake.Sleep(ctx, trialPollInterval/10) // another replica has it
		}
	}, nil
}

// isInTrialPeriod reports whether a failure of d now would use no attempt.
func (c *Consumer) isInTrialPeriod(d *delivery) bool {
	firstTrialAt := d.retryState.FirstTrialAt
	return c.flow.Gate.GetState().Breaker != nil &&
		(firstTrialAt.IsZero() || c.flow.Clock.Now().Sub(firstTrialAt) < c.flow.Gate.GetBreakerSettings().TrialPeriod)
}

// recordForBreaker tells the circuit breaker what an outcome shows of the listener's dependencies.
func (c *Consumer) recordForBreaker(d *delivery, outcome retry.Outcome, isTrial bool) {
	gate := c.flow.Gate
	switch {
	case !gate.HasBreaker():
	case outcome.Action == retry.Handled:
		gate.RecordSuccess(isTrial)
	case outcome.Action == retry.Retry || outcome.Action == retry.FailedTrial:
		gate.RecordFailure(d.GetRowKey(), text.Name(errtree.GetTypeName(outcome.Cause)), c.formatRedactedError(outcome.Cause))
	case isTrial && (outcome.Action == retry.Snoozed || outcome.Action == retry.Defer):
		gate.PostponeTrial()
		d.retryState.TrialFailures++ // or it would get every later trial too
	}
}

// parkAfterTrial keeps a message that failed while the breaker was open.
func (c *Consumer) parkAfterTrial(d *delivery) {
	d.retryState.TrialFailures++
	if d.retryState.FirstTrialAt.IsZero() {
		d.retryState.FirstTrialAt = c.flow.Clock.Now()
	}
	c.getLogger(d, d.Attempts+1).Warn("handler failed while the circuit breaker is open; attempt not counted", "error", d.Reason)
	c.parkForFlowControl(d, 0)
}
