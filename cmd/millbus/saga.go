package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/internal/text"
)

type sagaInstanceView struct {
	Service string `json:"service"`
	admin.SagaInstance
}

func (a *app) sagaCommand() *cobra.Command {
	filter := admin.SagaFilter{Limit: 100}
	addFlags := func(cmd *cobra.Command) *cobra.Command {
		cmd.Flags().StringVar(&filter.Saga, "saga", "", "only the saga of this name")
		cmd.Flags().StringVar(&filter.Tenant, "tenant", "", "only this tenant's")
		return rejectEmptyFlags(cmd, "saga", "tenant")
	}
	list := addFlags(a.command("list", "List the instances that are running or that messages wait for, oldest first", func(ctx context.Context) error {
		return a.listSagaInstances(ctx, filter)
	}))
	list.Flags().BoolVar(&filter.Completed, "completed", false, "list completed instances instead")
	list.Flags().Var(age{&filter.IdleFor}, "idle-for", "only those that have handled no message for this long, such as 90m or 7d")
	list.Flags().Var(count{&filter.Limit}, "limit", "stop after this many for each service; 0 for no limit")

	show := addFlags(a.command("show ID", "Show an instance's state, pending timeouts and parked messages", func(ctx context.Context) error {
		return a.showSagaInstances(ctx, filter)
	}))
	show.Args = func(_ *cobra.Command, args []string) error {
		if len(args) != 1 || args[0] == "" {
			return errors.New("give the id of one instance")
		}
		filter.ID = args[0]
		return nil
	}
	return group("saga", "Look at saga instances", list, show)
}

func (a *app) findSagaInstances(ctx context.Context, filter admin.SagaFilter) (views []sagaInstanceView, err error) {
	services, err := a.findStoredServices(ctx, "")
	if err != nil {
		return nil, err
	}
	filter.Limit = cmp.Or(filter.Limit, math.MaxInt32)
	for _, s := range services {
		instances, err := s.ListSagaInstances(ctx, filter)
		if err != nil {
			return nil, err
		}
		for _, instance := range instances {
			views = append(views, sagaInstanceView{s.Name, instance})
		}
		if len(instances) == filter.Limit {
			fmt.Fprintf(a.errOut, "These are the first %d of service %q; --limit changes that.\n", filter.Limit, s.Name)
		}
	}
	return views, nil
}

func (a *app) listSagaInstances(ctx context.Context, filter admin.SagaFilter) error {
	views, err := a.findSagaInstances(ctx, filter)
	list := a.newListing("SERVICE", "SAGA", "ID", "TENANT", "STATUS", "AGE", "IDLE", "PARKED", "TIMEOUTS")
	for i := 0; i < len(views) && err == nil; i++ {
		v := views[i]
		err = list.add(v, v.Service, v.Saga, v.ID, formatTenant(v.Tenant), v.Status, ago(v.CreatedAt), ago(v.UpdatedAt), v.ParkedCount, strings.Join(slices.Sorted(maps.Keys(v.Timeouts)), ", "))
	}
	return list.end(err)
}

func (a *app) showSagaInstances(ctx context.Context, filter admin.SagaFilter) error {
	views, err := a.findSagaInstances(ctx, filter)
	if err == nil && len(views) == 0 {
		return fmt.Errorf("no saga instance matches the id %.255q", filter.ID)
	}
	for i := 0; i < len(views) && err == nil; i++ {
		err = a.showSagaInstance(views[i])
	}
	return err
}

func (a *app) showSagaInstance(v sagaInstanceView) error {
	if a.json {
		return writeJSON(a.out, "", v, "\n")
	}
	fields := a.newListing("ID", v.ID)
	for _, row := range [][]any{
		{"Saga", v.Saga}, {"Service", v.Service}, {"Tenant", formatTenant(v.Tenant)}, {"Status", v.Status}, {"Version", v.Version},
		{"Created", formatTime(v.CreatedAt)}, {"Updated", formatTime(v.UpdatedAt)},
	} {
		fields.row(row)
	}
	for _, name := range slices.Sorted(maps.Keys(v.Timeouts)) {
		fields.row([]any{"Timeout", fmt.Sprintf("%s, %s at %s", name, v.Timeouts[name].Type, formatTime(v.Timeouts[name].DueAt))})
	}
	for _, m := range v.Parked {
		fields.row([]any{"Parked", fmt.Sprintf("%s, %s: %s", text.Name(m.ID), m.Type, m.Reason)})
	}
	return cmp.Or(fields.end(nil), a.result(nil, "\nState\n%s\n", text.Body(v.State)))
}
