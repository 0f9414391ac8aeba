package schedule

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/millbus/millbus/internal/sqldb"
)

// maxLateness is how long an occurrence may be due before it counts as a problem.
const maxLateness = time.Minute

// Table is one service's part of the table of schedules.
type Table struct {
	DB      *sqldb.DB
	Service string
}

// Status describes a schedule. A time that does not apply is zero.
type Status struct {
	Name     string `json:"name"`
	Cron     string `json:"cron"`
	Location string `json:"location"`
	// LastAt is the last occurrence that was sent.
	LastAt   time.Time `json:"last_at,omitzero"`
	NextAt   time.Time `json:"next_at,omitzero"`
	PausedAt time.Time `json:"paused_at,omitzero"`
	// RunRequestedAt is set from a "run now" until a replica has sent that occurrence.
	RunRequestedAt time.Time `json:"run_requested_at,omitzero"`
	// IsDeclared is set while a running replica declares the schedule, and for up to 24 s after its crash.
	IsDeclared bool `json:"declared"`
	// Overdue is how long NextAt has been due.
	Overdue time.Duration `json:"-"`
}

// FormatState returns "not declared", "paused", "overdue" or "active".
func (s Status) FormatState() string {
	switch {
	case !s.IsDeclared:
		return "not declared"
	case !s.PausedAt.IsZero():
		return "paused"
	case s.IsOverdue():
		return "overdue"
	}
	return "active"
}

// IsOverdue reports whether a running replica fails to send the next occurrence.
func (s Status) IsOverdue() bool { return s.Overdue > maxLateness }

// row has times in microseconds, and 0 for none.
type row struct {
	name, expression, location                 string
	now, lastAt, nextAt, pausedAt, requestedAt int64
	// declaredFor is the rest of the declaration's lifetime, which bustest's clock does not shorten.
	declaredFor int64
}

const (
	selectRows   = "SELECT name, expression, location, {now}, last_at, next_at, paused_at, requested_at, declared_until - {system_now} FROM {schedules} WHERE service = ?"
	rowCondition = " WHERE service = ? AND name = ?"
)

func (r *row) scan(source sqldb.Row) error {
	return source.Scan(&r.name, &r.expression, &r.location, &r.now, &r.lastAt, &r.nextAt, &r.pausedAt, &r.requestedAt, &r.declaredFor)
}

func (t Table) readRows(ctx context.Context) (all []row, err error) {
	err = t.DB.Read(ctx, func(source sqldb.Row) error {
		var r row
		err := r.scan(source)
		all = append(all, r)
		return err
	}, t.DB.SQL(selectRows+" ORDER BY name"), t.Service)
	return all, err
}

// List returns the service's schedules by name.
func (t Table) List(ctx context.Context) (statuses []Status, err error) {
	all, err := t.readRows(ctx)
	for _, r := range all {
		status := Status{
			Name: r.name, Cron: r.expression, Location: r.location,
			LastAt: sqldb.ToTime(r.lastAt), PausedAt: sqldb.ToTime(r.pausedAt), RunRequestedAt: sqldb.ToTime(r.requestedAt), IsDeclared: r.declaredFor > 0,
		}
		if status.IsDeclared && r.pausedAt == 0 && r.nextAt != 0 {
			status.NextAt, status.Overdue = sqldb.ToTime(r.nextAt), time.Duration(max(r.now-r.nextAt, 0))*time.Microsecond
		}
		statuses = append(statuses, status)
	}
	return statuses, err
}

// Pause skips a schedule's occurrences until [Table.Resume].
func (t Table) Pause(ctx context.Context, name string) error {
	return t.update(ctx, name, false, "paused_at = CASE WHEN paused_at = 0 THEN {now} ELSE paused_at END")
}

// Resume continues with the next occurrence.
func (t Table) Resume(ctx context.Context, name string) error {
	return t.update(ctx, name, false, "next_at = CASE WHEN paused_at <> 0 AND next_at <= {now} THEN 0 ELSE next_at END, paused_at = 0")
}

// RunNow has a replica send one more occurrence, also of a paused schedule.
func (t Table) RunNow(ctx context.Context, name string) error {
	return t.update(ctx, name, true, "requested_at = {now}")
}

func (t Table) update(ctx context.Context, name string, isRunRequest bool, assignments string) error {
	statuses, err := t.List(ctx)
	index := slices.IndexFunc(statuses, func(s Status) bool { return s.Name == name })
	switch {
	case err != nil:
		return err
	case index < 0:
		return fmt.Errorf("service %q has no schedule named %.255q", t.Service, name)
	case isRunRequest && !statuses[index].IsDeclared:
		return fmt.Errorf("no running replica declares the schedule %q", name)
	}
	update := "UPDATE {schedules} SET " + assignments + rowCondition
	if isRunRequest {
		update += " AND requested_at = 0"
	}
	updatedCount, err := t.DB.Exec(ctx, t.DB.SQL(update), t.Service, name)
	if err == nil && isRunRequest && updatedCount == 0 {
		return fmt.Errorf("an earlier request to run the schedule %q has not been sent yet", name)
	}
	return err
}
