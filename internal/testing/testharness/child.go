package testharness

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"
	_ "time/tzdata" // for ProcessConfig.Zone
	"uuid"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transport/rabbitmq"
)

const nodeVariable = "MILLBUS_TEST_NODE"

// Mode is how a child process handles events.
type Mode string

// The kinds of handler.
const (
	InTx    Mode = "tx"
	Groups  Mode = "groups" // for a process: InTx, with GroupCommit
	Batches Mode = "batch"
	NoTx    Mode = "no-tx"
)

// ProcessConfig describes a service that runs as a process of its own. Its handlers write to the table effects
// and publish an echo, and read a fault directive from the start of an event's key:
//
//	exit    ends the process
//	slow    waits until the BarrierFile exists
//	flaky   fails its first attempt
//	poison  always fails
type ProcessConfig struct {
	Service     string
	Store       testenv.Store
	DatabaseURL string
	Transport   testenv.Transport
	BrokerURL   string
	VerifyOnly  bool // declares nothing on RabbitMQ

	Exchange, Queue, Echoes string
	BarrierFile             string
	// OutageFile makes every handler fail while it exists.
	OutageFile string

	Mode           Mode // empty for no listener on Queue
	Ordered        bool // keys the events that it sends, and orders its listener
	TakesEchoes    bool // writes them to the table echoes
	HasSchedule    bool // publishes an event each second, whose key is that second
	SendRate       int  // events a second, each committed with a row in the table sent
	Concurrency    int
	PoolSize       int
	Lease          time.Duration
	Timeout        time.Duration
	Drain          time.Duration
	Zone           string
	RateLimit      bus.RateLimit
	CircuitBreaker retry.CircuitBreaker
}

// Main is [testenv.Main] for a package whose tests start child processes, which are the test program run again.
func Main(m *testing.M) {
	description := os.Getenv(nodeVariable)
	if description == "" {
		testenv.Main(m)
	}
	var n ProcessConfig
	err := json.Unmarshal([]byte(description), &n)
	if err == nil {
		err = n.run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "node failed:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func (n ProcessConfig) run() error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	var options []rabbitmq.Option
	if n.VerifyOnly {
		options = append(options, rabbitmq.VerifyOnly())
	}
	s, err := NewService(Settings{
		Config: bus.Config{Service: n.Service, InboxLease: n.Lease, DrainTimeout: n.Drain, Relay: outbox.RelayConfig{Lease: n.Lease}},
		Store:  n.Store, DatabaseURL: n.DatabaseURL, PoolSize: cmp.Or(n.PoolSize, 8), Transport: n.Transport.Open(n.BrokerURL, options...),
		HasOwnQueues: n.Transport == testenv.OwnDatabase,
	})
	if err != nil {
		return err
	}
	bus.Route[Event](s, n.Exchange)
	bus.RouteToQueue[FollowUpEvent](s, n.Echoes, bus.DeclareQueues(n.Echoes))
	if n.Mode != "" {
		n.listen(s)
	}
	if n.TakesEchoes {
		s.listen(bus.Listener{Queue: n.Echoes}).HandleFollowUp(func(ctx context.Context, tx Tx, e FollowUpEvent) error {
			return tx.Exec(ctx, "INSERT INTO echoes (k, id) VALUES (?, ?)", e.Key, handler.DeliveryOf(ctx).ID)
		})
	}
	if n.HasSchedule {
		s.schedule(bus.Schedule{Name: "tick", Cron: "* * * * * *", Missed: bus.SendAll}, func(dueAt time.Time) any {
			return bus.Messages{Event{Key: fmt.Sprint(dueAt.Unix())}} // a list gets new ids, so no inbox hides a second copy
		})
	}
	if err := s.Start(ctx); err != nil {
		return err
	}
	fmt.Println("node is ready")
	if n.SendRate > 0 {
		n.send(ctx, s)
	}
	<-ctx.Done()
	return s.Stop()
}

// PoisonCooldown comes between the two attempts of an event that always fails.
const PoisonCooldown = 2 * time.Second

// OutageCallText is printed for each call that fails because of the OutageFile.
const OutageCallText = "call during the outage"

var errPoison = errors.New("poison")

func (n ProcessConfig) listen(s *Service) {
	l := s.listen(bus.Listener{
		Queue: n.Queue, Bind: []string{n.Exchange}, Concurrency: n.Concurrency, Ordered: n.Ordered, Timeout: n.Timeout,
		Retry: retry.Policy{retry.Is(errPoison).Cooldown(PoisonCooldown)}, RateLimit: n.RateLimit, CircuitBreaker: n.CircuitBreaker,
		GroupCommit: n.Mode == Groups,
	})
	record := func(ctx context.Context, tx Tx, events []Event) error {
		for i, e := range events {
			echoID := uuid.NewV7().String()
			err := tx.Exec(ctx, "INSERT INTO effects (k, id, attempt) VALUES (?, ?, ?)", e.Key, echoID, handler.Deliveries(ctx)[i].Attempt)
			if err == nil {
				err = s.Publish(ctx, tx, FollowUpEvent{e.Key}, bus.WithID(echoID))
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	s.register(l, n.Mode, n.applyFaultDirective, record)
}

func (n ProcessConfig) applyFaultDirective(ctx context.Context, events []Event) error {
	if _, err := os.Stat(n.OutageFile); err == nil {
		fmt.Println(OutageCallText)
		return errors.New("the dependency is unavailable")
	}
	for i, e := range events {
		switch directive, _, _ := strings.Cut(e.Key, "-"); directive {
		case "exit":
			fmt.Println("node exits")
			os.Exit(3)
		case "slow":
			fmt.Println("node waits")
			for _, err := os.Stat(n.BarrierFile); err != nil; _, err = os.Stat(n.BarrierFile) {
				if !wake.Sleep(ctx, 100*time.Millisecond) {
					return ctx.Err()
				}
			}
		case "flaky":
			if handler.Deliveries(ctx)[i].Attempt == 1 {
				return errors.New("flaky")
			}
		case "poison":
			return errPoison
		}
	}
	return nil
}

// Each entity has ten keys, whose events a lock on its row numbers.
const entities, keysEach = 100, 10

// send commits events at the child process's rate unless the BarrierFile exists, and rolls one transaction in ten back.
func (n ProcessConfig) send(ctx context.Context, s *Service) {
	const perTransaction = 2 * keysEach
	run := uuid.New().String()[:8]
	ticker := time.NewTicker(perTransaction * time.Second / time.Duration(n.SendRate))
	defer ticker.Stop()
	for transaction := 0; ctx.Err() == nil; transaction++ {
		<-ticker.C
		if _, err := os.Stat(n.BarrierFile); err == nil {
			continue
		}
		_ = s.InTx(ctx, func(ctx context.Context, tx Tx) (err error) { // the table sent tells what committed
			entity, version := rand.IntN(entities), 0
			if n.Ordered {
				if err = tx.Exec(ctx, "UPDATE entities SET version = version + 2 WHERE id = ?", entity); err == nil {
					version, err = tx.Number(ctx, "SELECT version FROM entities WHERE id = ?", entity)
				}
			}
			events, keys := make([]Event, perTransaction), make([]any, perTransaction)
			for i := range events {
				key := fmt.Sprintf("%s-%d-%d", run, transaction, i)
				events[i].Key = pickFaultDirective(key) + "-" + key
				if n.Ordered {
					events[i].Key += fmt.Sprintf("@%d@%d", entity*keysEach+i/2, version+i%2)
				}
				keys[i] = events[i].Key
			}
			if err == nil {
				err = tx.Exec(ctx, "INSERT INTO sent (k) VALUES "+sqldb.Repeat("(?)", len(keys)), keys...)
			}
			if err == nil {
				err = s.Publish(ctx, tx, bus.Many(events))
			}
			if err == nil && transaction%10 == 9 {
				err = errors.New("rolled back")
			}
			return err
		})
	}
}

func pickFaultDirective(key string) string {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(key))
	switch n := hash.Sum32() % 2000; {
	case n == 0:
		return "poison"
	case n <= 10:
		return "flaky"
	}
	return "plain"
}
