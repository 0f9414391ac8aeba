// Package tour walks through the Bookstore, and checks each step by reading back from the services.
package tour

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/examples/bookstore/internal/sandbox"
)

// tour stops at its first failure: once err is set, its helpers do nothing.
type tour struct {
	*sandbox.Sandbox
	ctx      context.Context
	out      io.Writer
	recorder *recorder
	// stranger sends Catalog's events as another producer would: late, twice or broken.
	stranger        *bus.Direct
	refundedOrderID string
	err             error
}

// Run takes the tour on the given servers, or on files where a URL is empty.
func Run(ctx context.Context, out io.Writer, databaseURL, brokerURL string) (err error) {
	t := &tour{ctx: ctx, out: out, recorder: &recorder{}}
	config := bus.Config{
		Logger:     slog.New(slog.NewJSONHandler(t.recorder, nil)),
		Middleware: []message.HandlerMiddleware{t.recorder.middleware},
	}
	if t.Sandbox, err = sandbox.Start(ctx, sandbox.Options{DatabaseURL: databaseURL, BrokerURL: brokerURL, Config: config, PaymentTimeout: time.Hour}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.Close()) }()

	config.Service = "tour"
	if t.stranger, err = bus.NewWithoutDB(t.Transport, config); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.stranger.Stop()) }()
	bus.Route[contracts.BookPriceChanged](t.stranger, contracts.CatalogExchange)
	bus.Route[contracts.BookRenamed](t.stranger, contracts.CatalogExchange)

	steps := listSteps(t.Broker != nil)
	for i, step := range steps {
		fmt.Fprintf(out, "%2d. %s\n", i+1, step.title)
		if step.take(t); t.err != nil {
			return fmt.Errorf("step %d: %w", i+1, t.err)
		}
		fmt.Fprintln(out)
	}
	fmt.Fprintf(out, "All %d steps held.\n", len(steps))
	return nil
}
