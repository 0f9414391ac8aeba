package rabbitmq

import (
	"context"
	"slices"

	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

func (c *client) Send(ctx context.Context, messages []transport.Outgoing) []error {
	failAll := func(err error) []error { return slices.Repeat([]error{newUnavailableError(err)}, len(messages)) }
	if len(messages) == 0 {
		return nil
	}
	s, err := c.getSender(ctx)
	if err != nil {
		return failAll(err)
	}
	select {
	case s.slots <- struct{}{}:
	case <-ctx.Done():
		return failAll(ctx.Err())
	}
	// No context interrupts a blocked write, so the caller waits for the send and does not make it.
	done := make(chan []error, 1)
	started := c.startCall(func() {
		defer func() { <-s.slots }()
		done <- s.send(ctx, messages)
	})
	if !started {
		<-s.slots
		return failAll(errClosed)
	}
	select {
	case results := <-done:
		return results
	case <-ctx.Done():
		return failAll(ctx.Err())
	}
}

// startCall runs call in the background, unless the client is closed.
func (c *client) startCall(call func()) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.open.Err() != nil {
		return false
	}
	c.calls.Go(call)
	return true
}

func (c *client) getSender(ctx context.Context) (*sender, error) {
	select {
	case c.dialLock <- struct{}{}:
		defer func() { <-c.dialLock }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if c.open.Err() != nil {
		return nil, errClosed
	}
	s := c.sender.Load()
	if s == nil || s.IsClosed() {
		ctx, cancel := wake.MergeCancel(ctx, c.open)
		defer cancel()
		conn, err := c.dialer.dial(ctx, "sending")
		if err != nil {
			return nil, err
		}
		s = newSender(conn, c.topology)
		c.sender.Store(s)
	}
	return s, s.getAlarm()
}
