package faults

import (
	"math/rand/v2"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestScheduleFiresEachOccurrenceOnceWhileReplicasAreKilled(t *testing.T) {
	const occurrenceCount = 12
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		w.Consumer(bus.Listener{}, testharness.Record)
		config := w.NewProcessConfig()
		config.HasSchedule = true
		replicas := []*testharness.Supervised{w.Supervise(config), w.Supervise(config), w.Supervise(config)}
		random := rand.New(rand.NewPCG(1, 2))
		for tick := 1; tick <= occurrenceCount; tick++ {
			testenv.WaitUntilEqual(t, true, func() bool { return w.DB.Rows("ledger")() >= tick })
			// Each kill falls within 10 ms of the next occurrence's transaction.
			time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second + time.Duration(random.IntN(10))*time.Millisecond)))
			replicas[random.IntN(len(replicas))].Current().Kill()
		}
		for _, replica := range replicas {
			replica.Stop(syscall.SIGKILL)
		}
		last := w.DB.Number("SELECT last_at FROM millbus_schedules") / 1e6
		testenv.WaitUntilEqual(t, 0, w.DB.Rows("millbus_outbox"))
		var expected []string
		for second := testenv.Must(strconv.Atoi(w.ListProcessedKeys()[0])); second <= last; second++ {
			expected = append(expected, strconv.Itoa(second))
		}
		testenv.WaitUntilEqual(t, expected, w.ListProcessedKeys)
		assert.GreaterOrEqual(t, len(expected), occurrenceCount)
	}, testenv.Engines...)
}
