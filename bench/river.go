package main

import (
	"context"
	"log/slog"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
)

// riverStack is River, with each job completed in its handler's transaction.
type riverStack struct {
	river.WorkerDefaults[event]
	*benchmarkRun
	pool     *pgxpool.Pool
	inserter *river.Client[pgx.Tx]
	worker   *river.Client[pgx.Tx]
	observe  func(event)
}

func (event) Kind() string { return "event" }

func openRiver(t *benchmarkRun) stack {
	r := &riverStack{benchmarkRun: t, pool: t.pgxPool()}
	must(must(rivermigrate.New(riverpgxv5.New(r.pool), &rivermigrate.Config{Logger: slog.New(slog.DiscardHandler)})).Migrate(context.Background(), rivermigrate.DirectionUp, nil))
	r.inserter = must(river.NewClient(riverpgxv5.New(r.pool), &river.Config{FetchCooldown: *riverCooldown}))
	return r
}

func (r *riverStack) write(ctx context.Context, events []event) error {
	return pgx.BeginFunc(ctx, r.pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, updateSource, events[0].Account); err != nil {
			return err
		}
		jobs := make([]river.InsertManyParams, len(events))
		for i, e := range events {
			jobs[i].Args = e
		}
		_, err := r.inserter.InsertManyTx(ctx, tx, jobs)
		return err
	})
}

func (r *riverStack) start(_ bool, _ handling, observe func(event)) {
	workers := river.NewWorkers()
	river.AddWorker(workers, r)
	r.observe = observe
	r.worker = must(river.NewClient(riverpgxv5.New(r.pool), &river.Config{
		Workers: workers, Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: *riverWorkers}},
		FetchCooldown: *riverCooldown, FetchPollInterval: *riverPollInterval, Logger: slog.New(slog.DiscardHandler),
	}))
	check(r.worker.Start(context.Background()))
}

func (r *riverStack) Work(ctx context.Context, job *river.Job[event]) error {
	err := pgx.BeginFunc(ctx, r.pool, func(tx pgx.Tx) error {
		r.observe(job.Args)
		if _, err := tx.Exec(ctx, updateAccount, job.Args.amount(), job.Args.Account); err != nil {
			return err
		}
		_, err := river.JobCompleteTx[*riverpgxv5.Driver](ctx, tx, job)
		return err
	})
	r.observeCommit(job.Args)
	return err
}

func (r *riverStack) stop() {
	if r.worker != nil {
		check(r.worker.Stop(context.Background()))
		r.worker = nil
	}
}
