// Package brokerurl picks a transport from a URL, for programs that choose theirs at run time. Importing
// it links RabbitMQ's driver and those of all three databases.
package brokerurl

import (
	"context"
	"errors"
	"strings"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/tablequeue"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/local"
	"github.com/millbus/millbus/transport/rabbitmq"
)

// New returns the transport for amqp://…, amqps://… or local:PATH. For postgres://…, mysql://… or sqlite:PATH it returns
// that of package dbqueue, on a pool of its own. The options apply to RabbitMQ.
func New(url string, options ...rabbitmq.Option) transport.Transport {
	if path, ok := strings.CutPrefix(url, "local:"); ok {
		return local.New(path)
	}
	if !dburl.IsSupported(url) {
		return rabbitmq.New(url, options...)
	}
	return tablequeue.New(tablequeue.Config{Scheme: tablequeue.DatabaseScheme, IsTransient: dburl.IsTransient, Open: func(ctx context.Context) (*sqldb.DB, func() error, error) {
		pool, err := dburl.Open(url)
		if err != nil {
			return nil, nil, err
		}
		db := sqldb.Unwrap(dburl.Store(pool)).DB
		if err := db.Prepare(ctx); err != nil {
			return nil, nil, errors.Join(err, pool.Close())
		}
		return db, pool.Close, nil
	}})
}
