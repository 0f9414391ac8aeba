// Package testharness builds buses for tests. It hides the transaction type, so that one suite runs on every store.
package testharness

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"net/http"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/inbox"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/store/postgres"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/dbqueue"
	"github.com/millbus/millbus/versioning"
)

// Event is the contract that tests send.
type Event struct {
	Key  string `json:"key"`
	Data string `json:"data,omitempty"`
}

// EventType is Event's wire name.
const EventType = "Test.Event"

func (Event) MessageType() string { return EventType }

// MessageKey returns what stands between the first two "@" of a Key such as "plain@book-7@12".
func (e Event) MessageKey() string {
	_, rest, _ := strings.Cut(e.Key, "@")
	key, _, _ := strings.Cut(rest, "@")
	return key
}

// FollowUpEvent is what handlers publish onward.
type FollowUpEvent struct {
	Key string `json:"key"`
}

func (FollowUpEvent) MessageType() string { return "Test.Echo" }

// Tx is a transaction of any type.
type Tx struct {
	Commit, Rollback func() error

	raw     any
	querier sqldb.Querier
	db      *sqldb.DB
}

// Exec runs a statement whose placeholders are question marks.
func (tx Tx) Exec(ctx context.Context, query string, args ...any) error {
	_, err := tx.querier.Exec(ctx, tx.db.SQL(query), args...)
	return err
}

// Number returns the one number that a query selects.
func (tx Tx) Number(ctx context.Context, query string, args ...any) (n int, err error) {
	err = tx.querier.Query(ctx, sqldb.Into(&n), tx.db.SQL(query), args...)
	return n, err
}

// Work is the body of a transaction.
type Work func(context.Context, Tx) error

// Service is a bus with a pool of its own.
type Service struct {
	Bus
	DB *sqldb.DB

	Publish      func(ctx context.Context, tx Tx, msg any, options ...bus.PublishOption) error
	Cancel       func(ctx context.Context, tx Tx, id string) (bool, error)
	InTx, Finish func(context.Context, Work) error
	// Begin opens a transaction as a user would, without Millbus.
	Begin func(context.Context) (Tx, error)
	Field func(versioning.Columns) Field
	// InUse returns how many of the pool's connections are taken.
	InUse     func() int
	ClosePool func()

	listen        func(bus.Listener) *Listener
	newAdaptedBus func() (*bus.Bus[Tx], error)
	schedule      func(bus.Schedule, func(time.Time) any)
}

// Bus is the part of a bus that does not name its transaction type.
type Bus interface {
	bus.Any
	Start(context.Context) error
	Stop() error
	Outbox() *outbox.Outbox
	Admin() *admin.Service
	Health(context.Context) bus.Health
	Readiness() http.Handler
	Liveness() http.Handler
	Topology() (transport.Topology, error)
	RelayOnce(context.Context) (int, error)
}

// Listener is a listener on a [Service].
type Listener struct {
	*bus.Consumer
	Inbox          *inbox.Inbox
	Handle         func(func(context.Context, Tx, Event) error, ...retry.Rule)
	OnDeadLetter   func(func(context.Context, Tx, Event, deadletter.Failure) error)
	HandleFollowUp func(func(context.Context, Tx, FollowUpEvent) error)
	HandleBatch    func(func(context.Context, Tx, []Event) error, ...retry.Rule)
}

// Field is a versioned field.
type Field struct {
	Apply, Upsert func(ctx context.Context, tx Tx, key versioning.Key, version int64, values ...any) (versioning.Result, error)
}

// Settings describe a service.
type Settings struct {
	bus.Config
	Store        testenv.Store
	DatabaseURL  string
	StoreOptions []store.Option
	PoolSize     int
	Transport    transport.Transport
	// HasOwnQueues replaces Transport with dbqueue on the service's store.
	HasOwnQueues bool
}

// NewService returns a service with no routes and no listeners.
func NewService(s Settings) (*Service, error) {
	if s.Store == testenv.PostgresPgx {
		config := testenv.Must(pgxpool.ParseConfig(s.DatabaseURL))
		config.MaxConns = int32(s.PoolSize)
		pool := testenv.Must(pgxpool.NewWithConfig(context.Background(), config))
		service, err := build(postgres.NewPgx(pool, s.StoreOptions...), s, pool.Begin)
		service.InUse = func() int { return int(pool.Stat().AcquiredConns()) }
		service.ClosePool = pool.Close
		return service, err
	}
	open := dburl.Open
	switch s.Store {
	case testenv.PostgresSQL:
		open = func(url string) (*sqlx.DB, error) { return sqlx.Open("pgx", url) }
	case testenv.MySQLPlain:
		s.DatabaseURL += "?interpolateParams=false&clientFoundRows=true&parseTime=true"
	default:
	}
	db := testenv.Must(open(s.DatabaseURL))
	db.SetMaxOpenConns(s.PoolSize)
	db.SetMaxIdleConns(s.PoolSize)
	var service *Service
	var err error
	if s.Store == testenv.PostgresSQL {
		service, err = build(postgres.NewSQL(db.DB, s.StoreOptions...), s, func(ctx context.Context) (*sql.Tx, error) { return db.BeginTx(ctx, nil) })
	} else {
		service, err = build(dburl.Store(db, s.StoreOptions...), s, func(ctx context.Context) (*sqlx.Tx, error) { return db.BeginTxx(ctx, nil) })
	}
	service.InUse = func() int { return db.Stats().InUse }
	service.ClosePool = func() { _ = db.Close() }
	return service, err
}

func build[T any](s *store.Store[T], settings Settings, begin func(context.Context) (T, error)) (*Service, error) {
	if settings.HasOwnQueues {
		settings.Transport = dbqueue.New(s)
	}
	b, err := bus.New(s, settings.Transport, settings.Config)
	inner := sqldb.Unwrap(s)
	eraseTx := func(raw T) Tx {
		tx := Tx{raw: raw, db: inner.DB}
		tx.querier, _ = inner.Querier(raw)
		switch raw := tx.raw.(type) {
		case pgx.Tx:
			tx.Commit = func() error { return raw.Commit(context.Background()) }
			tx.Rollback = func() error { return raw.Rollback(context.Background()) }
		case driver.Tx:
			tx.Commit, tx.Rollback = raw.Commit, raw.Rollback
		}
		return tx
	}
	restoreTx := func(tx Tx) T {
		raw, _ := tx.raw.(T)
		return raw
	}
	eraseRunner := func(run func(context.Context, func(context.Context, T) error) error) func(context.Context, Work) error {
		return func(ctx context.Context, work Work) error {
			return run(ctx, func(ctx context.Context, tx T) error { return work(ctx, eraseTx(tx)) })
		}
	}
	return &Service{
		Bus: b, DB: inner.DB, InTx: eraseRunner(b.InTx), Finish: eraseRunner(b.Finish),
		Publish: func(ctx context.Context, tx Tx, msg any, options ...bus.PublishOption) error {
			return b.Publish(ctx, restoreTx(tx), msg, options...)
		},
		Cancel: func(ctx context.Context, tx Tx, id string) (bool, error) { return b.Cancel(ctx, restoreTx(tx), id) },
		Begin: func(ctx context.Context) (Tx, error) {
			tx, err := begin(ctx)
			if err != nil {
				return Tx{}, err
			}
			return eraseTx(tx), nil
		},
		Field: func(columns versioning.Columns) Field {
			f := versioning.New(s, columns)
			return Field{
				Apply: func(ctx context.Context, tx Tx, key versioning.Key, version int64, values ...any) (versioning.Result, error) {
					return f.Apply(ctx, restoreTx(tx), key, version, values...)
				},
				Upsert: func(ctx context.Context, tx Tx, key versioning.Key, version int64, values ...any) (versioning.Result, error) {
					return f.Upsert(ctx, restoreTx(tx), key, version, values...)
				},
			}
		},
		schedule: func(s bus.Schedule, build func(time.Time) any) { b.Schedule(s, build) },
		newAdaptedBus: func() (*bus.Bus[Tx], error) {
			wrap := func(ctx context.Context, raw T) (context.Context, Tx, error) { return ctx, eraseTx(raw), nil }
			return bus.New(store.Adapt(s, store.Adapter[Tx, T]{Wrap: wrap, Unwrap: restoreTx}), settings.Transport, settings.Config)
		},
		listen: func(config bus.Listener) *Listener {
			l := b.Listen(config)
			return &Listener{
				Consumer: l.Consumer, Inbox: l.Inbox(),
				Handle: func(handle func(context.Context, Tx, Event) error, rules ...retry.Rule) {
					bus.Handle(l, eraseHandler(eraseTx, handle), rules...)
				},
				OnDeadLetter: func(hook func(context.Context, Tx, Event, deadletter.Failure) error) {
					bus.OnDeadLetter(l, func(ctx context.Context, tx T, e Event, f deadletter.Failure) error {
						return hook(ctx, eraseTx(tx), e, f)
					})
				},
				HandleFollowUp: func(handle func(context.Context, Tx, FollowUpEvent) error) {
					bus.Handle(l, eraseHandler(eraseTx, handle))
				},
				HandleBatch: func(handle func(context.Context, Tx, []Event) error, rules ...retry.Rule) {
					bus.HandleBatch(l, eraseHandler(eraseTx, handle), rules...)
				},
			}
		},
	}, err
}

func eraseHandler[T, M any](eraseTx func(T) Tx, handle func(context.Context, Tx, M) error) func(context.Context, T, M) error {
	return func(ctx context.Context, tx T, msg M) error { return handle(ctx, eraseTx(tx), msg) }
}
