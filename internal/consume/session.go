package consume

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/internal/wake"
)

// flushTimeout is how long the last acks may take. Those that miss it are redelivered as duplicates.
const flushTimeout = time.Second

// serve delivers a source's messages while taking lasts, and settles them while ctx does. It returns
// early, with the cause, if the source is lost, and after a suspension once all of them are settled.
func (s *Subscriber) serve(ctx, taking context.Context, source Source, out chan<- *message.Message, intakeDone func()) error {
	settling, flush := context.WithCancel(context.WithoutCancel(ctx))
	ctx, end := context.WithCancel(ctx)
	defer end()
	receiving, stopReceiving := context.WithCancel(taking)
	defer stopReceiving()

	handingOut, stopHandingOut := wake.WithGracePeriod(taking, IntakeStopTimeout)
	defer stopHandingOut()
	defer context.AfterFunc(ctx, stopHandingOut)()

	batcher := newAckBatcher(source, s.queue.Prefetch)
	settled := make(chan error, 1)
	go func() {
		settled <- batcher.run(settling, func() {
			stopHandingOut()
			stopReceiving()
		})
	}()

	var watchers sync.WaitGroup
	var deliveredCount atomic.Int64
	lost := source.Receive(receiving, func(d Delivery) {
		if handingOut.Err() != nil {
			return // an earlier delivery may have been skipped, so this one would be out of order
		}
		acknowledger := &Acknowledger{Session: ctx, Redelivered: d.Redelivered, RequeueLimited: d.RequeueLimited, message: d.Message, batcher: batcher, tag: d.Tag}
		d.Message.SetContext(context.WithValue(ctx, acknowledgerKey{}, acknowledger))
		if !s.byAcknowledger {
			watchers.Go(acknowledger.newAckWatcher())
		}
		select {
		case out <- d.Message:
			deliveredCount.Add(1)
		case <-handingOut.Done():
		}
	})
	if taking.Err() != nil {
		intakeDone()
		var allSettled <-chan struct{}
		if s.taking.Err() == nil {
			allSettled = batcher.notifyAfter(int(deliveredCount.Load()))
		}
		select {
		case <-allSettled:
		case <-ctx.Done():
		}
	}

	end()
	closeSource := sync.OnceFunc(source.Close)
	defer closeSource()
	defer time.AfterFunc(flushTimeout, closeSource).Stop()
	watchers.Wait()
	flush()
	return cmp.Or(<-settled, lost)
}
