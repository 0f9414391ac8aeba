package retry_test

import (
	"errors"
	"fmt"
	"io"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/retry"
)

func TestClassify(t *testing.T) {
	errHandler, errDatabase, errPermanent := errors.New("handler"), errors.New("database"), errors.New("permanent")
	errSnooze := fmt.Errorf("wrapped: %w", retry.Snooze(time.Minute, errPermanent))
	policy := retry.Policy{retry.Is(errPermanent).Discard(), retry.Any().Cooldown(time.Second)}
	for name, c := range map[string]struct {
		result   retry.Result
		expected retry.Outcome
	}{
		"commit":                  {retry.Result{TxState: retry.Committed}, retry.Outcome{Action: retry.Handled}},
		"error after the commit":  {retry.Result{TxState: retry.Committed, Err: errHandler, Cancelled: true}, retry.Outcome{Action: retry.Handled}},
		"success without a tx":    {retry.Result{HandlerCalled: true}, retry.Outcome{Action: retry.Handled}},
		"duplicate":               {retry.Result{TxState: retry.Deduplicated}, retry.Outcome{Action: retry.Duplicate}},
		"middleware hides errors": {retry.Result{TxState: retry.RolledBack, TxErr: errHandler}, retry.Outcome{Action: retry.Discard}},
		"middleware hides outage": {retry.Result{TxState: retry.Interrupted, TxErr: errDatabase}, retry.Outcome{Action: retry.Defer, Cause: errDatabase}},
		"lost connection": {
			retry.Result{TxState: retry.Interrupted, TxErr: errDatabase, Err: errHandler, HandlerCalled: true},
			retry.Outcome{Action: retry.Defer, Cause: errDatabase, Unfinished: true},
		},
		"lost connection in an outage": {
			retry.Result{TxState: retry.Interrupted, TxErr: errDatabase, HandlerCalled: true, Outage: true},
			retry.Outcome{Action: retry.Defer, Cause: errDatabase},
		},
		"conflict": {
			retry.Result{TxState: retry.Conflicted, TxErr: errDatabase, Err: errDatabase, HandlerCalled: true},
			retry.Outcome{Action: retry.Defer, Cause: errDatabase},
		},
		"failure in an outage": {retry.Result{Err: errHandler, Outage: true}, retry.Outcome{Action: retry.Defer, Cause: errHandler}},
		"bad body":             {retry.Result{Err: errPermanent, Undeliverable: true}, retry.Outcome{Action: retry.DeadLetter, Cause: errPermanent}},
		"first failure": {
			retry.Result{TxState: retry.RolledBack, Err: errHandler},
			retry.Outcome{Action: retry.Retry, Delay: time.Second, RuleIndex: 1, Cause: errHandler, UsesAttempt: true},
		},
		"snooze":          {retry.Result{Err: errSnooze, Trial: true}, retry.Outcome{Action: retry.Snoozed, Delay: time.Minute, Cause: errSnooze}},
		"failed trial":    {retry.Result{Err: errHandler, Trial: true}, retry.Outcome{Action: retry.FailedTrial, Cause: errHandler}},
		"discarded trial": {retry.Result{Err: errPermanent, Trial: true}, retry.Outcome{Action: retry.Discard, Cause: errPermanent, UsesAttempt: true}},
		"discarding rule": {retry.Result{Err: errPermanent}, retry.Outcome{Action: retry.Discard, Cause: errPermanent, UsesAttempt: true}},
	} {
		assert.Equal(t, c.expected, retry.Classify(c.result, policy, retry.Budget{}, time.Hour), name)
		if !c.result.DependsOnOutage() {
			c.result.Outage = !c.result.Outage
			assert.Equal(t, c.expected, retry.Classify(c.result, policy, retry.Budget{}, time.Hour), "%s does not depend on an outage", name)
		}
	}
	cancelled := retry.Classify(retry.Result{Cancelled: true, TxState: retry.RolledBack, Err: errHandler}, policy, retry.Budget{}, time.Hour)
	assert.Equal(t, retry.Release, cancelled.Action)
	assert.False(t, cancelled.UsesAttempt)
}

// listActions returns what follows each of errs, for one message.
func listActions(policy retry.Policy, errs ...error) (actions []retry.Action) {
	var used retry.Budget
	for _, err := range errs {
		outcome := retry.Classify(retry.Result{Err: err}, policy, used, time.Hour)
		used, actions = used.Charge(outcome), append(actions, outcome.Action)
	}
	return actions
}

func TestEachRuleCountsItsOwnMatches(t *testing.T) {
	policy := retry.Policy{retry.Is(io.EOF).Cooldown(0, 0), retry.Any().Cooldown(0)}
	assert.Equal(t, []retry.Action{retry.Retry, retry.Retry, retry.Retry, retry.DeadLetter}, listActions(policy, io.EOF, io.EOF, io.ErrClosedPipe, io.ErrClosedPipe))
	assert.Equal(t, []retry.Action{retry.Retry, retry.Retry, retry.Retry, retry.DeadLetter}, listActions(policy, io.ErrClosedPipe, io.EOF, io.EOF, io.EOF))
}

func TestSnoozesEndAtTheirLimit(t *testing.T) {
	halfHour := retry.Snooze(30*time.Minute, nil)
	assert.Equal(t, []retry.Action{retry.Snoozed, retry.Snoozed, retry.DeadLetter}, listActions(nil, halfHour, halfHour, retry.Snooze(0, nil)))
	assert.Equal(t, []retry.Action{retry.DeadLetter}, listActions(nil, retry.Snooze(math.MaxInt64, io.EOF)))
	assert.ErrorIs(t, retry.Snooze(time.Second, io.EOF), io.EOF)
}
