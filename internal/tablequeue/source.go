package tablequeue

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

const (
	// leaseDuration is how long the deliveries of a process that died stay unavailable.
	leaseDuration = 5 * time.Second
	closeTimeout  = time.Second
	// refillDelay is how long a source waits for half of its window to be free, so that claims are large.
	refillDelay = 20 * time.Millisecond
	// A claim costs as much as a message, so above busyRate messages a second, those of busyClaimInterval share one.
	busyRate, busyClaimInterval = 400, 8 * time.Millisecond
	// While other consumers have all the keys that have messages, a source tries again after a delay that doubles.
	minBlockedDelay, maxBlockedDelay = 10 * time.Millisecond, 200 * time.Millisecond

	isAvailable = "due_at <= {now}"
)

// source leases a queue's messages, and renews the leases until they are settled.
type source struct {
	broker *broker
	db     *sqldb.DB
	queue  transport.Queue
	token  int64
	floor  *rows.FloorTracker
	// available is set when the queue may have a message.
	available wake.Signal

	open         context.Context
	close        context.CancelFunc
	stopRenewals []func()
	unacked      *consume.UnackedTracker
	held         *heldRows
}

// Consume implements [consume.Broker].
func (c *client) Consume(ctx context.Context, queue transport.Queue, budget *consume.Budget) (consume.Source, error) {
	db, err := c.broker.acquire(ctx)
	if err != nil {
		return nil, err
	}
	if err := declareQueues(ctx, db, queue); err != nil {
		return nil, errors.Join(err, c.broker.release())
	}
	selectFirst := sqldb.Statement{Query: "SELECT seq, 0 FROM {messages} WHERE queue = ? AND seq > ? ORDER BY seq {limit} 1{end_limit}", Args: []any{queue.Name}}
	s := &source{
		broker: c.broker, db: db, queue: queue, token: rows.NewLeaseToken(), floor: rows.NewFloorTracker(db, "{messages}", selectFirst),
		available: wake.New(), unacked: budget.NewTracker(), held: newHeldRows(queue),
	}
	s.open, s.close = context.WithCancel(context.Background())
	s.stopRenewals = []func(){wake.StartRenewal(s.open, leaseDuration, s.renewLeases)}
	if queue.Temporary {
		s.stopRenewals = append(s.stopRenewals, startTemporaryRenewal(s.open, db, queue.Name))
	}
	c.broker.waker.addSource(s)
	return s, nil
}

// claimResult says when the next claim is worthwhile.
type claimResult int

const (
	queueIsEmpty   claimResult = iota // once a message has arrived
	queueHasMore                      // once there is room
	keysAreBlocked                    // once another consumer has finished with a key
)

func (s *source) Receive(ctx context.Context, deliver func(consume.Delivery)) error {
	// A claim that is cancelled would leave its rows leased to nobody.
	claimCtx, cancel := wake.WithGracePeriod(ctx, consume.IntakeStopTimeout/2)
	defer cancel()
	for blockedDelay := minBlockedDelay; s.waitForRoom(ctx); {
		startTime := time.Now()
		deliveries, result, err := s.claim(claimCtx)
		if err != nil {
			return err
		}
		claimDuration := time.Since(startTime)
		for _, d := range deliveries {
			s.unacked.Add(d)
			deliver(d)
		}
		if len(deliveries) > 0 {
			blockedDelay = minBlockedDelay
			s.broker.waker.recordActivity()
		}
		s.floor.RecordScan(claimCtx, claimDuration)
		switch result {
		case queueIsEmpty:
			s.available.Wait(ctx, math.MaxInt64)
			if s.held.getRate() > busyRate {
				wake.Sleep(ctx, busyClaimInterval-time.Since(startTime))
			}
		case keysAreBlocked:
			s.available.Wait(ctx, blockedDelay)
			blockedDelay = min(2*blockedDelay, maxBlockedDelay)
		case queueHasMore:
		}
	}
	return nil
}

// waitForRoom reports false if ctx ends first.
func (s *source) waitForRoom(ctx context.Context) bool {
	for deadline := time.Now().Add(refillDelay); ctx.Err() == nil; {
		rowCount, unitCount, isHalfFree := s.getRoom()
		delay := time.Until(deadline)
		if rowCount > 0 && unitCount > 0 && (isHalfFree || delay <= 0) {
			return true
		}
		if delay <= 0 {
			delay = math.MaxInt64
		}
		s.unacked.Released.Wait(ctx, delay)
	}
	return false
}

func (s *source) getRoom() (rowCount, unitCount int, isHalfFree bool) {
	rowCount = s.unacked.Capacity(s.queue.Prefetch)
	unitCount, window := s.held.getRoom()
	return rowCount, unitCount, 2*rowCount >= s.queue.Prefetch && 2*unitCount >= window
}

func (s *source) renewLeases(ctx context.Context) {
	seqs := s.held.listOlderThan(leaseDuration / 5)
	_ = s.updateOwnRows(ctx, seqs, "due_at = {now} + ?", leaseDuration.Microseconds()) // an expired lease only causes a duplicate
}

func (s *source) release(ctx context.Context, seqs []int64) error {
	err := s.updateOwnRows(ctx, seqs, s.getLayout().release)
	if len(seqs) > 0 {
		s.broker.waker.wake(s.db, []string{s.queue.Name}, true)
	}
	return err
}

// updateOwnRows skips the rows that a handler's transaction has deleted, whose lock keeps other consumers out.
func (s *source) updateOwnRows(ctx context.Context, seqs []int64, assignments string, args ...any) error {
	if len(seqs) == 0 {
		return nil
	}
	update := s.buildUpdate(assignments, args...)
	update.SelectSeqs = s.buildSelectSeqs(seqs, "AND claim = ? {skip_locked}", s.token)
	return s.db.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) error { return update.Run(ctx, s.db, q, ignoreRow) })
}

func ignoreRow(sqldb.Row) error { return nil }

// ownRowCondition keeps an ack from deleting a row whose seq a failover has given to another message.
const ownRowCondition = "queue = ? AND claim = ?"

func (s *source) Settle(acked, nacked []uint64, _ bool) ([]uint64, error) {
	defer s.unacked.Remove(slices.Concat(acked, nacked))
	if seqs := s.held.listUndeleted(acked); len(seqs) > 0 {
		err := s.db.RunStatements(s.open, func(ctx context.Context, q sqldb.Querier) error {
			_, err := s.db.Delete(ctx, q, "{messages}", seqs, ownRowCondition, s.queue.Name, s.token)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	// A nacked row is forgotten first, so that this source delivers it again if it claims it.
	s.held.remove(slices.Concat(acked, nacked))
	return nil, s.release(s.open, toSeqs(nacked))
}

// BuildDelete implements [consume.RowSource].
func (s *source) BuildDelete(db *sqldb.DB, tags []uint64) (sqldb.Statement, bool) {
	if !db.SharesTables(s.db) {
		return sqldb.Statement{}, false
	}
	return db.BuildDelete("{messages}", toSeqs(tags), ownRowCondition, s.queue.Name, s.token), true
}

// MarkDeleted implements [consume.RowSource].
func (s *source) MarkDeleted(tags []uint64) { s.held.markDeleted(tags) }

func toSeqs(tags []uint64) []int64 {
	seqs := make([]int64, len(tags))
	for i, tag := range tags {
		seqs[i] = int64(tag)
	}
	return seqs
}

func (s *source) Close() {
	s.close()
	for _, stop := range s.stopRenewals {
		stop()
	}
	s.unacked.Close()
	s.broker.waker.removeSource(s)
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	_ = s.release(ctx, s.held.listOlderThan(-1)) // or else the leases expire
	_ = s.broker.release()
}
