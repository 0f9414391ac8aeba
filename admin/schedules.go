package admin

import (
	"context"

	"github.com/millbus/millbus/internal/schedule"
)

// Schedule describes a schedule: its Name, Cron and Location, LastAt and NextAt, PausedAt, and whether it IsDeclared.
type Schedule = schedule.Status

// ListSchedules returns every schedule that the service has ever declared, by name.
func (s *Service) ListSchedules(ctx context.Context) ([]Schedule, error) {
	if s.db == nil {
		return nil, errNoDatabase
	}
	return schedule.Table{DB: s.db, Service: s.Name}.List(ctx)
}

// PauseSchedule skips a schedule's occurrences until [Service.ResumeSchedule]. The pause survives restarts.
func (s *Service) PauseSchedule(ctx context.Context, name string) error {
	return s.changeSchedule(ctx, name, "schedule paused", schedule.Table.Pause)
}

// ResumeSchedule continues with the next occurrence.
func (s *Service) ResumeSchedule(ctx context.Context, name string) error {
	return s.changeSchedule(ctx, name, "schedule resumed", schedule.Table.Resume)
}

// RunSchedule has a replica send one more occurrence within a second, also of a paused schedule.
func (s *Service) RunSchedule(ctx context.Context, name string) error {
	return s.changeSchedule(ctx, name, "schedule run requested", schedule.Table.RunNow)
}

func (s *Service) changeSchedule(ctx context.Context, name, logText string, change func(schedule.Table, context.Context, string) error) error {
	if s.db == nil {
		return errNoDatabase
	}
	if err := change(schedule.Table{DB: s.db, Service: s.Name}, ctx, name); err != nil {
		return err
	}
	s.log.InfoContext(ctx, logText, "schedule", name)
	return nil
}
