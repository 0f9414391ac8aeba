package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/internal/text"
)

type scheduleView struct {
	Service string `json:"service"`
	admin.Schedule
	State string `json:"state"`

	owner *admin.Service
}

func (a *app) scheduleCommand() *cobra.Command {
	change := func(verb, summary, done string, apply func(*admin.Service, context.Context, string) error) *cobra.Command {
		var name string
		cmd := a.command(verb, summary, func(ctx context.Context) error {
			owner, err := a.findScheduleOwner(ctx, name)
			if err == nil {
				err = apply(owner, ctx, name)
			}
			if err != nil {
				return err
			}
			return a.result(map[string]string{"service": owner.Name, "name": name}, "%s %s", text.Printable(name, ""), done)
		})
		cmd.Flags().StringVar(&name, "name", "", "the schedule's name")
		return cmd
	}
	return group("schedule", "Look at recurring schedules, and pause, resume or run one",
		a.command("list", "List schedules, with their last and next occurrence", a.listSchedules),
		change("pause", "Skip a schedule's occurrences until it is resumed", "is paused", (*admin.Service).PauseSchedule),
		change("resume", "Continue with a schedule's next occurrence", "is resumed", (*admin.Service).ResumeSchedule),
		change("run", "Send one more occurrence now", "will be sent within a second", (*admin.Service).RunSchedule))
}

func (a *app) findSchedules(ctx context.Context) (views []scheduleView, err error) {
	services, err := a.findStoredServices(ctx, "")
	for i := 0; i < len(services) && err == nil; i++ {
		var schedules []admin.Schedule
		schedules, err = services[i].ListSchedules(ctx)
		for _, schedule := range schedules {
			views = append(views, scheduleView{services[i].Name, schedule, schedule.FormatState(), services[i]})
		}
	}
	return views, err
}

func (a *app) findScheduleOwner(ctx context.Context, name string) (*admin.Service, error) {
	if name == "" {
		return nil, usageError("name the schedule with --name")
	}
	views, err := a.findSchedules(ctx)
	if err != nil {
		return nil, err
	}
	views = slices.DeleteFunc(views, func(v scheduleView) bool { return v.Name != name })
	if len(views) == 0 {
		return nil, fmt.Errorf("no schedule is named %.255q", name)
	}
	view, err := requireSingle(views, "--service", func(v scheduleView) string { return v.Service })
	return view.owner, err
}

func (a *app) listSchedules(ctx context.Context) error {
	views, err := a.findSchedules(ctx)
	list := a.newListing("SERVICE", "NAME", "CRON", "LOCATION", "LAST", "NEXT", "STATE")
	for i := 0; i < len(views) && err == nil; i++ {
		v := views[i]
		err = list.add(v, v.Service, v.Name, v.Cron, v.Location, formatTime(v.LastAt), formatTime(v.NextAt), v.State)
	}
	return list.end(err)
}
