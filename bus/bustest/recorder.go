package bustest

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/reply"
	"github.com/millbus/millbus/internal/testhook"
	"github.com/millbus/millbus/transport"
)

// recorder is the side of a kit that its buses see.
type recorder struct {
	inner transport.Transport
	clock *clock

	mu    sync.Mutex
	buses []testhook.Bus
	sent  []transport.Outgoing
}

// Open implements [transport.Transport].
func (r *recorder) Open(name string, log *slog.Logger) (transport.Client, error) {
	inner, err := r.inner.Open(name, log)
	if err != nil {
		return nil, err
	}
	return client{inner, inner.(transport.Browser), inner.(transport.TemporaryQueueRemover), r.clock, r}, nil
}

func (r *recorder) attached() []testhook.Bus {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.buses)
}

func (r *recorder) countSent() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.sent)
}

// sentAs leaves out dead letters, and the copies of a type that has several routes.
func (r *recorder) sentAs(name string) (envelopes []contracts.Envelope) {
	r.mu.Lock()
	defer r.mu.Unlock()
	first := map[string]transport.Destination{} // by id
	for _, m := range r.sent {
		if m.IsDeadLetter() || m.Type() != name {
			continue
		}
		if to, seen := first[m.ID]; !seen || to.Equal(m.To) {
			first[m.ID], envelopes = m.To, append(envelopes, m.Envelope)
		}
	}
	return envelopes
}

// client implements [testhook.Kit].
type client struct {
	transport.Client
	transport.Browser
	transport.TemporaryQueueRemover
	*clock
	recorder *recorder
}

func (c client) Send(ctx context.Context, messages []transport.Outgoing) []error {
	messages = slices.Clone(messages)
	for i := range messages {
		if !reply.IsRequest(messages[i].Envelope) || messages[i].IsDeadLetter() { // a request would wait for its deadline
			messages[i].To.AllowNoSubscriber = true
		}
	}
	results := c.Client.Send(ctx, messages)
	if cmp.Or(results...) == nil {
		c.change(func(r *recorder) { r.sent = append(r.sent, messages...) })
	}
	return results
}

func (c client) Attach(b testhook.Bus) { c.change(func(r *recorder) { r.buses = append(r.buses, b) }) }

func (c client) change(apply func(*recorder)) {
	c.recorder.mu.Lock()
	defer c.recorder.mu.Unlock()
	apply(c.recorder)
}
