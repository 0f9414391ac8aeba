package main

import (
	"context"
	"encoding/json"
	"sync"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millbus/millbus/internal/wake"
)

// rawQueue is a queue on pgx alone. It has leases and deduplication, and no routing, headers, retries or notifications.
type rawQueue struct {
	*benchmarkRun
	pool      *pgxpool.Pool
	committed wake.Signal
	running   context.Context
	cancel    context.CancelFunc
	tasks     sync.WaitGroup
}

type rawJob struct {
	Seq  int64
	ID   string
	Body []byte
}

func openRawQueue(t *benchmarkRun) stack {
	t.db.MustExec("CREATE TABLE jobs (seq bigserial PRIMARY KEY, lease_end timestamptz NOT NULL DEFAULT '-infinity', id text NOT NULL, body bytea NOT NULL) WITH (fillfactor = 50)")
	t.db.MustExec(createInbox)
	q := &rawQueue{benchmarkRun: t, pool: t.pgxPool(), committed: wake.New()}
	q.running, q.cancel = context.WithCancel(context.Background())
	return q
}

func (q *rawQueue) write(ctx context.Context, events []event) error {
	defer q.committed.Set()
	return writeRaw(ctx, q.pool, events, func(tx pgx.Tx, e event) error {
		_, err := tx.Exec(ctx, "INSERT INTO jobs (id, body) VALUES ($1, $2)", uuid.NewV7().String(), must(json.Marshal(e)))
		return err
	})
}

func (q *rawQueue) start(_ bool, _ handling, observe func(event)) {
	const claimSize, workerCount = 256, 16
	ready := make(chan rawJob, claimSize)
	q.tasks.Go(func() {
		defer close(ready)
		for full := true; q.running.Err() == nil && (full || q.committed.Wait(q.running, time.Second)); {
			jobs := must(pgx.CollectRows(must(q.pool.Query(context.Background(), "UPDATE jobs SET lease_end = now() + '1 min' WHERE seq = ANY (ARRAY("+
				"SELECT seq FROM jobs WHERE lease_end < now() ORDER BY seq LIMIT 256 FOR UPDATE SKIP LOCKED)) "+
				"AND (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL RETURNING seq, id, body")), pgx.RowToStructByPos[rawJob]))
			full = len(jobs) == claimSize
			for _, job := range jobs {
				ready <- job
			}
		}
	})
	for range workerCount {
		q.tasks.Go(func() {
			for job := range ready {
				q.handle(job, observe)
			}
		})
	}
}

func (q *rawQueue) handle(job rawJob, observe func(event)) {
	ctx := context.Background()
	var e event
	check(json.Unmarshal(job.Body, &e))
	conn := must(q.pool.Acquire(ctx))
	defer conn.Release()
	var batch pgx.Batch
	batch.Queue("BEGIN")
	batch.Queue("DELETE FROM jobs WHERE seq = $1", job.Seq)
	batch.Queue(markInInbox, job.ID)
	check(conn.SendBatch(ctx, &batch).Close())
	observe(e)
	must(conn.Exec(ctx, updateAccount, e.amount(), e.Account))
	must(conn.Exec(ctx, "COMMIT"))
	q.observeCommit(e)
}

func (q *rawQueue) stop() {
	q.cancel()
	q.tasks.Wait()
}
