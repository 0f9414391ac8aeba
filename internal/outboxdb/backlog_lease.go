package outboxdb

import (
	"context"
	"time"

	"github.com/millbus/millbus/internal/sqldb"
)

// Relays that share a backlog of the same keys keep finding each other's rows ahead of their own, and are slower
// together than one alone. So a relay that meets such contention takes the service's backlog lease, or waits while
// another holds it. The lease only saves time: order does not depend on it.

const (
	// A batch is contended if it leaves more than one key unsent for every rowsPerBlockedKey of the batch size.
	rowsPerBlockedKey = 50
	// The holder renews the lease after each batchesInFlight full batches, so a dead or slow one loses it.
	backlogLeaseDuration = time.Second
	standbyPollInterval  = 250 * time.Millisecond
)

// acquireBacklogLease takes or renews the lease for holder, and reports whether it has it.
func (o *Table) acquireBacklogLease(ctx context.Context, holder int64) (acquired bool, err error) {
	err = o.db.RunStatements(ctx, func(ctx context.Context, q sqldb.Querier) error {
		rowCount, err := q.Exec(ctx, o.db.SQL("UPDATE {relay_leases} SET holder = ?, expires_at = {system_now} + ? WHERE service = ? AND (holder = ? OR expires_at <= {system_now}) {async_commit}"),
			holder, backlogLeaseDuration.Microseconds(), o.service, holder)
		if err == nil && rowCount == 0 {
			rowCount, err = q.Exec(ctx, o.db.SQL("{insert_ignore} {relay_leases} (service, holder, expires_at) VALUES (?, ?, {system_now} + ?) {on_conflict_do_nothing}"),
				o.service, holder, backlogLeaseDuration.Microseconds())
		}
		acquired = rowCount == 1
		return err
	})
	return acquired, err
}
