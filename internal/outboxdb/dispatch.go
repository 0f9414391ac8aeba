package outboxdb

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/millbus/millbus/internal/produce"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/transport"
)

// persistGracePeriod is how long results may still be stored after sending was cancelled.
const persistGracePeriod = time.Second

// batchResults groups the rows of a batch by their result.
type batchResults struct {
	confirmed             []*row
	unknown               []int64
	held                  map[holdReason][]int64
	recoveredDestinations map[string]bool // those that accept messages again
	rejectingDestinations map[string]bool // those with a queue that rejected a row
	failedKeys            map[int64]bool  // keys of which a row was not confirmed
	outage                error
}

type holdReason struct {
	state       outbox.State
	text        string
	resendDelay time.Duration
}

func (results *batchResults) hold(reason holdReason, seq int64) {
	results.held[reason] = append(results.held[reason], seq)
}

// dispatch sends a batch and stores each row's result. It returns how many the broker confirmed, and
// an error if the broker or the database was unavailable.
func (r *Relay) dispatch(ctx context.Context, b batch) (int, error) {
	if len(b.rows) == 0 {
		return 0, nil
	}
	results := &batchResults{
		held: map[holdReason][]int64{}, recoveredDestinations: map[string]bool{}, rejectingDestinations: map[string]bool{}, failedKeys: map[int64]bool{},
	}
	// Past its lease a batch is likely to be sent again, but a slow broker still gets time to finish.
	sendCtx, cancel := context.WithTimeout(ctx, max(3*r.config.Lease, 30*time.Second))
	defer cancel()
	unsent, readErr := r.sendInOrder(sendCtx, b, results)
	if len(unsent) < len(b.rows) {
		r.lastOutage.Store(new(results.outage))
		r.telemetry.Broker.Observe(ctx, results.outage)
	}
	if b.full && len(collectKeyHashes(unsent)) > r.config.BatchSize/rowsPerBlockedKey {
		r.contended.Store(true)
	}
	for _, row := range unsent {
		if readErr != nil {
			results.unknown = append(results.unknown, row.seq)
		} else {
			results.hold(holdReason{state: outbox.Waiting}, row.seq)
		}
	}

	persistCtx, cancel := wake.WithGracePeriod(ctx, persistGracePeriod)
	defer cancel()
	err := r.table.selectWriter(b.full)(persistCtx, func(ctx context.Context, q sqldb.Querier) error {
		return r.persistResults(ctx, q, b.leaseToken, results)
	})
	unblocked := false
	if err == nil {
		unblocked, err = r.table.unblockKeys(persistCtx, collectKeyHashes(b.rows))
	}
	r.telemetry.Database.Observe(ctx, cmp.Or(readErr, err))
	if unblocked {
		r.unblocked.Store(true)
	}
	if unblocked || len(results.recoveredDestinations) > 0 {
		r.NotifyCommitted()
	}
	return len(results.confirmed), errors.Join(results.outage, readErr, err)
}

// send returns one result for each row.
func (r *Relay) send(ctx context.Context, round []*row) []error {
	parsed := map[string]transport.Destination{}
	return produce.Each(ctx, r.client, round, func(row *row) (transport.Outgoing, error) {
		to, isParsed := parsed[row.destination]
		if !isParsed {
			var err error
			if to, err = transport.ParseDestination(row.destination); err != nil {
				return transport.Outgoing{}, err
			}
			parsed[row.destination] = to
		}
		return transport.Outgoing{Envelope: row.Envelope, To: to}, nil
	})
}

func (r *Relay) classifyResults(ctx context.Context, b batch, round []*row, errs []error, results *batchResults) {
	sendDuration := time.Since(b.claimedAt)
	for i, row := range round {
		err := errs[i]
		if err == nil {
			results.confirmed = append(results.confirmed, row)
			r.telemetry.CountConfirmed(ctx, row.age+sendDuration)
			if wasRejecting := r.resends.reset(row.destination); wasRejecting || row.wasHeld {
				results.recoveredDestinations[row.destination] = true
			}
			continue
		}
		results.failedKeys[row.keyHash] = true
		if transport.IsOutage(err) {
			results.unknown, results.outage = append(results.unknown, row.seq), err
		} else {
			r.holdRow(row, err, results)
		}
	}
}

func (r *Relay) holdRow(row *row, cause error, results *batchResults) {
	reason := holdReason{state: outbox.NotTaken, text: text.FormatError(cause)}
	switch {
	case errors.Is(cause, transport.ErrRefused):
		reason.state = outbox.Refused
	case errors.Is(cause, produce.ErrRejectedByQueue):
		reason.resendDelay = r.resends.getDelay(row.destination, row.wasHeld && !results.rejectingDestinations[row.destination])
		results.rejectingDestinations[row.destination] = true
	}
	if !row.wasHeld && results.held[reason] == nil {
		r.telemetry.Log.Warn("message held in the outbox", "message_id", text.Name(row.ID), "destination", row.destination, "reason", reason.text)
	}
	results.hold(reason, row.seq)
}

func (r *Relay) persistResults(ctx context.Context, q sqldb.Querier, leaseToken int64, results *batchResults) error {
	if err := r.table.deleteConfirmed(ctx, q, leaseToken, results.confirmed); err != nil {
		return err
	}
	for destination := range results.recoveredDestinations {
		if err := r.table.releaseHeldRows(ctx, q, destination, 2*r.config.BatchSize, true); err != nil {
			return err
		}
	}
	for reason, seqs := range results.held {
		if err := r.table.holdRows(ctx, q, leaseToken, reason, seqs); err != nil {
			return err
		}
	}
	mayBeCause := results.outage != nil && !errors.Is(results.outage, transport.ErrUnavailable)
	return r.table.releaseRows(ctx, q, leaseToken, results.unknown, mayBeCause)
}
