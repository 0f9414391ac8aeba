package bus_test

import (
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/bus/bustest"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/store/sqlite"
)

// scheduleKit runs replicas on one database, under a virtual clock.
type scheduleKit struct {
	*bustest.Kit
	db *sqlx.DB
}

// newScheduleKit advances the clock to half past midnight.
func newScheduleKit(t *testing.T) scheduleKit {
	t.Parallel()
	k := bustest.New(t)
	k.Advance(k.Now().Truncate(24 * time.Hour).Add(24*time.Hour + 30*time.Minute).Sub(k.Now()))
	return scheduleKit{k, k.DB()}
}

func (k scheduleKit) newBus() *bus.Bus[*sqlx.Tx] {
	b := testenv.Must(bus.New(sqlite.New(k.db), k, bus.Config{Service: "test", Logger: slog.New(slog.DiscardHandler)}))
	bus.Route[testharness.Event](b, "events")
	return b
}

func (k scheduleKit) start(s bus.Schedule) *bus.Bus[*sqlx.Tx] {
	b := k.newBus()
	s.Name = "report"
	b.Schedule(s, func(dueAt time.Time) testharness.Event { return testharness.Event{Key: dueAt.Format("15:04")} })
	k.Start(b)
	return b
}

func (k scheduleKit) listSent() (times []string) {
	for _, e := range bustest.Published[testharness.Event](k.Kit) {
		times = append(times, e.Key)
	}
	return times
}

func readSchedule(t *testing.T, b *bus.Bus[*sqlx.Tx]) admin.Schedule {
	return testenv.Must(b.Admin().ListSchedules(t.Context()))[0]
}

func TestScheduleAfterDowntime(t *testing.T) {
	for missed, expected := range map[bus.Missed][]string{
		bus.SendLatest: {"01:00", "04:00", "05:00"}, bus.SendAll: {"01:00", "02:00", "03:00", "04:00", "05:00"}, bus.SendNone: {"01:00", "05:00"},
	} {
		t.Run(fmt.Sprint(missed), func(t *testing.T) {
			k, hourly := newScheduleKit(t), bus.Schedule{Cron: "@hourly", Missed: missed}
			b := k.start(hourly)
			k.Advance(time.Hour)
			require.NoError(t, b.Stop())
			k.Advance(3 * time.Hour)
			testenv.WaitUntilEqual(t, "not declared", func() string { return readSchedule(t, b).FormatState() })
			assert.ErrorContains(t, b.Admin().RunSchedule(t.Context(), "report"), "no running replica declares")
			k.start(hourly)
			k.start(hourly)
			k.Advance(time.Hour)
			assert.Equal(t, expected, k.listSent())
		})
	}
}

func TestChangedExpressionNeitherDoublesNorSkips(t *testing.T) {
	k, before, after := newScheduleKit(t), bus.Schedule{Cron: "0 * * * *"}, bus.Schedule{Cron: "0,20,40 * * * *"}
	old := k.start(before)
	k.start(after)
	k.Advance(time.Hour)
	assert.Equal(t, []string{"00:40", "01:00", "01:20"}, k.listSent())

	// An old replica that restarts is the last to declare, and the new one takes over once that has stopped.
	require.NoError(t, errors.Join(k.start(before).Stop(), old.Stop()))
	testenv.WaitUntilEqual(t, after.Cron, func() string { return readSchedule(t, old).Cron })
	k.Advance(time.Hour)
	assert.Equal(t, []string{"00:40", "01:00", "01:20", "01:40", "02:00", "02:20"}, k.listSent())
}

func TestPausedScheduleSkipsItsOccurrences(t *testing.T) {
	k := newScheduleKit(t)
	b := k.start(bus.Schedule{Cron: "0 * * * *", Location: time.FixedZone("east", 3*3600), Missed: bus.SendAll})
	require.NoError(t, b.Admin().PauseSchedule(t.Context(), "report"))
	k.Advance(2*time.Hour + time.Second)
	require.NoError(t, b.Admin().RunSchedule(t.Context(), "report"))
	require.NoError(t, b.Admin().ResumeSchedule(t.Context(), "report"))
	k.Advance(time.Hour)
	assert.Equal(t, []string{"05:30", "06:00"}, k.listSent())
	assert.Equal(t, time.Hour, readSchedule(t, b).NextAt.Sub(readSchedule(t, b).LastAt))
}

func TestScheduleThatCannotPublishIsReportedAndSkipsNothing(t *testing.T) {
	k := newScheduleKit(t)
	b := k.newBus()
	var isFixed atomic.Bool
	b.Schedule(bus.Schedule{Name: "report", Cron: "@hourly"}, func(dueAt time.Time) any {
		if !isFixed.Load() {
			panic("broken")
		}
		return testharness.Event{Key: dueAt.Format("15:04")}
	})
	k.Start(b)
	k.Advance(40*time.Minute + 30*time.Second)
	assert.Equal(t, bus.Health{Status: bus.Degraded, Problems: []string{`the schedule "report" cannot publish its message`}}, b.Health(t.Context()))
	assert.Equal(t, "overdue", readSchedule(t, b).FormatState())
	require.NoError(t, b.Admin().RunSchedule(t.Context(), "report"))
	assert.ErrorContains(t, b.Admin().RunSchedule(t.Context(), "report"), "has not been sent yet")
	isFixed.Store(true)
	assert.Equal(t, []string{"01:00", "01:10"}, k.listSent())
	assert.Equal(t, bus.Healthy, b.Health(t.Context()).Status)
}

func TestStartReportsErrorsInSchedules(t *testing.T) {
	b := newScheduleKit(t).newBus()
	b.Schedule(bus.Schedule{Name: "a", Cron: "0 25 * * *"}, func(time.Time) testharness.FollowUpEvent { return testharness.FollowUpEvent{} })
	b.Schedule[any](bus.Schedule{Name: "a", Cron: "@daily", Missed: 7}, nil)
	err := b.Start(t.Context())
	for _, expected := range []string{"bus/schedule_test.go:", `Schedule.Cron is "0 25 * * *"`, "FollowUpEvent has no route", `schedule named "a"`, "Missed cannot be 7", "function is nil"} {
		assert.ErrorContains(t, err, expected)
	}
}
