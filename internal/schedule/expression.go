// Package schedule publishes the occurrences of cron expressions, each once over all replicas.
package schedule

import (
	"errors"
	"strings"
	"time"

	cron "github.com/netresearch/go-cron"
)

// The options give cron's own meaning to an expression that restricts both the day of the month and that of the week.
var parser = cron.MustNewParser(cron.SecondOptional | cron.Minute | cron.Hour | cron.Dom | cron.Month | cron.Dow | cron.Descriptor |
	cron.DowOrDom | cron.StepWildcard | cron.DowNth | cron.DowLast | cron.DomL | cron.DomW | cron.AlignEvery).WithMaxSearchYears(100)

// Expression is a cron expression in a time zone.
type Expression struct {
	text     string
	location *time.Location
	schedule cron.Schedule
	// hasFixedHours is set unless it fires in every hour. Its wall-clock times then fire once when the clocks go back.
	hasFixedHours bool
}

// Parse refuses an expression that never fires.
func Parse(text string, location *time.Location) (Expression, error) {
	if strings.Contains(text, "TZ=") {
		return Expression{}, errors.New("it names a time zone; set Schedule.Location instead")
	}
	schedule, err := parser.Parse(text)
	if err != nil {
		return Expression{}, err
	}
	e := Expression{text: text, location: location, schedule: schedule}
	if spec, ok := schedule.(*cron.SpecSchedule); ok {
		const everyHour = 1<<24 - 1
		spec.Location, e.hasFixedHours = location, spec.Hour&everyHour != everyHour
	}
	if e.Next(time.Now()).IsZero() {
		return Expression{}, errors.New("no date matches it")
	}
	return e, nil
}

// Next returns the first occurrence after a time.
func (e Expression) Next(after time.Time) time.Time {
	next := e.schedule.Next(after.In(e.location))
	for e.hasFixedHours && isRepeatedWallTime(next) {
		next = e.schedule.Next(next)
	}
	return next
}

// isRepeatedWallTime reports whether the clocks showed t's time before they went back.
func isRepeatedWallTime(t time.Time) bool {
	zoneStart, _ := t.ZoneBounds()
	_, offset := t.Zone()
	_, previousOffset := zoneStart.Add(-time.Second).Zone()
	return !zoneStart.IsZero() && t.Sub(zoneStart) < time.Duration(previousOffset-offset)*time.Second
}

// findLatest returns the last occurrence up to now, given an earlier one. Its cost does not grow with their number.
func (e Expression) findLatest(earlier, now time.Time) time.Time {
	latest := earlier
	for window := time.Second; now.Add(-window).After(earlier); window *= 2 {
		if next := e.Next(now.Add(-window)); !next.After(now) {
			latest = next
			break
		}
	}
	for next := e.Next(latest); !next.After(now); next = e.Next(next) {
		latest = next
	}
	return latest
}

// Missed says which occurrences are sent after downtime.
type Missed int

// Package bus documents these.
const (
	SendLatest Missed = iota
	SendAll
	SendNone
)

const (
	// missedAfter is how late an occurrence must be to count as missed.
	missedAfter = 10 * time.Second
	// maxOccurrences bounds one transaction.
	maxOccurrences = 100
)

// plan returns the occurrences to send, given the first that has not been, and the first that remains afterwards.
func (e Expression) plan(first, now time.Time, missed Missed) (due []time.Time, next time.Time) {
	next = first.In(e.location)
	if now.Sub(first) > missedAfter && missed != SendAll {
		next = e.findLatest(next, now)
		if missed == SendNone && now.Sub(next) > missedAfter {
			next = e.Next(next)
		}
	}
	for ; !next.After(now) && len(due) < maxOccurrences; next = e.Next(next) {
		due = append(due, next)
	}
	return due, next
}
