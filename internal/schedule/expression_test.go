package schedule

import (
	"strings"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func parse(t *testing.T, text, zone string) Expression {
	location, err := time.LoadLocation(zone)
	require.NoError(t, err)
	e, err := Parse(text, location)
	require.NoError(t, err)
	return e
}

func parseTime(t *testing.T, text string) time.Time {
	parsed, err := time.Parse(time.RFC3339, text)
	require.NoError(t, err)
	return parsed
}

func TestDailyTimeFiresOnceOnEachDayOfAYear(t *testing.T) {
	// Their clocks change at 2:00, at 1:00, at midnight, and by half an hour.
	for _, zone := range []string{"America/New_York", "Europe/London", "America/Santiago", "America/Havana", "Australia/Lord_Howe"} {
		for _, text := range []string{"0 0 * * *", "30 0 * * *", "0 1 * * *", "45 1 * * *", "0 2 * * *", "15 2 * * *", "0 3 * * *", "30 23 * * *"} {
			e := parse(t, text, zone)
			at := time.Date(2026, 12, 31, 23, 59, 59, 0, e.location)
			for day := 1; day <= 365; day++ {
				at = e.Next(at)
				require.Equal(t, day, at.YearDay(), "%s in %s: %v", text, zone, at)
			}
		}
	}
}

func TestOccurrencesAroundBothChanges(t *testing.T) {
	for _, c := range []struct {
		text, after string
		expected    []string
	}{
		{"30 2 * * *", "2027-03-14T00:00:00-05:00", []string{"03:30 EDT", "02:30 EDT"}},
		{"30 1 * * *", "2027-11-07T00:00:00-04:00", []string{"01:30 EDT", "01:30 EST"}},
		{"30 1,2 * * *", "2027-11-07T01:45:00-04:00", []string{"02:30 EST", "01:30 EST"}},
		{"30 * * * *", "2027-03-14T01:00:00-05:00", []string{"01:30 EST", "03:30 EDT", "04:30 EDT"}},
		{"30 * * * *", "2027-11-07T01:00:00-04:00", []string{"01:30 EDT", "01:30 EST", "02:30 EST"}},
	} {
		e, at := parse(t, c.text, "America/New_York"), parseTime(t, c.after)
		for _, expected := range c.expected {
			at = e.Next(at)
			assert.Equal(t, expected, at.Format("15:04 MST"), "%+v", c)
		}
	}
}

func TestExpressions(t *testing.T) {
	after := parseTime(t, "2027-01-08T12:00:00.5Z") // a Friday
	for text, expected := range map[string]string{
		"* * * * * *": "2027-01-08T12:00:01Z", "@daily": "2027-01-09T00:00:00Z", "@every 90s": "2027-01-08T12:01:30Z",
		"0 0 15 * MON": "2027-01-11T00:00:00Z", "0 0 L * *": "2027-01-31T00:00:00Z", "0 0 29 2 *": "2028-02-29T00:00:00Z", "0 9 * * 7": "2027-01-10T09:00:00Z",
	} {
		assert.Equal(t, expected, parse(t, text, "UTC").Next(after).Format(time.RFC3339), text)
	}
	for _, text := range []string{"", "daily", "61 * * * *", "0 0 30 2 *", "TZ=UTC 0 0 * * *", "@every 0s", "@triggered", strings.Repeat("1,", 10_000) + "1 * * * *"} {
		_, err := Parse(text, time.UTC)
		assert.Error(t, err, "%.20s", text)
	}
}

func TestPlanAfterDowntime(t *testing.T) {
	hourly, first := parse(t, "@hourly", "UTC"), parseTime(t, "2027-01-08T01:00:00Z")
	for _, c := range []struct {
		missed        Missed
		lateBy        time.Duration
		expectedHours []int
	}{
		{SendLatest, 150 * time.Minute, []int{3}}, {SendAll, 150 * time.Minute, []int{1, 2, 3}}, {SendNone, 150 * time.Minute, nil},
		{SendNone, time.Second, []int{1}}, {SendNone, 2*time.Hour + time.Second, []int{3}}, {SendLatest, -time.Second, nil},
	} {
		now := first.Add(c.lateBy)
		due, next := hourly.plan(first, now, c.missed)
		var hours []int
		for _, dueAt := range due {
			hours = append(hours, dueAt.Hour())
		}
		assert.Equal(t, c.expectedHours, hours, "%+v", c)
		assert.True(t, next.Equal(hourly.Next(now)), "%+v", c)
	}
	now := first.AddDate(20, 0, 0)
	due, _ := parse(t, "* * * * * *", "UTC").plan(first, now, SendLatest)
	assert.Equal(t, []time.Time{now}, due)
}
