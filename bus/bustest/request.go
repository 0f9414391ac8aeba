package bustest

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/executor"
)

// answerTimeout is how long a reply may still take once the kit has settled.
const answerTimeout = 2 * time.Second

// ErrNoAnswer is returned by [Request] if its message is parked, as for a cooldown or a pause.
var ErrNoAnswer = errors.New("bustest: the kit has settled, and the request has no answer")

// Request sends a request to the first listener that has a handler for it, settles, and returns what the bus's Request would.
func Request[R any](k *Kit, msg any, options ...bus.PublishOption) (answer R, err error) {
	k.t.Helper()
	k.Settle()
	options = k.addTenant(options)
	for _, b := range k.attached() {
		if _, queues, _ := b.NewEnvelope(context.Background(), msg, options); len(queues) > 0 {
			decoded, err := k.awaitAnswer(func(ctx context.Context) (any, error) {
				return b.Request(ctx, queues[0], msg, options, executor.NewDecoder[R]())
			})
			answer, _ = decoded.(R)
			return answer, err
		}
	}
	k.check(fmt.Errorf("no bus that was started has a handler for %T", msg))
	return answer, nil
}

func (k *Kit) awaitAnswer(request func(context.Context) (any, error)) (answer any, err error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	sentCount, done := k.countSent(), make(chan struct{})
	go func() {
		defer close(done)
		defer cancel()
		answer, err = request(ctx)
	}()
	for k.countSent() == sentCount && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	k.Settle()
	timer := time.AfterFunc(answerTimeout, cancel)
	<-done
	if !timer.Stop() && errors.Is(err, context.Canceled) {
		return nil, ErrNoAnswer
	}
	return answer, err
}
