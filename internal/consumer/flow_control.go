package consumer

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/testhook"
	"github.com/millbus/millbus/internal/wake"
)

const (
	// A delivery that has waited maxLimitWait for a limit moves into the inbox, well before a broker's consumer timeout.
	maxLimitWait = time.Minute
	// A worker that has waited maxDueWait with a parked message looks for deliveries that must move.
	maxDueWait = 5 * time.Second
	// minLimitWait lets an old delivery take a token that is free.
	minLimitWait       = time.Second
	limitPruneInterval = time.Minute
)

// FlowConfig holds a listener's limits. A zero rate or GlobalConcurrency is no limit.
type FlowConfig struct {
	Gate              *flow.Gate
	Clock             wake.Clock
	Rate, KeyRate     flow.Rate
	GlobalConcurrency int
	MaxSnooze         time.Duration
}

// flowControl is a consumer's part of package flow.
type flowControl struct {
	FlowConfig
	buckets     flow.Buckets
	rate        *flow.RateLimiter // nil without a limit
	globalSlots *flow.GlobalSlots // likewise

	trials      chan func() // nil without a circuit breaker
	trialSignal wake.Signal
	waiterCount atomic.Int64
	// Their difference is the number of workers that have a message and do not wait for a token.
	activationCount, deactivationCount atomic.Int64
}

func newFlowControl(ctx context.Context, config Config) *flowControl {
	f := &flowControl{FlowConfig: config.Flow, buckets: flow.NewMemoryBuckets(config.Flow.Clock), trialSignal: wake.New()}
	if database := config.Database; database != nil {
		listener := database.Inbox.HandledTypes.Listener
		f.buckets = flow.TableBuckets(listener)
		if f.GlobalConcurrency > 0 {
			f.globalSlots = flow.NewGlobalSlots(ctx, listener, f.GlobalConcurrency, database.Lease, config.Telemetry.Database)
		}
	}
	f.rate = flow.NewRateLimiter(f.Rate, f.buckets, f.Clock, config.Telemetry.Database)
	if f.Gate.HasBreaker() {
		f.trials = make(chan func())
	}
	return f
}

func (c *Consumer) startFlowTasks() {
	ctx := c.lifecycle.intake
	if c.flow.trials != nil {
		c.background.Go(c.runTrials)
	}
	if c.flow.KeyRate.Count > 0 {
		c.background.Go(func() {
			for wake.Sleep(ctx, limitPruneInterval) {
				c.config.Telemetry.Database.Observe(ctx, c.flow.buckets.Prune(ctx))
			}
		})
	}
}

// wait returns once a stopped consumer has released its slots.
func (f *flowControl) wait() {
	if f.globalSlots != nil {
		f.globalSlots.Wait()
	}
}

func (c *Consumer) applyGateState(previous, current flow.State) {
	consume.SetSuspended(c.config.Subscriber, current.SuspendsIntake())
	c.store.notifyGateChanged(current)
	c.flow.trialSignal.Set()
	switch logger := c.config.Logger; {
	case current.Pause != nil && current.Pause != previous.Pause:
		logger.Warn("listener paused", "reason", current.Pause.Reason)
	case current.Pause == nil && previous.Pause != nil:
		logger.Info("listener resumed")
	}
	switch logger := c.config.Logger; {
	case current.Breaker != nil && previous.Breaker == nil:
		logger.Error("circuit breaker opened", "failures", current.Breaker.FailureCount, "error", current.Breaker.Error)
	case current.Breaker == nil && previous.Breaker != nil:
		logger.Info("circuit breaker closed")
	}
}

// admission is what flow control allows one attempt.
type admission struct {
	isTrial bool
	// isDenied is set if a limit or the gate has no room, so that the messages must wait elsewhere.
	isDenied bool
	// tokenCount is how many tokens were taken and not yet used.
	tokenCount        int
	releaseGlobalSlot func() // nil unless there is a limit across replicas
}

// isAllowed reads the gate again, since it may have closed during a wait.
func (f *flowControl) isAllowed(a *admission) bool {
	state := f.Gate.GetState()
	return !a.isDenied && state.Pause == nil && (state.Breaker == nil || a.isTrial)
}

// admit waits up to timeout for the listener's limits, and takes a token unless a has some. Call release afterwards.
func (f *flowControl) admit(ctx context.Context, a *admission, timeout time.Duration) {
	a.isDenied = !f.isAllowed(a)
	if a.isDenied || f.rate == nil && f.globalSlots == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	f.waiterCount.Add(1)
	defer f.waiterCount.Add(-1)
	var err error
	if f.globalSlots != nil {
		a.releaseGlobalSlot, err = f.globalSlots.Acquire(ctx)
	}
	if err == nil && f.rate != nil && a.tokenCount == 0 {
		err = f.takeToken(ctx, a)
	}
	a.isDenied = err != nil
}

func (f *flowControl) takeToken(ctx context.Context, a *admission) error {
	f.deactivationCount.Add(1)
	err := f.rate.Take(ctx, func() {
		f.activationCount.Add(1)
		a.tokenCount = 1
	})
	if err != nil {
		f.activationCount.Add(1)
	}
	return err
}

// release returns unused tokens. If a split batch used more than it had, later messages pay for them.
func (f *flowControl) release(a *admission, abandoned <-chan struct{}) {
	f.rate.Charge(-a.tokenCount)
	switch {
	case a.releaseGlobalSlot == nil:
	case abandoned == nil:
		a.releaseGlobalSlot()
	default:
		go func() {
			<-abandoned
			a.releaseGlobalSlot()
		}()
	}
}

func (f *flowControl) isLimited() bool { return f.waiterCount.Load() > 0 }

func (f *flowControl) getActivity() testhook.Activity {
	deactivationCount := f.deactivationCount.Load()
	state, nextTrialAt := f.Gate.GetState(), f.Gate.GetNextTrialTime()
	var activity testhook.Activity
	switch {
	case state.Pause != nil:
		activity.BlockedUntil, activity.IsBlocked = state.Pause.EndsAt, true
	case state.Breaker != nil && f.Clock.Now().Before(nextTrialAt):
		activity.BlockedUntil, activity.IsBlocked = nextTrialAt, true
	default:
		activity.BlockedUntil, activity.IsBlocked = f.rate.GetDenial()
	}
	activity.TaskCount = f.activationCount.Load()
	activity.IsBlocked = activity.IsBlocked && activity.TaskCount == deactivationCount
	return activity
}

// getLimitTimeout returns how long a delivery may wait for a limit while the broker counts it as unacked.
func (c *Consumer) getLimitTimeout(d *delivery) time.Duration {
	maxWait := maxLimitWait
	if c.config.Database == nil {
		maxWait = MaxDelayInMemory
	}
	return max(maxWait-time.Since(d.receivedAt), minLimitWait)
}

// parkUntilAllowed keeps a message that may not run now for when it may. It uses no attempt.
func (c *Consumer) parkUntilAllowed(d *delivery) {
	gate := c.flow.Gate
	if c.config.Database != nil && !d.IsLeased() && gate.GetState().Pause == nil {
		gate.SetBacklog(true) // so that the rest of the queue does not follow it into the inbox
	}
	d.undoUnfinishedAttempt()
	c.parkForFlowControl(d, 0)
}

// parkForFlowControl stores d for delay, or if that is 0 until flow control allows it.
func (c *Consumer) parkForFlowControl(d *delivery, delay time.Duration) {
	_, err := c.storeOrCompleteDuplicate(d, func(ctx context.Context, d *delivery) (bool, error) { return c.store.parkForFlowControl(ctx, d, delay) })
	c.flow.trialSignal.Set()
	if !errors.Is(err, errNotStorable) {
		return
	}
	next := *d // it stays unacked, and first in its key
	go func() {
		if wake.Sleep(c.lifecycle.intake, max(delay, minLimitWait)) {
			select {
			case c.ready <- &next:
			case <-c.lifecycle.intake.Done():
			}
		}
	}()
}

// takeKeyToken reports whether d's key is within its rate limit. If not, it stores d until it will be.
func (c *Consumer) takeKeyToken(d *delivery) bool {
	if c.flow.KeyRate.Count == 0 || d.Headers[contracts.HeaderGroupID] == "" {
		return true
	}
	var delay time.Duration
	err := c.retryUntilAvailable(func(ctx context.Context) (err error) {
		delay, err = flow.TakeKeyToken(ctx, c.flow.buckets, c.flow.KeyRate, c.getScopedKey(d), &d.retryState.KeyWait)
		return err
	})
	if err == nil && delay > 0 {
		d.undoUnfinishedAttempt()
		d.Reason = inboxdb.ReasonKeyRateLimit
		c.parkForFlowControl(d, delay)
	}
	return err == nil && delay == 0
}
