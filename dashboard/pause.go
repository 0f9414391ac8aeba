package dashboard

import (
	"cmp"
	"net/http"
	"time"

	"github.com/millbus/millbus/internal/flow"
)

func servePauseAction(w http.ResponseWriter, r *http.Request, v *view) {
	if v.Query.Get("service") == "" || v.Query.Get("listener") == "" {
		http.Error(w, "The action needs a service and a listener", http.StatusBadRequest)
		return
	}
	var err error
	if v.Query.Get("do") == "resume" {
		_, err = v.Listener.Resume(r.Context())
	} else {
		reason := r.Form.Get("reason")
		duration, parseErr := time.ParseDuration(cmp.Or(r.Form.Get("for"), "0"))
		if invalid := cmp.Or(parseErr, flow.ValidatePause(reason, duration)); invalid != nil {
			http.Error(w, "The listener was not paused: "+invalid.Error(), http.StatusBadRequest)
			return
		}
		err = v.Listener.Pause(r.Context(), reason, duration)
	}
	if err != nil {
		render(w, v, err)
		return
	}
	redirect(w, v.Link("overview"))
}
