package main

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"regexp"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/transaction"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/dburl"
	"github.com/millbus/millbus/store/postgres"
	"github.com/millbus/millbus/transport/dbqueue"
)

// millbus is Millbus through its public API, on its defaults.
type millbus[Tx any] struct {
	*benchmarkRun
	store *store.Store[Tx]
	exec  func(ctx context.Context, tx Tx, query string, args ...any) error
	begin func(context.Context) (Tx, error)
	bus   *bus.Bus[Tx]

	updateSource, updateAccount string
}

func openMillbus(t *benchmarkRun) stack {
	return openMillbusOn(t, t.warmed(must(dburl.Open(t.databaseURL))))
}

func openMillbusGroups(t *benchmarkRun) stack {
	t.groupCommit = true
	return openMillbus(t)
}

func openMillbusPlain(t *benchmarkRun) stack { return openMillbusOn(t, t.plainPool()) }

func openMillbusOn(t *benchmarkRun, db *sqlx.DB) stack {
	return (&millbus[*sqlx.Tx]{
		benchmarkRun: t, store: dburl.Store(db), exec: execSQL[*sqlx.Tx],
		begin: func(ctx context.Context) (*sqlx.Tx, error) { return db.BeginTxx(ctx, nil) },
	}).open()
}

func openMillbusSQL(t *benchmarkRun) stack {
	return (&millbus[*sql.Tx]{benchmarkRun: t, store: postgres.NewSQL(t.plainPool().DB), exec: execSQL[*sql.Tx]}).open()
}

func openMillbusPgx(t *benchmarkRun) stack {
	return (&millbus[pgx.Tx]{benchmarkRun: t, store: postgres.NewPgx(t.pgxPool()), exec: func(ctx context.Context, tx pgx.Tx, query string, args ...any) error {
		_, err := tx.Exec(ctx, query, args...)
		return err
	}}).open()
}

func execSQL[Tx sqlx.ExecerContext](ctx context.Context, tx Tx, query string, args ...any) error {
	_, err := tx.ExecContext(ctx, query, args...)
	return err
}

func (t *benchmarkRun) pgxPool() *pgxpool.Pool {
	config := must(pgxpool.ParseConfig(t.databaseURL))
	config.MaxConns = poolSize
	pool := must(pgxpool.NewWithConfig(context.Background(), config))
	t.onClose(pool.Close)
	warm(pool.Acquire, (*pgxpool.Conn).Release)
	return pool
}

func (m *millbus[Tx]) open() stack {
	placeholders := regexp.MustCompile(`\$\d`)
	m.updateSource = sqldb.Unwrap(m.store).SQL(placeholders.ReplaceAllString(updateSource, "?"))
	m.updateAccount = sqldb.Unwrap(m.store).SQL(placeholders.ReplaceAllString(updateAccount, "?"))
	m.start(false, notHandled, nil)
	return m
}

func (m *millbus[Tx]) write(ctx context.Context, events []event) error {
	return m.writeWith(ctx, events)
}

func (m *millbus[Tx]) writeWith(ctx context.Context, events []event, options ...bus.PublishOption) error {
	work := func(ctx context.Context, tx Tx) error {
		if err := m.exec(ctx, tx, m.updateSource, events[0].Account); err != nil {
			return err
		}
		return m.bus.Publish(ctx, tx, bus.Many(events), options...)
	}
	if !m.ownTx {
		return m.bus.InTx(ctx, work)
	}
	tx := must(m.begin(ctx))
	check(work(ctx, tx))
	return any(tx).(driver.Tx).Commit()
}

func (m *millbus[Tx]) start(relay bool, mode handling, observe func(event)) {
	m.stop()
	m.config.Service, m.config.Relay.Disabled = "bench", !relay
	broker := m.broker
	if m.queues == "database" {
		broker = dbqueue.New(m.store)
	}
	m.bus = must(bus.New(m.store, broker, m.config))
	bus.Route[event](m.bus, m.name)
	if mode != notHandled {
		m.listen(m.name, []string{m.name}, mode, observe)
		for i := range m.idleListenerCount {
			m.listen(fmt.Sprint(m.name, "_idle", i), nil, mode, observe)
		}
		for i := range m.extraQueueCount {
			m.listen(fmt.Sprint(m.name, "_extra", i), []string{m.name}, mode, observe)
		}
	}
	check(m.bus.Start(context.Background()))
}

func (m *millbus[Tx]) listen(queue string, exchanges []string, mode handling, observe func(event)) {
	l := m.bus.Listen(bus.Listener{Queue: queue, Bind: exchanges, Concurrency: m.concurrency, Ordered: m.keyOf != nil, GroupCommit: m.groupCommit})
	if mode == oneTransactionEach {
		bus.Handle(l, func(ctx context.Context, tx Tx, e event) error {
			observe(e)
			if m.onCommit != nil {
				transaction.FromContext(ctx, sqldb.Unwrap(m.store).DB).AfterCommit(func() { m.observeCommit(e) })
			}
			time.Sleep(m.handlerWait)
			return m.exec(ctx, tx, m.updateAccount, e.amount(), e.Account)
		})
		return
	}
	bus.HandleBatch(l, func(ctx context.Context, tx Tx, events []event) error {
		return applyBatch(mode, events, m.updateAccount, observe, func(query string, args ...any) error { return m.exec(ctx, tx, query, args...) })
	})
}

// applyBatch is the body of a batch handler, for Millbus and bare drivers alike.
func applyBatch(mode handling, events []event, updateOne string, observe func(event), exec func(string, ...any) error) error {
	ids, amounts := byAccount(events)
	for _, e := range events {
		observe(e)
		if mode != batchAsOneStatement {
			if err := exec(updateOne, e.amount(), e.Account); err != nil {
				return err
			}
		}
	}
	if mode == batchAsOneStatement {
		return exec(updateAccounts, ids, amounts)
	}
	return nil
}

func (m *millbus[Tx]) stop() {
	if m.bus != nil {
		check(m.bus.Stop())
	}
}
