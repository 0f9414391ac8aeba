package dashboard

import (
	"net/http"
	"strconv"
	"strings"

	"github.com/millbus/millbus/internal/text"
)

// noticeCookie carries an action's result to the next page only. A reload would repeat a query, and a link could invent one.
const noticeCookie = "millbus-notice"

func setNoticeCookie(w http.ResponseWriter, value string, maxAgeSeconds int) {
	http.SetCookie(w, &http.Cookie{Name: noticeCookie, Value: value, MaxAge: maxAgeSeconds, HttpOnly: true, SameSite: http.SameSiteStrictMode})
}

func storeNotice(w http.ResponseWriter, actionName string, doneCount int) {
	setNoticeCookie(w, actionName+":"+strconv.Itoa(doneCount), 60)
}

// takeNotice moves the result of the last action, if there is one, to v.
func takeNotice(w http.ResponseWriter, r *http.Request, v *view) {
	cookie, err := r.Cookie(noticeCookie)
	if err != nil {
		return
	}
	setNoticeCookie(w, "", -1)
	name, encodedCount, _ := strings.Cut(cookie.Value, ":")
	doneCount, err := strconv.Atoi(encodedCount)
	act, isKnown := actions[name]
	switch {
	case err != nil || !isKnown:
	case doneCount == 0:
		v.Warning = "No " + act.noun + " was " + act.done + ": the selected ones have left, or are in another state."
	default:
		v.Notice = text.Count(doneCount, act.noun) + " " + act.done + "."
	}
}
