package bus_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/transport"
)

// stubTransport lets a test see and answer each Send, and stands for no server.
type stubTransport struct {
	transport.Client
	send func(context.Context)
}

func (s stubTransport) Open(string, *slog.Logger) (transport.Client, error) { return s, nil }
func (stubTransport) Scheme() string                                        { return "stub" }
func (stubTransport) Close() error                                          { return nil }

func (s stubTransport) Send(ctx context.Context, messages []transport.Outgoing) []error {
	s.send(ctx)
	return make([]error, len(messages))
}

func TestDirectPublishHasOneTimeoutForAllOfItsSends(t *testing.T) {
	var deadlines []time.Time
	d := testenv.Must(bus.NewWithoutDB(stubTransport{send: func(ctx context.Context) {
		deadline, _ := ctx.Deadline()
		deadlines = append(deadlines, deadline)
	}}, bus.Config{Service: "test"}))
	defer d.Stop()
	bus.Route[testharness.Event](d, "events")
	require.NoError(t, d.Publish(t.Context(), bus.Many(make([]testharness.Event, 2)), bus.WithKey("one send each")))
	require.Len(t, deadlines, 2)
	assert.Equal(t, deadlines[0], deadlines[1])
}
