package dashboard

import (
	"context"
	"slices"
	"time"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/contracts"
)

// selectServiceWithRows opens the page on the first service that has something to show there, if any has.
func (d *dashboard) selectServiceWithRows(ctx context.Context, v *view) {
	index := slices.IndexFunc(v.Services, func(s *admin.Service) bool {
		// The page reports a failing database itself.
		if v.Page == "sagas" {
			sagas, _ := s.ListSagas(ctx)
			return len(sagas) > 0
		}
		schedules, _ := s.ListSchedules(ctx)
		return len(schedules) > 0
	})
	if index >= 0 {
		v.Service, v.Listener = v.Services[index], nil
	}
}

func (d *dashboard) loadSagas(ctx context.Context, v *view) (err error) {
	filter := admin.SagaFilter{Saga: v.Query.Get("saga"), ID: v.Query.Get("id"), Tenant: v.Query.Get("tenant"), Limit: rowsShown}
	show := v.Query.Get("show")
	filter.Completed = show == "completed"
	filter.IdleFor, _ = time.ParseDuration(show) // 0 for the other choices
	if v.Instances, err = v.Service.ListSagaInstances(ctx, filter); err != nil {
		return err
	}
	if v.Page == "sagas" {
		v.Sagas, err = v.Service.ListSagas(ctx)
		return err
	}
	v.Instances = slices.DeleteFunc(v.Instances, func(instance admin.SagaInstance) bool { return instance.Tenant != filter.Tenant })
	if filter.ID == "" || len(v.Instances) == 0 {
		return notFoundError("no such instance is stored; a completed one is removed after its saga's retention")
	}
	v.Body = d.formatBody(contracts.Envelope{Headers: contracts.Headers{contracts.HeaderType: v.Instances[0].Saga}, Body: v.Instances[0].State}, "millbus saga show")
	return nil
}
