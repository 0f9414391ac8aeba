package testharness

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/retry"
)

// Markup is text that would run a script if a page did not escape it.
const Markup = `</pre><script>window.broken = 1</script><img src=x onerror="window.broken = 1">"'`

var errWait = errors.New("the warehouse is busy " + Markup)

// StartFailingService starts a service whose handler fails until it is fixed.
func StartFailingService(w *Fixture, l bus.Listener, changes ...func(*Settings)) (s *Service, listener *Listener, fixed *atomic.Bool) {
	s, listener, fixed = newFailingService(w, l, changes...)
	w.Start(s)
	return s, listener, fixed
}

// StartCompensatingService is [StartFailingService] with a dead-letter hook, which fails only for the key "hook fails".
func StartCompensatingService(w *Fixture) (s *Service, listener *Listener, fixed *atomic.Bool) {
	s, listener, fixed = newFailingService(w, bus.Listener{})
	listener.OnDeadLetter(func(_ context.Context, _ Tx, e Event, _ deadletter.Failure) error {
		if e.Key == "hook fails" {
			return errWait
		}
		return nil
	})
	w.Start(s)
	return s, listener, fixed
}

func newFailingService(w *Fixture, l bus.Listener, changes ...func(*Settings)) (s *Service, listener *Listener, fixed *atomic.Bool) {
	s, fixed = w.Service(changes...), &atomic.Bool{}
	bus.RouteToQueue[FollowUpEvent](s, w.Broker.Name("missing"))
	listener = w.Listen(s, l)
	listener.Handle(func(ctx context.Context, tx Tx, e Event) error {
		switch {
		case fixed.Load():
			return Record(ctx, tx, e)
		case e.Key == "waits":
			return errWait
		}
		return fmt.Errorf("no stock of %q %s", e.Key, e.Data)
	}, retry.Is(errWait).Cooldown(time.Hour), retry.Any().DeadLetter())
	return s, listener, fixed
}
