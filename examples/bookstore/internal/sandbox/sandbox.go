// Package sandbox runs all the services in one process, on databases and queues of their own that it
// removes afterwards.
package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/catalog"
	"github.com/millbus/millbus/examples/bookstore/internal/web"
	"github.com/millbus/millbus/examples/bookstore/inventory"
	"github.com/millbus/millbus/examples/bookstore/notifications"
	"github.com/millbus/millbus/examples/bookstore/ordering"
	"github.com/millbus/millbus/examples/bookstore/payments"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/dbqueue"
	"github.com/millbus/millbus/transport/local"
	"github.com/millbus/millbus/transport/rabbitmq"
)

// OneDatabase is the BrokerURL for a modular monolith, in which one database has every table and the queues.
const OneDatabase = "db"

// Options says where the sandbox runs. Without URLs it uses files in a temporary directory.
type Options struct {
	DatabaseURL string // a server on which to create databases
	BrokerURL   string // a RabbitMQ broker, a server on which to create a database for the queues, or OneDatabase
	Config      bus.Config
	// PaymentTimeout is Ordering's default if it is 0.
	PaymentTimeout time.Duration
}

// Sandbox is the running Bookstore.
type Sandbox struct {
	Transport transport.Transport
	// Broker is Transport, or nil under OneDatabase, where there is none to lose.
	Broker        *Broker
	Catalog       *catalog.Service
	Ordering      *ordering.Service
	Notifications *notifications.Service
	Inventory     *inventory.Service
	Payments      *payments.Service

	CatalogURL, OrderingURL, NotificationsURL, InventoryURL, PaymentsURL string

	// StopOrdering stops that service until StartOrdering.
	StopOrdering func() error

	options      Options
	name, dir    string
	databases    map[string]*sqlx.DB // by service
	replicaTable string
	cleanups     []func() error
}

// Start returns a sandbox whose services are ready.
func Start(ctx context.Context, options Options) (*Sandbox, error) {
	s := &Sandbox{options: options, databases: map[string]*sqlx.DB{}, name: "bookstore_" + strings.ToLower(rand.Text()[:10])}
	if err := s.start(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Sandbox) start(ctx context.Context) (err error) {
	if s.dir, err = os.MkdirTemp("", s.name); err != nil {
		return err
	}
	s.onClose(func() error { return os.RemoveAll(s.dir) })
	if s.options.BrokerURL == OneDatabase {
		err = s.openOneDatabase(ctx)
	} else {
		err = s.openSeparateDatabases(ctx)
	}
	if err != nil {
		return err
	}

	s.NotificationsURL, _, err = s.serve(ctx, func(config bus.Config) (_ web.Service, err error) {
		s.Notifications, err = notifications.New(s.Transport, config)
		return s.Notifications, err
	})
	if err != nil {
		return err
	}
	s.InventoryURL, _, err = s.serve(ctx, func(config bus.Config) (_ web.Service, err error) {
		s.Inventory, err = inventory.New(ctx, s.databases["inventory"], s.Transport, config)
		return s.Inventory, err
	})
	if err != nil {
		return err
	}
	s.PaymentsURL, _, err = s.serve(ctx, func(config bus.Config) (_ web.Service, err error) {
		s.Payments, err = payments.New(ctx, s.databases["payments"], s.Transport, config)
		return s.Payments, err
	})
	if err != nil {
		return err
	}
	if err := s.StartOrdering(ctx); err != nil {
		return err
	}
	s.CatalogURL, _, err = s.serve(ctx, func(config bus.Config) (_ web.Service, err error) {
		s.Catalog, err = catalog.New(ctx, s.databases["catalog"], s.Transport, config)
		return s.Catalog, err
	})
	return err
}

var servicesWithDatabase = []string{"catalog", "ordering", "inventory", "payments"}

func (s *Sandbox) openOneDatabase(ctx context.Context) error {
	db, err := s.createDatabase(ctx, s.options.DatabaseURL, "shop")
	if err != nil {
		return err
	}
	s.replicaTable, s.Transport = "ordering_books", dbqueue.New(dburl.Store(db))
	for _, service := range servicesWithDatabase {
		s.databases[service] = db
	}
	return nil
}

func (s *Sandbox) openSeparateDatabases(ctx context.Context) (err error) {
	switch url := s.options.BrokerURL; {
	case url == "":
		s.Broker = &Broker{inner: local.New(filepath.Join(s.dir, "queues.db"))}
	case dburl.IsSupported(url):
		db, err := s.createDatabase(ctx, url, "queues")
		if err != nil {
			return err
		}
		s.Broker = &Broker{inner: dbqueue.New(dburl.Store(db))}
	default:
		s.Broker = &Broker{inner: rabbitmq.New(url), prefix: s.name + "."}
		s.onClose(func() error { return s.Broker.deleteTopology(url) })
	}
	s.Transport, s.replicaTable = s.Broker, "books"
	for _, service := range servicesWithDatabase {
		if s.databases[service], err = s.createDatabase(ctx, s.options.DatabaseURL, service); err != nil {
			return err
		}
	}
	return nil
}

// StartOrdering starts that service again, on the database that it had.
func (s *Sandbox) StartOrdering(ctx context.Context) (err error) {
	s.OrderingURL, s.StopOrdering, err = s.serve(ctx, func(config bus.Config) (_ web.Service, err error) {
		settings := ordering.Settings{BooksTable: s.replicaTable, PaymentTimeout: cmp.Or(s.options.PaymentTimeout, ordering.DefaultPaymentTimeout)}
		s.Ordering, err = ordering.New(ctx, s.databases["ordering"], settings, s.Transport, config)
		return s.Ordering, err
	})
	return err
}

func (s *Sandbox) serve(ctx context.Context, build func(bus.Config) (web.Service, error)) (url string, stop func() error, err error) {
	server, err := web.Serve(ctx, "127.0.0.1:0", s.options.Config, build)
	if err != nil {
		return "", nil, err
	}
	stop = sync.OnceValue(server.Stop)
	s.onClose(stop)
	return server.URL, stop, nil
}

func (s *Sandbox) createDatabase(ctx context.Context, server, service string) (*sqlx.DB, error) {
	own := "sqlite:" + filepath.Join(s.dir, service+".db")
	if server != "" && !strings.HasPrefix(server, "sqlite:") {
		admin, err := dburl.Open(server)
		if err != nil {
			return nil, err
		}
		s.onClose(admin.Close)
		name := s.name + "_" + service
		if _, err := admin.ExecContext(ctx, "CREATE DATABASE "+name); err != nil {
			return nil, err
		}
		s.onClose(func() error {
			_, err := admin.Exec("DROP DATABASE " + name)
			return err
		})
		parsed, _ := url.Parse(server) // Open has checked it
		parsed.Path = "/" + name
		own = parsed.String()
	}
	db, err := dburl.Open(own)
	if err == nil {
		s.onClose(db.Close)
	}
	return db, err
}

func (s *Sandbox) onClose(cleanup func() error) { s.cleanups = append(s.cleanups, cleanup) }

// Close stops the services, and removes all that the sandbox made.
func (s *Sandbox) Close() error {
	var errs []error
	for _, cleanup := range slices.Backward(s.cleanups) {
		errs = append(errs, cleanup())
	}
	return errors.Join(errs...)
}
