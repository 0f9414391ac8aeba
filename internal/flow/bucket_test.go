package flow

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

const second = 1_000_000

func TestBucketSpacesTokensAndCatchesUpOnlyALittle(t *testing.T) {
	var b bucket
	assert.Equal(t, []int64{0, second}, []int64{b.take(10*second, second), b.take(10*second, second)})
	assert.Zero(t, b.take(11*second+50_000, second))
	assert.EqualValues(t, 1, b.take(12*second-1, second), "a short delay costs no rate")
	assert.Equal(t, []int64{0, second}, []int64{b.take(60*second, second), b.take(60*second, second)}, "idle time gives no burst")
}

func TestRaisedLimitAppliesAtOnce(t *testing.T) {
	var b bucket
	b.take(second, 3600*second)
	assert.EqualValues(t, second, b.take(2*second, second))
}

func TestDeniedMessagesGetSlotsOfTheirOwn(t *testing.T) {
	var b bucket
	var delays []int64
	for range 4 {
		delays = append(delays, b.takeOrQueue(10*second, second, false))
	}
	assert.Equal(t, []int64{0, second, 2 * second, 3 * second}, delays)
	assert.EqualValues(t, 3*second, b.takeOrQueue(11*second, second, false), "a new message takes no other's slot")
	assert.Zero(t, b.takeOrQueue(11*second, second, true))
	// After a pause, all that are left are due at once.
	assert.Equal(t, []int64{0, second, 2 * second}, []int64{b.takeOrQueue(99*second, second, true), b.takeOrQueue(99*second, second, true), b.takeOrQueue(99*second, second, true)})
}
