package main

import (
	"context"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/brokerurl"
	"github.com/millbus/millbus/transport/dbqueue"
	"github.com/millbus/millbus/transport/rabbitmq"
)

// ownDatabase is the value of --broker for queues in the database of --db.
const ownDatabase = "db"

// newTransport returns the transport that --broker names, and by default the queues in --db.
func (a *app) newTransport(options ...rabbitmq.Option) (transport.Transport, error) {
	var s *store.Store[*sqlx.Tx]
	var err error
	switch {
	case a.brokerURL == "" || a.brokerURL == ownDatabase:
		s, err = a.openStore()
	case dburl.IsSupported(a.brokerURL):
		s, err = a.openStoreAt(a.brokerURL) // unlike brokerurl, this never changes the schema
	default:
		return brokerurl.New(a.brokerURL, options...), nil
	}
	return dbqueue.New(s), err
}

func (a *app) openClient() (transport.Client, error) {
	broker, err := a.newTransport()
	if err != nil {
		return nil, err
	}
	client, err := broker.Open("millbus", a.logger())
	if err == nil {
		a.closers = append(a.closers, client)
	}
	return client, err
}

// openBroker returns nil if there is no --broker, and the database has no queues.
func (a *app) openBroker(ctx context.Context) (transport.Client, error) {
	client, err := a.openClient()
	if err != nil || a.brokerURL != "" {
		return client, err
	}
	queues, err := client.(transport.QueueManager).ListQueues(ctx)
	if len(queues) == 0 {
		return nil, err
	}
	return client, nil
}
