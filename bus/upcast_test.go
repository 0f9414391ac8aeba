package bus_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/bus/bustest"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store/sqlite"
)

type (
	priceV1 struct{ Lira int }
	priceV2 struct{ Cents int }
	priceV3 struct{ Amount string }
)

func (priceV1) MessageType() string { return "Price" }
func (priceV2) MessageType() string { return "Price.V2" }
func (priceV3) MessageType() string { return "Price.V3" }

func addUpcasters(b bus.Any) {
	bus.Upcast(b, func(old *priceV2) (*priceV3, error) { return &priceV3{fmt.Sprint(old.Cents, " cents")}, nil })
	bus.Upcast(b, func(old priceV1) (priceV2, error) {
		if old.Lira < 0 {
			return priceV2{}, errors.New("negative price")
		}
		return priceV2{100 * old.Lira}, nil
	})
}

func TestUpcasterServesNewParkedAndDeadMessages(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	db := k.DB()
	newBus := func() (*bus.Bus[*sqlx.Tx], *bus.TxConsumer[*sqlx.Tx]) {
		b := testenv.Must(bus.New(sqlite.New(db), k, bus.Config{Service: "test", Logger: slog.New(slog.DiscardHandler)}))
		return b, b.Listen(bus.Listener{Queue: "prices", Retry: retry.Policy{retry.Is(errBoom).DeadLetter()}})
	}
	old, l := newBus()
	bus.Handle(l, func(_ context.Context, _ *sqlx.Tx, p priceV1) error {
		return map[int]error{1: errors.New("parked"), 2: errBoom}[p.Lira]
	})
	k.Start(old)
	k.Deliver(priceV1{1})
	k.Deliver(priceV1{2})
	require.NoError(t, old.Stop())

	b, l := newBus()
	addUpcasters(b)
	var amounts []string
	bus.Handle(l, func(_ context.Context, _ *sqlx.Tx, p priceV3) error {
		amounts = append(amounts, p.Amount)
		return map[string]error{"900 cents": errBoom}[p.Amount]
	})
	bus.OnDeadLetter(l, func(_ context.Context, _ *sqlx.Tx, p *priceV3, _ deadletter.Failure) error {
		amounts = append(amounts, "hook "+p.Amount)
		return nil
	})
	k.Start(b)
	k.Advance(time.Second)
	testenv.Must(l.DeadLetters().Replay(t.Context(), deadletter.Selection{All: true}))
	k.Settle()
	for _, msg := range []any{priceV2{3}, priceV3{"4"}, priceV1{9}, priceV1{-1}} {
		k.Deliver(msg)
	}
	assert.Equal(t, []string{"100 cents", "200 cents", "3 cents", "4", "900 cents", "hook 900 cents"}, amounts)
	assert.Len(t, testenv.Must(l.DeadLetters().List(t.Context(), deadletter.Selection{Error: "UpcastFailed"})), 1)
}

func TestHandlerOfAnEarlierVersionTakesPrecedence(t *testing.T) {
	t.Parallel()
	k := bustest.New(t)
	d := testenv.Must(bus.NewWithoutDB(k, bus.Config{Service: "test"}))
	addUpcasters(d)
	l, handled := d.Listen(bus.Listener{Queue: "prices"}), make(chan any, 1)
	bus.HandleNoTx(l, func(context.Context, priceV3) error { return errBoom })
	bus.HandleNoTx(l, func(_ context.Context, p priceV2) error {
		handled <- p
		return nil
	})
	k.Start(d)
	k.Deliver(priceV1{1})
	assert.Equal(t, priceV2{100}, testenv.Receive(t, handled))
}

func TestStartReportsErrorsInUpcasters(t *testing.T) {
	t.Parallel()
	d := testenv.Must(bus.NewWithoutDB(bustest.New(t), bus.Config{Service: "test"}))
	addUpcasters(d)
	bus.Upcast(d, func(priceV3) (priceV1, error) { return priceV1{}, nil })
	bus.Upcast(d, func(priceV1) (priceV3, error) { return priceV3{}, nil })
	bus.Upcast[struct{}, priceV3](d, nil)
	err := d.Start(t.Context())
	for _, expected := range []string{"makes a cycle", "already has an upcaster", "the upcaster is nil", "has no wire name"} {
		assert.ErrorContains(t, err, expected)
	}
}
