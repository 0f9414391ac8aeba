package tablequeue

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/wake"
)

const (
	// After a publish whose commit cannot be seen, polls follow at an eighth of the time since, from minPollInterval on.
	minPollInterval = time.Millisecond
	// Where no notification arrives, they follow a source's last message in the same way, from minActivePollInterval on.
	minActivePollInterval = 5 * time.Millisecond
	// listenerRenewalInterval is how often a queue is recorded as having a listener.
	listenerRenewalInterval = 15 * time.Second
	sourcesPerPoll          = 500
)

// waker tells sources when their queues may have messages: directly within the process, by notifications, and by one
// poll for all of them.
type waker struct {
	config   Config
	notifier *notifier
	changed  wake.Signal

	pendingAt, activeAt atomic.Int64 // as times since createdAt
	createdAt           time.Time
	isListening         atomic.Bool

	mu              sync.Mutex
	sources         map[string][]*source
	listenedQueues  map[*client][]string
	hasNewListeners bool
}

func newWaker(config Config) *waker {
	return &waker{
		config: config, notifier: newNotifier(), changed: wake.New(), createdAt: time.Now().Add(-time.Hour),
		sources: map[string][]*source{}, listenedQueues: map[*client][]string{},
	}
}

func (w *waker) addSource(s *source) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sources[s.queue.Name] = append(w.sources[s.queue.Name], s)
	w.changed.Set()
}

func (w *waker) removeSource(s *source) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sources[s.queue.Name] = slices.DeleteFunc(w.sources[s.queue.Name], func(other *source) bool { return other == s })
}

// addListener counts a client's queues as in use until it is closed, also while its listener is paused.
func (w *waker) addListener(c *client, queues ...string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.listenedQueues[c], w.hasNewListeners = append(w.listenedQueues[c], queues...), true
	w.changed.Set()
}

func (w *waker) removeListeners(c *client) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.listenedQueues, c)
}

// wake tells the consumers of queues, in every process, of a write that has committed or soon will.
func (w *waker) wake(db *sqldb.DB, queues []string, isCommitted bool) {
	for _, queue := range queues {
		hasSource := w.wakeSources(queue, isCommitted)
		w.notifier.add(db, notification{queue, isCommitted}, hasSource)
	}
}

func (w *waker) wakeSources(queue string, isCommitted bool) (hasSource bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	sources := w.sources[queue]
	if isCommitted {
		for _, s := range sources {
			s.available.Set()
		}
	} else if len(sources) > 0 {
		w.recordTime(&w.pendingAt, minPollInterval)
	}
	return len(sources) > 0
}

func (w *waker) recordActivity() {
	if !w.isListening.Load() {
		w.recordTime(&w.activeAt, minActivePollInterval)
	}
}

// recordTime has the poll interval computed again, unless it is at its minimum already.
func (w *waker) recordTime(last *atomic.Int64, minInterval time.Duration) {
	now := time.Since(w.createdAt)
	if previous := time.Duration(last.Swap(int64(now))); now-previous > 8*minInterval {
		w.changed.Set()
	}
}

func (w *waker) getPollInterval() time.Duration {
	now := time.Since(w.createdAt)
	afterPending := max((now-time.Duration(w.pendingAt.Load()))/8, minPollInterval)
	afterActivity := max((now-time.Duration(w.activeAt.Load()))/8, minActivePollInterval)
	return min(afterPending, afterActivity, w.config.MaxPollInterval)
}

func (w *waker) start(db *sqldb.DB) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var tasks sync.WaitGroup
	startListening := sync.OnceFunc(func() { tasks.Go(func() { w.listen(ctx, db) }) })
	tasks.Go(func() {
		for renewedAt := time.Now(); w.changed.Wait(ctx, w.getPollInterval()); {
			sources, queues, hasNewListeners := w.takeSnapshot()
			if hasNewListeners || time.Since(renewedAt) > listenerRenewalInterval {
				renewedAt = time.Now()
				w.recordListeners(ctx, db, queues)
			}
			for chunk := range slices.Chunk(sources, sourcesPerPoll) {
				startListening()
				poll(ctx, db, chunk)
			}
		}
	})
	return func() {
		cancel()
		tasks.Wait()
		w.notifier.flush()
	}
}

func (w *waker) takeSnapshot() (sources []*source, listenedQueues []string, hasNewListeners bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	hasNewListeners, w.hasNewListeners = w.hasNewListeners, false
	return slices.Concat(slices.Collect(maps.Values(w.sources))...), slices.Concat(slices.Collect(maps.Values(w.listenedQueues))...), hasNewListeners
}

func (w *waker) recordListeners(ctx context.Context, db *sqldb.DB, queues []string) {
	if w.config.IsLocalFile || len(queues) == 0 {
		return
	}
	args := make([]any, len(queues))
	for i, queue := range queues {
		args[i] = queue
	}
	// A failure only makes a queue look unused.
	_, _ = db.Exec(sqldb.WithBackground(ctx, sqldb.Polling), db.SQL("UPDATE {queues} SET listened_at = {now} WHERE name IN ("+sqldb.Repeat("?", len(args))+")"), args...)
}

// poll wakes the sources whose queue has an available row. After an error it wakes all, so that each reports the outage.
func poll(ctx context.Context, db *sqldb.DB, sources []*source) {
	seqs := make([]int64, len(sources))
	var subqueries []string
	var columns, args []any
	for i, s := range sources {
		where := s.buildQueueCondition(s.floor.GetForPoll())
		subqueries = append(subqueries, "COALESCE((SELECT seq FROM {messages} {index:queue} WHERE "+where.Query+" AND "+isAvailable+" ORDER BY seq {limit} 1{end_limit}), 0)")
		columns, args = append(columns, &seqs[i]), append(args, where.Args...)
	}
	startTime := time.Now()
	err := db.Read(sqldb.WithBackground(ctx, sqldb.Polling), sqldb.Into(columns...), db.SQL("SELECT "+strings.Join(subqueries, ", ")), args...)
	duration := time.Since(startTime) / time.Duration(len(sources))
	for i, s := range sources {
		s.floor.Verify(func(floor rows.Floor) bool { return seqs[i] != 0 && seqs[i] <= floor.Seq })
		if err != nil || seqs[i] != 0 {
			s.available.Set()
		}
		s.floor.RecordPoll(ctx, duration)
	}
}

func (w *waker) listen(ctx context.Context, db *sqldb.DB) {
	if db.Dialect().Notifications == nil {
		return
	}
	for {
		err := db.Listen(ctx, func() { w.isListening.Store(true) }, func(payload string) {
			if n, isForeign := w.notifier.parse(payload); isForeign {
				w.wakeSources(n.queue, n.isCommitted)
			}
		})
		w.isListening.Store(false)
		if errors.Is(err, errors.ErrUnsupported) || !wake.Sleep(ctx, time.Second) { // polls cover both
			return
		}
	}
}
