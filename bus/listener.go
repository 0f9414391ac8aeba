package bus

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transport"
)

// Listener describes a queue to consume. Only Queue is required; a zero field means its default.
type Listener struct {
	// Queue is also the listener's name in the inbox. The replicas of a service share it.
	Queue string
	// Bind lists the fanout exchanges that feed the queue.
	Bind []string
	// BindTopic and BindDirect list topic and direct exchanges, each with its binding keys. In a topic's,
	// "*" stands for one word and "#" for any number.
	BindTopic, BindDirect map[string][]string
	// Ordered handles the messages of each key one at a time, in the order of their publishing. With dbqueue
	// every replica consumes the queue; otherwise one does, and the others are on standby. See [WithKey].
	Ordered bool
	// DeadLetter names the queue for messages that fail permanently. Default "<Queue>.dead-letter". Never
	// share one between listeners.
	DeadLetter string
	// DeadLettersInTable keeps dead letters in the database and not in a queue.
	DeadLettersInTable bool

	// Retry is tried after a handler's own rules and before the bus's.
	Retry retry.Policy
	// Middleware goes inside the bus's; see [Config.Middleware].
	Middleware []message.HandlerMiddleware
	// Ignore lists wire names that are acked without a handler. Any other type that has none is
	// dead-lettered, unless IgnoreUnknown is set.
	Ignore        []string
	IgnoreUnknown bool
	// DefaultType is the wire name of messages that carry none, such as a plain client's.
	DefaultType string
	// Map, if set, reads each message before its handler is selected. It sets the id, headers such as [contracts.HeaderType],
	// or a new body. What it leaves empty stays as it was. It must be quick and deterministic, since it can run several
	// times for one message. An error dead-letters the message.
	Map func(raw contracts.Envelope) (contracts.Envelope, error)
	// RequireTenant dead-letters a message that has no tenant.
	RequireTenant bool

	// Concurrency is the most handlers that run at once in this process. Default 16, or 4 with a batch
	// handler or GroupCommit. Those with a transaction also leave one of the pool's connections free.
	Concurrency int
	// BatchSize is the most messages that a batch handler gets at once. Default 200.
	BatchSize int
	// GroupCommit lets up to 32 messages of [Handle] handlers share one transaction while a backlog exists. A handler then
	// sees the writes of those before it, and runs again if another fails. Middleware runs inside the transaction.
	GroupCommit bool
	// Prefetch is the most deliveries that are taken from the broker and not yet settled. Default 16 for
	// each handler that can run, or 64 if Ordered, or two batches.
	Prefetch int
	// Timeout ends the context of an attempt, and counts as a failure. Default 60 s.
	Timeout time.Duration
	// Isolation is that of handlers' transactions. Default: the database's.
	Isolation sql.IsolationLevel

	// RateLimit spaces attempts evenly, over all replicas. Without a database it holds for each process.
	RateLimit RateLimit
	// KeyRateLimit is the same for the messages of each key; see [WithKey]. A key that waits delays no other.
	KeyRateLimit RateLimit
	// GlobalConcurrency is the most handlers that run at once over all replicas. It needs a database.
	GlobalConcurrency int
	// CircuitBreaker stops attempts while one message after another fails.
	CircuitBreaker retry.CircuitBreaker
	// MaxSnooze is the most that one message's snoozes may total; see [retry.Snooze]. Default 24 hours.
	MaxSnooze time.Duration
}

// RateLimit is a number of messages in a period. The zero value is no limit.
type RateLimit struct {
	Count int
	Per   time.Duration
}

func (r RateLimit) validate(setting string) error {
	const maxPeriod = 366 * 24 * time.Hour
	return errorUnless(r == RateLimit{} || r.Count >= 1 && r.Per >= time.Millisecond && r.Per <= maxPeriod,
		fmt.Sprintf("%s is %+v, and needs a Count of at least 1 and a Per from 1ms to a year", setting, r))
}

const (
	maxBatchSize = 5000           // keeps the inbox's statement within SQLite's limit on arguments
	maxPrefetch  = math.MaxUint16 // AMQP's limit
)

func (l Listener) clone() Listener {
	l.Bind, l.Ignore, l.Retry, l.Middleware = slices.Clone(l.Bind), slices.Clone(l.Ignore), slices.Clone(l.Retry), slices.Clone(l.Middleware)
	l.BindTopic, l.BindDirect = maps.Clone(l.BindTopic), maps.Clone(l.BindDirect)
	return l
}

func (l Listener) getQueue() transport.Queue {
	queue := transport.Queue{Name: l.Queue, Bind: l.listBindings(), Prefetch: l.Prefetch, Ordered: l.Ordered}
	if !l.DeadLettersInTable {
		queue.DeadLetter = l.getDeadLetterQueue()
	}
	return queue
}

func (l Listener) withDefaults(hasBatchHandler bool) Listener {
	l.Timeout = cmp.Or(l.Timeout, time.Minute)
	l.MaxSnooze = cmp.Or(l.MaxSnooze, 24*time.Hour)
	l.BatchSize = cmp.Or(l.BatchSize, 200)
	concurrency, perHandler := 16, 16
	if hasBatchHandler {
		concurrency, perHandler = 4, max(2*l.BatchSize, perHandler)
	} else if l.Ordered {
		perHandler = 64 // some wait for their key
	}
	if l.GroupCommit {
		concurrency, perHandler = 4, max(4*l.getGroupSize(), perHandler)
	}
	l.Concurrency = cmp.Or(l.Concurrency, concurrency)
	l.Prefetch = cmp.Or(l.Prefetch, min(max(l.Concurrency, 1)*perHandler, maxPrefetch))
	return l
}

// getGroupSize returns 0 without GroupCommit. Larger groups would deadlock more often.
func (l Listener) getGroupSize() int {
	if !l.GroupCommit {
		return 0
	}
	return min(l.BatchSize, 32)
}

func (l Listener) getDeadLetterQueue() string { return cmp.Or(l.DeadLetter, l.Queue+".dead-letter") }

func (l Listener) listBindings() (all []transport.Binding) {
	for _, exchange := range l.Bind {
		all = append(all, transport.Binding{Exchange: exchange})
	}
	addKeyed := func(kind transport.Kind, keys map[string][]string) {
		for _, exchange := range slices.Sorted(maps.Keys(keys)) {
			for _, key := range keys[exchange] {
				all = append(all, transport.Binding{Exchange: exchange, Routing: transport.Routing{Kind: kind, Key: key}})
			}
		}
	}
	addKeyed(transport.Topic, l.BindTopic)
	addKeyed(transport.Direct, l.BindDirect)
	return all
}

func (l Listener) validate(hasDatabase bool) error {
	errs := []error{
		contracts.ValidateName("Listener.Queue", l.Queue),
		contracts.ValidateName("the dead-letter queue's name", l.getDeadLetterQueue()),
		l.Retry.Check(),
		validateMiddleware("Listener.Middleware", l.Middleware),
		checkMinimum("Listener.Concurrency", l.Concurrency, 1),
		checkMinimum("Listener.BatchSize", l.BatchSize, 1),
		checkMinimum("Listener.Prefetch", l.Prefetch, 1),
		checkMinimum("Listener.Timeout", l.Timeout, time.Millisecond),
		checkMinimum("Listener.MaxSnooze", l.MaxSnooze, time.Millisecond),
		checkMinimum("Listener.GlobalConcurrency", l.GlobalConcurrency, 0),
		l.RateLimit.validate("Listener.RateLimit"),
		l.KeyRateLimit.validate("Listener.KeyRateLimit"),
		l.CircuitBreaker.Check(),
	}
	for _, binding := range l.listBindings() {
		errs = append(errs, binding.Check())
	}
	for exchange, keys := range l.BindTopic {
		errs = append(errs, errorUnless(len(keys) > 0, fmt.Sprintf("Listener.BindTopic[%q] has no key", exchange)))
	}
	for exchange, keys := range l.BindDirect {
		errs = append(errs, errorUnless(len(keys) > 0, fmt.Sprintf("Listener.BindDirect[%q] has no key", exchange)))
	}
	return errors.Join(append(errs,
		checkMaximum("Listener.BatchSize", l.BatchSize, maxBatchSize),
		checkMaximum("Listener.Prefetch", l.Prefetch, maxPrefetch),
		errorUnless(l.DeadLetter == "" || l.DeadLetter != l.Queue, fmt.Sprintf("Listener.DeadLetter is %q, which is the listener's own queue", l.DeadLetter)),
		errorUnless(hasDatabase || !l.DeadLettersInTable, "Listener.DeadLettersInTable needs a bus with a database"),
		errorUnless(hasDatabase || !l.GroupCommit, "Listener.GroupCommit needs a bus with a database"),
		errorUnless(hasDatabase || !l.Ordered, "Listener.Ordered needs a bus with a database"),
		errorUnless(hasDatabase || l.GlobalConcurrency == 0, "Listener.GlobalConcurrency needs a bus with a database"),
		errorUnless(isSupportedIsolation(l.Isolation), fmt.Sprintf("Listener.Isolation cannot be %v", l.Isolation)),
	)...)
}

func isSupportedIsolation(isolation sql.IsolationLevel) bool {
	switch isolation {
	case sql.LevelDefault, sql.LevelReadUncommitted, sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable:
		return true
	default:
		return false
	}
}
