package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"time"
	"uuid"

	"github.com/ThreeDotsLabs/watermill"
	wmamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	wmsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
)

const (
	watermillTopic       = "outbox"
	watermillSubscribers = 20
	createInbox          = "CREATE TABLE inbox (id text PRIMARY KEY)"
	markInInbox          = "INSERT INTO inbox VALUES ($1) ON CONFLICT DO NOTHING"
)

var (
	watermillSchema = wmsql.DefaultPostgreSQLSchema{SubscribeBatchSize: 1000}
	nopLogger       = watermill.NopLogger{}
)

// plainWatermill is what a team would assemble from Watermill's own parts, tuned, with an inbox written by hand.
// It has no batch handlers, so it takes one transaction for each message in every mode.
type plainWatermill struct {
	*benchmarkRun
	pool    *sql.DB
	outbox  *wmsql.Subscriber
	closers []func() error
}

func openWatermill(t *benchmarkRun) stack {
	s := &plainWatermill{benchmarkRun: t, pool: t.plainPool().DB}
	t.db.MustExec(createInbox)
	s.outbox = must(wmsql.NewSubscriber(s.pool, wmsql.SubscriberConfig{
		SchemaAdapter: watermillSchema, OffsetsAdapter: wmsql.DefaultPostgreSQLOffsetsAdapter{},
		PollInterval: 10 * time.Millisecond, InitializeSchema: true,
	}, nopLogger))
	check(s.outbox.SubscribeInitialize(watermillTopic))
	return s
}

func (s *plainWatermill) inTx(ctx context.Context, work func(*sql.Tx) error) error {
	tx, err := s.pool.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback() // does nothing after a commit
	if err := work(tx); err != nil {
		return err
	}
	return tx.Commit()
}

func (s *plainWatermill) write(ctx context.Context, events []event) error {
	return s.inTx(ctx, func(tx *sql.Tx) error {
		if _, err := tx.ExecContext(ctx, updateSource, events[0].Account); err != nil {
			return err
		}
		messages := make([]*message.Message, len(events))
		for i, e := range events {
			messages[i] = message.NewMessage(uuid.NewV7().String(), must(json.Marshal(e)))
			messages[i].Metadata.Set("name", e.MessageType())
		}
		publisher := must(wmsql.NewPublisher(tx, wmsql.PublisherConfig{SchemaAdapter: watermillSchema}, nopLogger))
		return forwarder.NewPublisher(publisher, forwarder.PublisherConfig{ForwarderTopic: watermillTopic}).Publish(s.name, messages...)
	})
}

func (s *plainWatermill) start(relay bool, mode handling, observe func(event)) {
	config := wmamqp.NewDurablePubSubConfig(brokerServer().URL, wmamqp.GenerateQueueNameTopicName)
	config.Queue.Arguments = map[string]any{"x-queue-type": "classic"}
	config.Publish.ConfirmDelivery, config.Publish.ChannelPoolSize = true, 8
	config.Consume.Qos.PrefetchCount = 100
	if relay {
		publisher := must(wmamqp.NewPublisher(config, nopLogger))
		relay := must(forwarder.NewForwarder(s.outbox, publisher, nopLogger, forwarder.Config{ForwarderTopic: watermillTopic}))
		go func() { check(relay.Run(context.Background())) }()
		<-relay.Running()
		s.closers = append(s.closers, relay.Close, publisher.Close)
	}
	if mode == notHandled {
		return
	}
	subscriber, router := must(wmamqp.NewSubscriber(config, nopLogger)), must(message.NewRouter(message.RouterConfig{}, nopLogger))
	for i := range watermillSubscribers {
		router.AddConsumerHandler(fmt.Sprint(i), s.name, subscriber, func(m *message.Message) error { return s.handle(m, observe) })
	}
	go func() { check(router.Run(context.Background())) }()
	<-router.Running()
	s.closers = append(s.closers, router.Close)
}

func (s *plainWatermill) handle(m *message.Message, observe func(event)) error {
	var e event
	if err := json.Unmarshal(m.Payload, &e); err != nil {
		return err
	}
	return s.inTx(m.Context(), func(tx *sql.Tx) error {
		marked, err := tx.ExecContext(m.Context(), markInInbox, m.UUID)
		if err != nil || must(marked.RowsAffected()) == 0 {
			return err
		}
		observe(e)
		_, err = tx.ExecContext(m.Context(), updateAccount, e.amount(), e.Account)
		return err
	})
}

func (s *plainWatermill) stop() {
	for _, closer := range s.closers {
		check(closer())
	}
	s.closers = nil
}
