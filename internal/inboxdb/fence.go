package inboxdb

import (
	"context"
	"crypto/sha256"
	"errors"
	"math"
	"time"

	"github.com/millbus/millbus/internal/sqldb"
)

// A fence stands first in an ordering key for a message whose transaction is open, so that later messages can be
// stored behind it. The message's own row cannot, because that transaction holds it uncommitted. A fence is a leased
// copy of the message under fenceListener, whose reason names the real listener, and whose retry state has any scoped
// row key. If its lease ends, the copy becomes a parked message.
const fenceListener = ""

// Fence is a fence that this process has set.
type Fence struct {
	listener    *Writer
	entry       Entry
	stopRenewal func()
}

func newFenceWriter(db *sqldb.DB, service string) *Writer {
	return NewWriter(db, service, fenceListener)
}

// SetFence returns nil if e already has a fence, or is too large to store.
func (in *Writer) SetFence(ctx context.Context, e Entry, lease time.Duration) (*Fence, error) {
	rowKey := sha256.Sum256([]byte(in.listener + "\x00" + e.GetRowKey()))
	f := &Fence{listener: in, entry: Entry{Envelope: e.Envelope, KeyHash: e.KeyHash, Reason: in.listener, RetryState: e.rowKey, rowKey: string(rowKey[:])}}
	fences := newFenceWriter(in.db, in.service)
	leased, err := fences.Lease(ctx, &f.entry, lease)
	if !leased {
		if errors.Is(err, sqldb.ErrUnstorable) {
			return nil, nil
		}
		return nil, err
	}
	f.stopRenewal = fences.StartRenewal(ctx, f.entry, lease, func() {})
	return f, nil
}

// Remove deletes the fence of a message that was completed or parked. If that fails, the lease ends.
func (f *Fence) Remove(ctx context.Context) error {
	f.stopRenewal()
	err := f.listener.db.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) error {
		_, err := newFenceWriter(f.listener.db, f.listener.service).Remove(ctx, q, f.entry)
		return err
	})
	if err != nil {
		return err
	}
	return f.listener.UnblockKey(ctx, f.entry.KeyHash)
}

// Restore replaces the fence with its message, which still has to run. If that fails, the lease ends.
func (f *Fence) Restore(ctx context.Context) error {
	f.stopRenewal()
	defer f.listener.NotifyDue()
	return f.listener.restoreFence(ctx, f.entry)
}

func (in *Writer) restoreFence(ctx context.Context, fence Entry) error {
	message := &Entry{Envelope: fence.Envelope, KeyHash: fence.KeyHash, rowKey: fence.RetryState}
	err := in.db.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error {
		removed, err := newFenceWriter(in.db, in.service).Remove(ctx, tx, fence)
		if err != nil || !removed {
			return err
		}
		// The broker's redelivery may have been stored behind the later messages.
		_, err = tx.Exec(ctx, in.db.SQL("DELETE FROM {inbox} WHERE "+rowCondition+" AND "+WaitingCondition), in.service, in.listener, message.getRowKey())
		if err != nil {
			return err
		}
		insert := in.buildParkedInsert(message, sqldb.Statement{Query: "{now}", Args: []any{0, 0, 0, ""}})
		_, err = tx.Exec(ctx, insert.Query, insert.Args...)
		return err
	})
	if err != nil {
		return err
	}
	return in.UnblockKey(ctx, fence.KeyHash) // the message may have been processed
}

// restoreExpiredFences restores the fences of processes that ended.
func restoreExpiredFences(ctx context.Context, db *sqldb.DB, service string, lease time.Duration) error {
	fences := newFenceWriter(db, service)
	entries, err := fences.listDue(ctx, isNotTypeParked, 100)
	if err != nil {
		return err
	}
	for _, due := range entries {
		fence, _, err := fences.Claim(ctx, due, lease, math.MaxInt32)
		if err == nil && fence != nil {
			err = NewWriter(db, service, fence.Reason).restoreFence(ctx, *fence)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
