package bus_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

// slowTopology is a real transport that takes longer to declare queues than Start waits for a silent broker.
type slowTopology struct {
	transport.Transport
	transport.Client
}

func (s slowTopology) Open(name string, log *slog.Logger) (_ transport.Client, err error) {
	s.Client, err = s.Transport.Open(name, log)
	return s, err
}

func (s slowTopology) Prepare(ctx context.Context, topology transport.Topology) error {
	if !wake.Sleep(ctx, 5500*time.Millisecond) {
		return ctx.Err()
	}
	return s.Client.Prepare(ctx, topology)
}

func TestStartWaitsForABrokerThatDeclaresQueuesSlowly(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		w.Consumer(bus.Listener{}, testharness.Record, func(s *testharness.Settings) { s.Transport = slowTopology{Transport: s.Transport} })
		assert.NotContains(t, w.Logs.String(), "starting without the broker")
		w.Send("a")
		w.WaitForProcessedKeys("a")
	}, testenv.Classic)
}
