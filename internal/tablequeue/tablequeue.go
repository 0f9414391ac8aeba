// Package tablequeue is a broker in four tables: queues, exchanges, bindings and messages. A consumer leases rows, and
// deletes them when they are acked. The transports dbqueue and local are this package on different databases.
package tablequeue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/sync/semaphore"

	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/produce"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// DatabaseScheme is the scheme of dbqueue.
const DatabaseScheme = "dbqueue"

// Config says where the tables are.
type Config struct {
	Scheme string
	// Open returns the database with its tables. closeDB may be nil.
	Open func(context.Context) (_ *sqldb.DB, closeDB func() error, _ error)
	// IsTransient tells an outage from a configuration error.
	IsTransient func(error) bool
	// DB is what Open will return, if a bus may have transactions on it.
	DB *sqldb.DB
	// MaxPollInterval is how soon an idle process notices a message that nothing announced. Default 1 s.
	MaxPollInterval time.Duration
	// IsLocalFile is set for the local transport's tables. They have no column for a message's key, so an ordered queue
	// is one key, and none for a queue's last listener.
	IsLocalFile bool
	// Err is a configuration error.
	Err error
}

// broker has its database open while any client or source uses it.
type broker struct {
	config Config
	waker  *waker

	lock      *semaphore.Weighted
	userCount int
	db        *sqldb.DB
	close     func() error
}

// New does no I/O.
func New(config Config) transport.Transport {
	config.MaxPollInterval = cmp.Or(config.MaxPollInterval, time.Second)
	return &broker{config: config, waker: newWaker(config), lock: semaphore.NewWeighted(1)}
}

func (b *broker) Open(_ string, log *slog.Logger) (transport.Client, error) {
	if b.config.Err != nil {
		return nil, b.config.Err
	}
	c := &client{broker: b, log: log, lock: semaphore.NewWeighted(1)}
	if b.config.IsLocalFile {
		return c, nil
	}
	return manager{c}, nil
}

func (b *broker) acquire(ctx context.Context) (*sqldb.DB, error) {
	if err := b.lock.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer b.lock.Release(1)
	if b.userCount == 0 {
		db, closeDB, err := b.config.Open(ctx)
		if err != nil {
			return nil, err
		}
		stopWaker := b.waker.start(db)
		b.db, b.close = db, func() error {
			stopWaker()
			if closeDB == nil {
				return nil
			}
			return closeDB()
		}
	}
	b.userCount++
	return b.db, nil
}

func (b *broker) release() error {
	_ = b.lock.Acquire(context.Background(), 1) // fails only if its context ends
	defer b.lock.Release(1)
	b.userCount--
	if b.userCount > 0 {
		return nil
	}
	return b.close()
}

type client struct {
	broker *broker
	log    *slog.Logger

	lock     *semaphore.Weighted
	db       *sqldb.DB
	isClosed bool
}

func (c *client) getDatabase(ctx context.Context) (_ *sqldb.DB, err error) {
	if err := c.lock.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer c.lock.Release(1)
	if c.isClosed {
		return nil, errors.New("the client is closed")
	}
	if c.db == nil {
		c.db, err = c.broker.acquire(ctx)
	}
	return c.db, err
}

func (c *client) Close() error {
	_ = c.lock.Acquire(context.Background(), 1) // fails only if its context ends
	defer c.lock.Release(1)
	wasOpen := c.db != nil
	c.db, c.isClosed = nil, true
	c.broker.waker.removeListeners(c)
	if !wasOpen {
		return nil
	}
	return c.broker.release()
}

func (c *client) Scheme() string { return c.broker.config.Scheme }

func (c *client) Ping(ctx context.Context) error {
	db, err := c.getDatabase(ctx)
	if err != nil {
		return err
	}
	return db.Ping(ctx)
}

func (c *client) Publish(exchange string, messages ...*message.Message) error {
	return produce.Publish(c, exchange, messages)
}

func (c *client) Subscriber(queue transport.Queue) transport.Subscriber {
	c.broker.waker.addListener(c, queue.Name, queue.DeadLetter)
	return consume.NewSubscriber(c, queue, c.log)
}

func (c *client) Depth(ctx context.Context, queue string) (int, error) {
	table, err := c.getQueueTable(ctx, queue, isAvailable)
	if err != nil {
		return 0, err
	}
	return table.Depth(ctx)
}

// Unsettled is Depth with the messages that are delivered, for bustest.
func (c *client) Unsettled(ctx context.Context, queue string) (int, error) {
	table, err := c.getQueueTable(ctx, queue, "TRUE")
	if err != nil {
		return 0, err
	}
	return table.Depth(ctx)
}

func (c *client) Browse(ctx context.Context, queue string, visit transport.Visitor) (int, error) {
	table, err := c.getQueueTable(ctx, queue, isAvailable)
	if err != nil {
		return 0, err
	}
	return 0, table.Browse(ctx, visit)
}

func (c *client) getQueueTable(ctx context.Context, queue, condition string) (rows.QueueTable, error) {
	db, err := c.getDatabase(ctx)
	if err != nil {
		return rows.QueueTable{}, err
	}
	found, err := findRoute(ctx, db, db.Read, transport.Destination{Queue: queue})
	if err == nil && len(found.queues) == 0 {
		err = fmt.Errorf("%w: queue %q does not exist", transport.ErrRefused, queue)
	}
	return rows.QueueTable{DB: db, Table: "{messages}", Where: "queue = ? AND " + condition, Args: []any{queue}}, err
}
