package flow

import (
	"context"
	"fmt"
	"time"

	"github.com/millbus/millbus/internal/rows"
)

// maxKeyWait is how soon a waiting message is looked at again, and so how soon a deploy that changes the limit reaches it.
const maxKeyWait = 10 * time.Minute

// KeyWait is a message's position in the queue for its key's rate limit. The zero value is none.
type KeyWait struct {
	Rate Rate `json:"rate"`
	// Remaining is the time from its next wake-up to its slot.
	Remaining time.Duration `json:"remaining,omitempty"`
}

// TakeKeyToken takes a token of a key's rate limit, or returns how long the message should wait before the next call.
// It updates wait, which the message must keep.
func TakeKeyToken(ctx context.Context, buckets Buckets, rate Rate, key string, wait *KeyWait) (time.Duration, error) {
	hasSlot, delay := wait.Rate == rate, wait.Remaining
	if !hasSlot || delay == 0 {
		// Each rate has its own bucket, so that a changed limit does not queue behind the slots of the old one.
		err := buckets.update(ctx, rows.HashKey(fmt.Sprint(rate.getCost(1)), key), func(now int64, b *bucket) {
			const maxMicros = 100 * 365 * 24 * 3600e6 // within a Duration
			delay = time.Duration(min(b.takeOrQueue(now, rate.getCost(1), hasSlot), maxMicros)) * time.Microsecond
		})
		if err != nil {
			return 0, err
		}
	}
	*wait = KeyWait{}
	if delay > 0 {
		*wait = KeyWait{rate, max(delay-maxKeyWait, 0)}
	}
	return min(delay, maxKeyWait), nil
}
