package outboxdb

import (
	"context"
	"fmt"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/store"
)

// selectCancellable finds the copies of a scheduled message. "+ 0" keeps planners off the due index.
const selectCancellable = "SELECT seq, message_id, headers, NULL FROM {scheduled} {index:id} WHERE message_id = ? AND service = ? AND due_at + 0 > {now}"

// Cancel deletes through tx the scheduled messages that have an id, or else the timer that has it as its name, and
// reports whether there were any. Once one route's copy is due, a relay may have taken another's.
func (o *Writer) Cancel(ctx context.Context, tx sqldb.Querier, tenant, idOrName string) (bool, error) {
	if len(idOrName) > contracts.MaxNameBytes {
		return false, nil // Publish refuses such an id
	}
	cancelled, err := o.cancelRows(ctx, tx, tenant, o.scopeID(tenant, idOrName))
	if err == nil && !cancelled {
		cancelled, err = o.removeTimer(ctx, tx, tenant, idOrName)
	}
	if err == nil && !cancelled && o.IsMultiTenant {
		return o.cancelRows(ctx, tx, tenant, idOrName) // rows from before that setting
	}
	return cancelled, err
}

// Unschedule is a cheaper [Writer.Cancel] for messages whose handler ignores them, and so may miss some.
func (o *Writer) Unschedule(ctx context.Context, tx sqldb.Querier, tenant, id string) error {
	var seqs []int64
	if err := tx.Query(ctx, o.collectOwnRows(tenant, &seqs), o.db.SQL(selectCancellable), []byte(o.scopeID(tenant, id)), o.service); err != nil {
		return err
	}
	_, err := o.db.Delete(ctx, tx, "{scheduled}", seqs, "TRUE")
	return err
}

func (o *Writer) scopeID(tenant, id string) string {
	if o.IsMultiTenant {
		return rows.ScopeID(id, tenant)
	}
	return id
}

// collectOwnRows reads the result of selectCancellable, without the unscoped rows of other tenants.
func (o *Writer) collectOwnRows(tenant string, seqs *[]int64) func(sqldb.Row) error {
	var seq int64
	scan := rows.Scanner(&seq)
	return func(row sqldb.Row) error {
		envelope, err := scan(row)
		if owner := envelope.Tenant(); !o.IsMultiTenant || owner == tenant || owner == "" || tenant == "" {
			*seqs = append(*seqs, seq)
		}
		return err
	}
}

// cancelRows takes the id as it is stored.
func (o *Writer) cancelRows(ctx context.Context, tx sqldb.Querier, tenant, id string) (bool, error) {
	var seqs []int64
	var err error
	if o.db.Dialect().GapLocks {
		err = o.lockCancellable(ctx, tx, id, o.collectOwnRows(tenant, &seqs))
	} else {
		err = tx.Query(ctx, o.collectOwnRows(tenant, &seqs), o.db.SQL(selectCancellable), []byte(id), o.service)
	}
	if err != nil {
		return false, err
	}
	deletedCount, err := o.db.Delete(ctx, tx, "{scheduled}", seqs, "TRUE")
	if err != nil {
		return false, err
	}
	if deletedCount > 0 && int(deletedCount) < len(seqs) {
		return false, fmt.Errorf("deleted %d of %d scheduled rows with the id %q, and the rest were sent or removed; roll back the transaction",
			deletedCount, len(seqs), id)
	}
	return deletedCount > 0, o.checkSnapshot(ctx, tx, tenant, id)
}

// lockCancellable uses a locking read, the only kind that sees past MySQL's snapshot. Such a read also locks the
// index gaps around its rows, and would deadlock with inserts of other ids. Two temporary rows with the same id,
// whose service names sort before and after any real one, confine those gaps.
func (o *Writer) lockCancellable(ctx context.Context, tx sqldb.Querier, id string, each func(sqldb.Row) error) error {
	const boundary = "(0, 0, 0, '', '', '', ?, ?)"
	first, last := []byte{}, []byte{0xff}
	_, err := tx.Exec(ctx, o.db.SQL("INSERT INTO {scheduled} (created_at, due_at, size, destination, headers, body, message_id, service) VALUES "+
		boundary+", "+boundary), []byte(id), first, []byte(id), last)
	if err != nil {
		return err
	}
	if err := tx.Query(ctx, each, o.db.SQL(selectCancellable+" {locking_read}"), []byte(id), o.service); err != nil {
		return err
	}
	var boundaries []int64
	err = tx.Query(ctx, sqldb.Column(&boundaries), o.db.SQL("SELECT seq FROM {scheduled} WHERE message_id = ? AND service IN (?, ?)"), []byte(id), first, last)
	if err != nil {
		return err
	}
	_, err = o.db.Delete(ctx, tx, "{scheduled}", boundaries, "TRUE")
	return err
}

// checkSnapshot returns [store.ErrConflict] if a copy exists that tx can neither see nor delete.
func (o *Writer) checkSnapshot(ctx context.Context, tx sqldb.Querier, tenant, id string) error {
	query := o.db.Dialect().SelectUsesSnapshot
	if query == "" || o.db.PoolSize() == 1 {
		return nil
	}
	var usesSnapshot bool
	if err := tx.Query(ctx, sqldb.Into(&usesSnapshot), query); err != nil || !usesSnapshot {
		return err
	}
	// Every other connection may belong to a transaction that waits here too.
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	var remaining []int64 // the rows that tx has deleted are locked, and so are skipped
	if err := o.db.Read(ctx, o.collectOwnRows(tenant, &remaining), o.db.SQL(selectCancellable+" {skip_locked}"), []byte(id), o.service); err != nil {
		return fmt.Errorf("%w: cannot check on a second connection for rows newer than the snapshot: %w", store.ErrConflict, err)
	}
	if len(remaining) > 0 {
		return fmt.Errorf("%w: a message with the id %q was scheduled after this transaction's snapshot", store.ErrConflict, id)
	}
	return nil
}
