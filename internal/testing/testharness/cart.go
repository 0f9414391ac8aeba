package testharness

import (
	"context"
	"encoding/json"
	"time"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/saga"
)

// Cart is the state of the saga that tests use.
type Cart struct{ Items []string }

// The messages of that saga.
type (
	// OpenCart starts an instance, and sets the timeout "expiry" if ExpiresIn is not 0.
	OpenCart struct {
		Cart      string
		ExpiresIn time.Duration
	}
	// AddItem appends an item. "close" completes the instance, "keep" cancels its timeout, and "extend" replaces that.
	AddItem struct{ Cart, Item, Key string }
	// CartExpired appends "expired".
	CartExpired struct{}
)

func (OpenCart) MessageType() string    { return "Test.OpenCart" }
func (AddItem) MessageType() string     { return "Test.AddItem" }
func (CartExpired) MessageType() string { return "Test.CartExpired" }
func (m AddItem) MessageKey() string    { return m.Key }

// CartService is a replica with the saga "cart", which is not started yet.
type CartService struct {
	*bus.Bus[Tx]
	Saga     *saga.Saga[Cart, Tx]
	Listener *bus.TxConsumer[Tx]
	// BeforeAdd, if set, runs first in AddItem's handler.
	BeforeAdd func(context.Context, Tx, AddItem) error
}

// NewCartService defines the saga on b.
func (w *Fixture) NewCartService(b *bus.Bus[Tx], l bus.Listener, options ...saga.Option) *CartService {
	bus.Route[OpenCart](b, w.Exchange)
	bus.Route[AddItem](b, w.Exchange)
	s := &CartService{Bus: b, Listener: b.Listen(w.Listener(l))}
	s.Saga = saga.New[Cart](s.Listener, "cart", options...)
	s.Saga.StartOn(func(m OpenCart) string { return m.Cart }, func(_ context.Context, _ Tx, cart *saga.Instance[Cart], m OpenCart) error {
		cart.State.Items = append(cart.State.Items, "open")
		if m.ExpiresIn != 0 {
			cart.SetTimeout("expiry", m.ExpiresIn, CartExpired{})
		}
		return nil
	})
	s.Saga.On(func(m AddItem) string { return m.Cart }, s.addItem)
	s.Saga.OnTimeout(func(_ context.Context, _ Tx, cart *saga.Instance[Cart], _ CartExpired) error {
		cart.State.Items = append(cart.State.Items, "expired")
		return nil
	})
	return s
}

func (s *CartService) addItem(ctx context.Context, tx Tx, cart *saga.Instance[Cart], m AddItem) error {
	cart.State.Items = append(cart.State.Items, m.Item)
	switch m.Item {
	case "close":
		cart.Complete()
	case "keep":
		cart.CancelTimeout("expiry")
	case "extend":
		cart.SetTimeout("expiry", time.Hour, CartExpired{})
	}
	if s.BeforeAdd == nil {
		return nil
	}
	return s.BeforeAdd(ctx, tx, m)
}

// ReadItems returns a function for [testenv.WaitUntilEqual] that reads the items of the first instance with an id and a tenant.
func (s *CartService) ReadItems(id, tenant string) func() []string {
	return func() []string {
		var cart Cart
		if instances, _ := s.Admin().ListSagaInstances(context.Background(), admin.SagaFilter{ID: id, Tenant: tenant}); len(instances) > 0 {
			_ = json.Unmarshal(instances[0].State, &cart) // it is empty before the start
		}
		return cart.Items
	}
}

// StartOperatedService starts a service with the yearly schedule "report", and the instances "running" of the tenant Markup, which has a timeout
// and the item Markup, "waiting", which has a parked message, and "closed".
func StartOperatedService(w *Fixture) *CartService {
	s := w.NewCartService(w.NewBus(SetMultiTenant), bus.Listener{Ordered: true})
	bus.Handle(s.Listener, Record)
	s.Schedule(bus.Schedule{Name: "report", Cron: "@yearly"}, func(time.Time) Event { return Event{Key: "report"} })
	w.Start(s)
	ctx, inOrder := w.t.Context(), bus.WithKey("all")
	Commit(bus.WithTenant(ctx, Markup), w.t, s.Bus, bus.Messages{OpenCart{"running", time.Hour}, AddItem{Cart: "running", Item: Markup}}, inOrder)
	Commit(ctx, w.t, s.Bus, bus.Messages{AddItem{Cart: "waiting"}, OpenCart{Cart: "closed"}, AddItem{Cart: "closed", Item: "close"}}, inOrder)
	testenv.WaitUntilEqual(w.t, 4, w.Counted("handled"))
	return s
}
