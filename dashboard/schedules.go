package dashboard

import (
	"context"
	"net/http"

	"github.com/millbus/millbus/admin"
)

type scheduleAction func(*admin.Service, context.Context, string) error

var scheduleActions = map[string]scheduleAction{
	"pause-schedule":  (*admin.Service).PauseSchedule,
	"resume-schedule": (*admin.Service).ResumeSchedule,
	"run-schedule":    (*admin.Service).RunSchedule,
}

func serveScheduleAction(w http.ResponseWriter, r *http.Request, v *view, change scheduleAction) {
	if v.Query.Get("service") == "" || v.Query.Get("name") == "" {
		http.Error(w, "The action needs a service and a schedule's name", http.StatusBadRequest)
		return
	}
	if err := change(v.Service, r.Context(), v.Query.Get("name")); err != nil {
		render(w, v, err)
		return
	}
	redirect(w, v.Link("schedules"))
}
