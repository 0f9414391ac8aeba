package main

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/internal/wake"
)

// rawDrivers is pgx and amqp091 doing the least that is correct, with one round trip for each statement. It has
// no headers, retries, leases, reconnection or dead letters.
type rawDrivers struct {
	*benchmarkRun
	pool      *pgxpool.Pool
	committed wake.Signal
	running   context.Context
	cancel    context.CancelFunc
	tasks     sync.WaitGroup
}

func openRawDrivers(t *benchmarkRun) stack {
	t.db.MustExec("CREATE TABLE outbox (seq bigserial PRIMARY KEY, id text NOT NULL, type text NOT NULL, body bytea NOT NULL)")
	t.db.MustExec(createInbox)
	b := &rawDrivers{benchmarkRun: t, pool: t.pgxPool(), committed: wake.New()}
	b.running, b.cancel = context.WithCancel(context.Background())
	return b
}

func (b *rawDrivers) write(ctx context.Context, events []event) error {
	defer b.committed.Set()
	return writeRaw(ctx, b.pool, events, func(tx pgx.Tx, e event) error {
		_, err := tx.Exec(ctx, "INSERT INTO outbox (id, type, body) VALUES ($1, $2, $3)", uuid.NewV7().String(), e.MessageType(), must(json.Marshal(e)))
		return err
	})
}

func writeRaw(ctx context.Context, pool *pgxpool.Pool, events []event, insert func(pgx.Tx, event) error) error {
	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, updateSource, events[0].Account)
		for i := 0; i < len(events) && err == nil; i++ {
			err = insert(tx, events[i])
		}
		return err
	})
}

func (b *rawDrivers) channel() *amqp.Channel {
	conn := must(amqp.Dial(brokerServer().URL))
	b.onClose(func() { check(conn.Close()) })
	return must(conn.Channel())
}

func (b *rawDrivers) start(relay bool, mode handling, observe func(event)) {
	if relay {
		// A second relay helps with a backlog, and only splits the batches of a steady flow.
		for range min(b.number("SELECT COUNT(*) FROM outbox")+1, 2) {
			ch := b.channel()
			b.tasks.Go(func() { b.relay(ch) })
		}
	}
	if mode == notHandled {
		return
	}
	workers, batchSize, prefetch := 16, 1, 256
	if mode != oneTransactionEach {
		workers, batchSize, prefetch = 4, 200, 1600
	}
	acks := &rawAcks{channel: b.channel(), every: uint64(prefetch / 4), done: map[uint64]bool{}}
	check(acks.channel.Qos(prefetch, 0, false))
	deliveries, ready := must(acks.channel.ConsumeWithContext(b.running, b.name, "", false, false, false, false, nil)), make(chan amqp.Delivery, prefetch)
	b.tasks.Go(func() {
		defer close(ready)
		for d := range deliveries {
			ready <- d
		}
	})
	for range workers {
		b.tasks.Go(func() {
			for first := range ready {
				batch := []amqp.Delivery{first}
				for more := true; more && len(batch) < batchSize; {
					select {
					case d, open := <-ready:
						if more = open; open {
							batch = append(batch, d)
						}
					default:
						more = false
					}
				}
				check(b.handle(mode, batch, observe))
				acks.add(batch)
			}
		})
	}
}

func (b *rawDrivers) relay(ch *amqp.Channel) {
	ctx := context.Background()
	check(ch.Confirm(false))
	returns := ch.NotifyReturn(make(chan amqp.Return, 1000))
	for full := true; b.running.Err() == nil && (full || b.committed.Wait(b.running, time.Second)); {
		check(pgx.BeginFunc(ctx, b.pool, func(tx pgx.Tx) error {
			var confirms []*amqp.DeferredConfirmation
			p := amqp.Publishing{DeliveryMode: amqp.Persistent}
			must(pgx.ForEachRow(must(tx.Query(ctx, "DELETE FROM outbox WHERE seq = ANY (ARRAY("+
				"SELECT seq FROM outbox ORDER BY seq LIMIT 1000 FOR UPDATE SKIP LOCKED)) RETURNING id, type, body")),
				[]any{&p.MessageId, &p.Type, &p.Body}, func() error {
					confirms = append(confirms, must(ch.PublishWithDeferredConfirm(b.name, "", true, false, p)))
					return nil
				}))
			full = len(confirms) == 1000
			if slices.ContainsFunc(confirms, func(c *amqp.DeferredConfirmation) bool { return !c.Wait() }) || len(returns) > 0 {
				return errors.New("a message was not taken")
			}
			return nil
		}))
	}
}

func (b *rawDrivers) handle(mode handling, batch []amqp.Delivery, observe func(event)) error {
	ctx := context.Background()
	byID, ids := make(map[string]event, len(batch)), make([]string, len(batch))
	for i, d := range batch {
		var e event
		check(json.Unmarshal(d.Body, &e))
		byID[d.MessageId], ids[i] = e, d.MessageId
	}
	return pgx.BeginFunc(ctx, b.pool, func(tx pgx.Tx) error {
		if len(ids) > 1 {
			slices.Sort(ids)
			ids = must(pgx.CollectRows(must(tx.Query(ctx, "INSERT INTO inbox SELECT unnest($1::text[]) ON CONFLICT DO NOTHING RETURNING id", ids)), pgx.RowTo[string]))
		} else if must(tx.Exec(ctx, markInInbox, ids[0])).RowsAffected() == 0 {
			return nil
		}
		events := make([]event, len(ids))
		for i, id := range ids {
			events[i] = byID[id]
		}
		return applyBatch(mode, events, updateAccount, observe, func(query string, args ...any) error {
			_, err := tx.Exec(ctx, query, args...)
			return err
		})
	})
}

// rawAcks sends one multiple ack for each long enough run of handled deliveries.
type rawAcks struct {
	channel *amqp.Channel
	every   uint64

	mu           sync.Mutex
	done         map[uint64]bool
	floor, acked uint64
}

func (a *rawAcks) add(batch []amqp.Delivery) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, d := range batch {
		a.done[d.DeliveryTag] = true
	}
	for a.done[a.floor+1] {
		a.floor++
		delete(a.done, a.floor)
	}
	if a.floor-a.acked >= a.every {
		a.acked = a.floor
		check(a.channel.Ack(a.floor, true))
	}
}

func (b *rawDrivers) stop() {
	b.cancel()
	b.tasks.Wait()
}
