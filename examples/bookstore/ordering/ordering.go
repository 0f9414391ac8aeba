// Package ordering takes orders, prices them from its own copy of the catalog, and runs their checkout.
package ordering

import (
	"context"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/examples/bookstore/internal/money"
	"github.com/millbus/millbus/examples/bookstore/internal/schema"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/versioning"
)

// Service is the Ordering service.
type Service struct {
	*bus.Bus[*sqlx.Tx]
	CatalogEvents  *bus.TxConsumer[*sqlx.Tx]
	db             *sqlx.DB
	catalog        catalogReplica
	paymentTimeout time.Duration
}

// Settings are what differs between deployments.
type Settings struct {
	// BooksTable names the service's replica of the catalog.
	BooksTable string
	// PaymentTimeout counts from the reservation.
	PaymentTimeout time.Duration
}

// DefaultPaymentTimeout is that of the command line.
const DefaultPaymentTimeout = 30 * time.Second

// New creates the service's tables and wires its bus.
func New(ctx context.Context, db *sqlx.DB, settings Settings, broker transport.Transport, config bus.Config) (*Service, error) {
	config.Service, config.History = "ordering", 7*24*time.Hour
	store := dburl.Store(db)
	b, err := bus.New(store, broker, config)
	if err != nil {
		return nil, err
	}
	bus.Route[contracts.OrderPlaced](b, contracts.OrderingExchange)
	// Declared queues keep their commands until their service first runs.
	bus.RouteToQueue[contracts.ReserveStock](b, contracts.InventoryQueue, bus.DeclareQueues(contracts.InventoryQueue))
	bus.RouteToQueue[contracts.ReleaseStock](b, contracts.InventoryQueue)
	bus.RouteToQueue[contracts.GetAvailability](b, contracts.InventoryQueriesQueue, bus.DeclareQueues(contracts.InventoryQueriesQueue))
	bus.RouteToQueue[contracts.ChargeCard](b, contracts.PaymentsQueue, bus.DeclareQueues(contracts.PaymentsQueue))
	bus.RouteToQueue[contracts.RefundPayment](b, contracts.PaymentsQueue)
	bus.RouteToQueue[startCheckout](b, contracts.CheckoutQueue)
	bus.RouteToQueue[buildSalesReport](b, contracts.CheckoutQueue)

	l := b.Listen(bus.Listener{
		Queue:      "ordering.catalog-events",
		Bind:       []string{contracts.CatalogExchange},
		DeadLetter: "ordering.dead-letter",
		Ordered:    true, // so that a price change cannot overtake the event that adds its book
		Retry: retry.Policy{
			retry.If(dburl.IsTransient).Cooldown(200*time.Millisecond, time.Second, 5*time.Second),
			retry.Is(ErrBookNotReplicated).DeadLetter(),
			retry.Is(ErrOtherCurrency).DeadLetter(),
			retry.Is(ErrIncomplete).DeadLetter(),
			retry.Is(money.ErrBadPrice).DeadLetter(),
			retry.Is(versioning.ErrBadVersion).DeadLetter(),
		},
	})
	booksTable := settings.BooksTable
	catalog := newCatalogReplica(store, booksTable)
	bus.Handle(l, catalog.added)
	bus.Handle(l, catalog.priceChanged)
	bus.Handle(l, catalog.renamed)

	s := &Service{b, l, db, catalog, settings.PaymentTimeout}
	checkouts := b.Listen(bus.Listener{Queue: contracts.CheckoutQueue})
	s.defineCheckout(checkouts)
	s.scheduleSalesReport(checkouts)

	return s, schema.Create(ctx, db, []string{booksTable + booksColumns, ordersTable, orderLinesTable, orderStatusesTable}, booksTable,
		"INSERT INTO "+booksTable+" (isbn, title, price, currency, price_version, title_version) VALUES (:isbn, :title, :price, 'TRY', 1, 1)")
}
