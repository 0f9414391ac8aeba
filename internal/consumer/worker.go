package consumer

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/bisect"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/retry"
)

const (
	// After exclusiveAfterAttempts unfinished attempts that ended in a crash, a message runs exclusively, so that
	// another crash can be attributed to it. After maxUnfinishedAttempts it is dead-lettered.
	exclusiveAfterAttempts = 2
	maxUnfinishedAttempts  = inboxdb.MaxUnfinishedAttempts
)

func (c *Consumer) runWorker() {
	ctx := c.lifecycle.intake
	for c.abandoned.wait(ctx) {
		select {
		case <-ctx.Done():
		case trial := <-c.flow.trials:
			trial()
		case entry := <-c.due:
			c.processDueEntry(entry, false)
		case first := <-c.ready:
			c.processReady(first, false)
		}
	}
}

// processReady processes first, and the deliveries that were taken from the queue to form its batch.
func (c *Consumer) processReady(first *delivery, isTrial bool) {
	c.flow.activationCount.Add(1)
	defer c.flow.deactivationCount.Add(1)
	batches := [][]*delivery{{first}}
	for i := 0; i < len(batches); i++ {
		a := admission{isTrial: isTrial, isDenied: batches[i][0].task != nil || c.flow.Gate.GetState().HasBacklog}
		if i > 0 {
			a.tokenCount = len(batches[i])
		}
		c.flow.admit(c.lifecycle.intake, &a, c.getLimitTimeout(batches[i][0]))
		permit, err := c.limiter.acquire(c.lifecycle.intake)
		if err != nil {
			c.flow.release(&a, nil)
			return
		}
		if i == 0 && !a.isDenied && !isTrial {
			batches = c.collectBatches(first) // only now, as more may have arrived during the wait
			a.tokenCount = len(batches[0])
		}
		c.process(permit, &a, batches[i])
	}
}

// collectBatches returns first's batch, and then the batches of other deliveries that it took. It takes a token for
// each but the first, and does not wait.
func (c *Consumer) collectBatches(first *delivery) [][]*delivery {
	batches := [][]*delivery{{first}}
	// A delivery that is not batchable may be slow, so the next ones are left to other workers.
	for count, last := 1, first; count < c.getSizeLimit(last) && last.isBatchable() && c.flow.rate.TryTake(); count++ {
		select {
		case last = <-c.ready:
		default:
			c.flow.rate.Charge(-1)
			return batches
		}
		index := slices.IndexFunc(batches, func(batch []*delivery) bool { return last.canJoin(batch) })
		if index < 0 {
			batches = append(batches, []*delivery{last})
		} else {
			batches[index] = append(batches[index], last)
		}
	}
	return batches
}

func (c *Consumer) getSizeLimit(d *delivery) int {
	if d.groupKey != "" {
		return c.config.GroupSize
	}
	return c.config.BatchSize
}

// process takes one delivery, a batch for one handler or a group from the queue to its ack.
func (c *Consumer) process(permit *permit, a *admission, deliveries []*delivery) {
	c.busyWorkerCount.Add(1)
	defer c.busyWorkerCount.Add(-1)
	var abandoned <-chan struct{}
	defer func() { c.flow.release(a, abandoned) }()
	defer permit.release()
	defer c.releaseKeysAndBytes(deliveries)
	batch := c.prepare(deliveries, c.flow.isAllowed(a))
	if len(batch) == 0 {
		return
	}
	if batch[0].handler.Mode == executor.WithoutTransaction {
		permit.releaseConnection()
		c.keys.release(batch[0]) // the inbox has it, so the rest of its key can wait there
	}
	hasLockConflict := false
	_ = bisect.Run(batch, func(part []*delivery) (unresolved []*delivery, _ error) {
		if hasLockConflict && len(part) > 1 {
			return part, nil // its messages run singly, since a smaller group could conflict again
		}
		if len(part) < len(batch) && !c.flow.isAllowed(a) {
			c.prepare(part, false)
			return nil, nil
		}
		result := c.execute(part)
		abandoned = cmp.Or(result.Abandoned, abandoned)
		a.tokenCount -= len(part)
		if len(part) > 1 && isHandlerFailure(result.Result) {
			hasLockConflict = part[0].groupKey != "" && c.config.Database.DB.Dialect().IsTransient(result.Err)
			return part, nil // in halves, until the failing message is alone
		}
		for i, d := range part {
			messageResult := result.GetMessageResult(i)
			outcome := c.classify(d, messageResult, len(part))
			c.recordForBreaker(d, outcome, a.isTrial)
			c.complete(d, messageResult, outcome)
		}
		return nil, nil
	})
}

// isHandlerFailure reports whether a batch committed nothing for a reason that may lie in one of its messages.
func isHandlerFailure(result retry.Result) bool {
	return !result.Cancelled && (result.TxState == retry.NoTx || result.TxState == retry.RolledBack)
}

// prepare completes the deliveries that get no attempt, and returns the others.
func (c *Consumer) prepare(deliveries []*delivery, isAllowed bool) (batch []*delivery) {
	for _, d := range deliveries {
		switch {
		case d.task != nil:
			d.task()
		case d.isRevoked():
		case !isAllowed:
			c.parkUntilAllowed(d)
		case d.IsDeadLetterRequested():
			c.deadLetter(d, &executor.UndeliverableError{Kind: "Operator", Cause: errors.New(d.Reason)})
		case d.dispatchErr != nil:
			c.completeUndeliverable(d)
		case d.ExpiresWithin(c.getClockAdvance()):
			c.completeExpired(d)
		case d.UnfinishedAttempts > maxUnfinishedAttempts:
			c.deadLetter(d, &crashLoopError{d.Reason})
		case c.takeKeyToken(d) && c.leaseIfNeeded(d):
			batch = append(batch, d)
		}
	}
	return batch
}

// getClockAdvance returns how far bustest's clock is ahead of the system's.
func (c *Consumer) getClockAdvance() time.Duration {
	if c.config.TestHooks == nil {
		return 0
	}
	return c.config.TestHooks.GetAdvance()
}

// leaseIfNeeded leases a message that will run without a transaction, or that was redelivered and so may have crashed
// a process. From then on the inbox counts its unfinished attempts. It reports whether the attempt may begin.
func (c *Consumer) leaseIfNeeded(d *delivery) bool {
	if d.IsLeased() || !d.isRedelivered() && d.handler.Mode != executor.WithoutTransaction {
		return true
	}
	if d.isRedelivered() {
		d.UnfinishedAttempts = 1
	}
	leased, err := c.storeOrCompleteDuplicate(d, c.store.lease)
	if errors.Is(err, errNotStorable) {
		c.deadLetter(d, newUnstorableError(err))
	}
	return leased
}

func (c *Consumer) execute(batch []*delivery) executor.Result {
	request := executor.Request{Handler: batch[0].handler, Envelopes: make([]contracts.Envelope, len(batch)), Attempts: make([]int, len(batch))}
	for i, d := range batch {
		request.Envelopes[i], request.Attempts[i] = d.Envelope, d.Attempts+1
		d.head.markStarted()
	}
	if formsGroup(batch) {
		for _, d := range batch {
			request.Group = append(request.Group, d.handler)
		}
	}
	ctx, transact, end := c.store.beginAttempt(c.lifecycle.handling, batch)
	request.Transact = transact
	if request.Handler.Role != executor.Plain {
		ctx = c.withAttempt(ctx, batch[0])
	}
	endRecord := c.recordAttempt(batch, &request)
	result := c.config.Executor.Execute(ctx, request)
	endRecord()
	end()

	c.trackAbandoned(batch[0], result.Abandoned)
	succeededWithoutTx := request.Handler.Mode == executor.WithoutTransaction && result.Err == nil && result.TxState != retry.Interrupted
	result.Cancelled = c.lifecycle.handling.Err() != nil && !succeededWithoutTx
	return result
}

// releaseKeysAndBytes lets the next message of each key run, and returns the deliveries' bytes to the budget.
func (c *Consumer) releaseKeysAndBytes(deliveries []*delivery) {
	for _, d := range deliveries {
		if d.KeyHash != 0 && d.IsLeased() {
			_ = c.config.Database.Inbox.UnblockKey(c.lifecycle.recording, d.KeyHash) // or else the poller recovers the key
		}
		c.keys.release(d)
		if d.releaseBytes != nil {
			d.releaseBytes()
		}
	}
}
