package schedule

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/millbus/millbus/internal/errtree"
	"github.com/millbus/millbus/internal/heartbeat"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/wake"
)

const (
	// pollInterval is how soon an operator's action takes effect.
	pollInterval = time.Second
	// A replica takes over a schedule that is stored with another expression if that is overdue by takeoverDelay, or no
	// longer declared.
	takeoverDelay = 3 * time.Second
	// stopTimeout bounds what an unavailable database adds to a shutdown.
	stopTimeout = time.Second
)

// Declaration is a schedule of this process.
type Declaration struct {
	Name       string
	Expression Expression
	Missed     Missed
	// Publish writes the message of one occurrence.
	Publish func(ctx context.Context, tx sqldb.Querier, dueAt time.Time) error
}

func (d *Declaration) matches(r row) bool {
	return r.expression == d.Expression.text && r.location == d.Expression.location.String()
}

// Runner sends a bus's schedules. Replicas need no leader: one transaction locks a schedule's row, publishes and advances it.
type Runner struct {
	Table
	Declarations []*Declaration
	Telemetry    *telemetry.Telemetry
	// NotifyCommitted wakes the relay.
	NotifyCommitted func()

	runLock sync.Mutex
	failing sync.Map // names of the schedules whose last Publish failed
}

// Declare stores this process's expressions in place of any others. A new schedule begins now.
func (r *Runner) Declare(ctx context.Context) error {
	for _, d := range r.Declarations {
		if err := r.declare(ctx, d); err != nil {
			return fmt.Errorf("schedule %q: %w", d.Name, err)
		}
	}
	return nil
}

func (r *Runner) declare(ctx context.Context, d *Declaration) error {
	_, err := r.DB.Exec(ctx, r.DB.SQL("{insert_ignore} {schedules} (service, name, expression, location, declared_until) VALUES (?, ?, '', '', 0) {on_conflict_do_nothing}"), r.Service, d.Name)
	if err != nil {
		return err
	}
	return r.changeRow(ctx, d, func(_ context.Context, _ sqldb.Querier, stored *row) error {
		d.adopt(stored)
		return nil
	})
}

// adopt applies d's expression from now on. An occurrence that is due already stays due.
func (d *Declaration) adopt(stored *row) {
	if stored.nextAt == 0 || !d.matches(*stored) && stored.nextAt > stored.now {
		stored.nextAt = d.Expression.Next(time.UnixMicro(max(stored.now, stored.lastAt))).UnixMicro()
	}
	stored.expression, stored.location = d.Expression.text, d.Expression.location.String()
	stored.declaredFor = heartbeat.Lifetime.Microseconds()
}

func (r *Runner) changeRow(ctx context.Context, d *Declaration, change func(context.Context, sqldb.Querier, *row) error) error {
	return r.DB.Transact(ctx, func(ctx context.Context, tx sqldb.Querier) error {
		var stored row
		if err := tx.Query(ctx, stored.scan, r.DB.SQL(selectRows+" AND name = ? {guard_session} {for_update}"), r.Service, d.Name); err != nil {
			return err
		}
		if err := change(ctx, tx, &stored); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, r.DB.SQL("UPDATE {schedules} SET expression = ?, location = ?, last_at = ?, next_at = ?, requested_at = ?, declared_until = {system_now} + ?"+rowCondition),
			stored.expression, stored.location, stored.lastAt, stored.nextAt, stored.requestedAt, stored.declaredFor, r.Service, d.Name)
		return err
	})
}

// Run sends occurrences as they come due, until ctx ends, and then lets its declarations expire.
func (r *Runner) Run(ctx context.Context) {
	for delay := time.Duration(0); wake.Sleep(ctx, delay); {
		var err error
		delay, err = r.SendDue(ctx)
		r.Telemetry.Database.Observe(ctx, err)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
	defer cancel()
	for _, d := range r.Declarations { // another replica with the same expression renews it in time
		_, _ = r.DB.Exec(ctx, r.DB.SQL("UPDATE {schedules} SET declared_until = {system_now} + ?"+rowCondition+" AND expression = ? AND location = ?"),
			takeoverDelay.Microseconds(), r.Service, d.Name, d.Expression.text, d.Expression.location.String())
	}
}

// SendDue sends what is due, and returns the time until it should be called again. Its error is the database's.
func (r *Runner) SendDue(ctx context.Context) (delay time.Duration, err error) {
	r.runLock.Lock()
	defer r.runLock.Unlock()
	all, err := r.readRows(sqldb.WithBackground(ctx, sqldb.Polling))
	delay = pollInterval
	for _, d := range r.Declarations {
		index := slices.IndexFunc(all, func(stored row) bool { return stored.name == d.Name })
		switch {
		case err != nil:
			return pollInterval, err
		case index < 0: // as after a restore
			err = r.declare(ctx, d)
		case d.needsChange(all[index]):
			var isAdvanced bool
			if isAdvanced, err = r.advance(ctx, d); isAdvanced {
				delay = 0
			}
		default:
			r.failing.Delete(d.Name)
			if stored := all[index]; stored.nextAt > stored.now {
				delay = min(delay, time.Duration(min(stored.nextAt-stored.now, pollInterval.Microseconds()))*time.Microsecond)
			}
		}
	}
	return delay, err
}

func (d *Declaration) needsChange(stored row) bool {
	isActive := stored.pausedAt == 0
	if !d.matches(stored) {
		return stored.declaredFor <= 0 || isActive && stored.nextAt+takeoverDelay.Microseconds() <= stored.now
	}
	return stored.requestedAt != 0 || isActive && stored.nextAt <= stored.now || stored.declaredFor < 2*heartbeat.Lifetime.Microseconds()/3
}

// advance reports false if the schedule's message cannot be published. The occurrence then stays due.
func (r *Runner) advance(ctx context.Context, d *Declaration) (isAdvanced bool, err error) {
	var due []time.Time
	var publishErr error
	err = r.changeRow(ctx, d, func(ctx context.Context, tx sqldb.Querier, stored *row) error {
		if !d.needsChange(*stored) {
			return nil // another replica was first
		}
		d.adopt(stored)
		due = d.takeDue(stored)
		for _, dueAt := range due {
			ctx, span := r.Telemetry.StartScheduleSpan(ctx, d.Name, dueAt)
			publishErr = d.Publish(ctx, tx, dueAt)
			telemetry.End(span, errtree.GetTypeName(publishErr))
			if publishErr != nil {
				return publishErr
			}
		}
		return nil
	})
	if publishErr != nil && ctx.Err() == nil {
		if _, wasFailing := r.failing.Swap(d.Name, true); !wasFailing {
			r.Telemetry.Log.Error("schedule cannot publish its message, and will try again", "schedule", d.Name, "error", text.FormatError(publishErr))
		}
		return false, r.declare(ctx, d)
	}
	if err == nil && len(due) > 0 {
		r.NotifyCommitted()
		r.Telemetry.CountEvent(ctx, telemetry.ScheduleSent, d.Name, len(due))
	}
	return err == nil, err
}

// takeDue advances the row past the occurrences that it returns.
func (d *Declaration) takeDue(stored *row) (due []time.Time) {
	if stored.pausedAt == 0 {
		var next time.Time
		due, next = d.Expression.plan(time.UnixMicro(stored.nextAt), time.UnixMicro(stored.now), d.Missed)
		stored.nextAt = next.UnixMicro()
	}
	if stored.requestedAt != 0 {
		due, stored.requestedAt = append(due, time.UnixMicro(stored.requestedAt).In(d.Expression.location)), 0
	}
	for _, dueAt := range due {
		stored.lastAt = max(stored.lastAt, dueAt.UnixMicro())
	}
	return due
}

// ListProblems returns a sentence, with no error text, for each schedule that cannot publish.
func (r *Runner) ListProblems() (problems []string) {
	for _, d := range r.Declarations {
		if _, isFailing := r.failing.Load(d.Name); isFailing {
			problems = append(problems, fmt.Sprintf("the schedule %q cannot publish its message", d.Name))
		}
	}
	return problems
}
