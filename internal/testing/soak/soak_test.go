package soak

import (
	"cmp"
	"flag"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/soak/check"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
)

var (
	long         = flag.Bool("soak", false, "run the long soak")
	seedFlag     = flag.Uint64("soak.seed", 0, "the schedule's seed (default: random in the long soak, 1 in the short one)")
	planFlag     = flag.String("soak.plan", "", `only this plan; docs/failures.md lists them`)
	messagesFlag = flag.Int("soak.messages", 0, "the minimum number of messages to commit")
	faultsFlag   = flag.Int("soak.faults", 0, "the minimum number of faults to inject")
)

func TestMain(m *testing.M) { testharness.Main(m) }

type plan struct {
	name             string
	store            testenv.Store
	transport        testenv.Transport
	messages, faults int
	rate             int  // of each sender
	short            bool // whether the ordinary tests have a short run of it
	hasFailovers     bool // promotes PostgreSQL replicas
	hasCluster       bool // runs on three RabbitMQ nodes, under a delivery limit and a least-privilege account
}

func listPlans() []plan {
	var plans []plan
	for _, p := range []plan{
		{name: "postgres", store: testenv.Postgres, transport: testenv.Classic},
		{name: "mysql", store: testenv.MySQL, transport: testenv.Quorum},
		{name: "sqlite", store: testenv.SQLite, transport: testenv.Classic},
		{name: "embedded", store: testenv.SQLite, transport: testenv.Local},
		{name: "postgres-dbqueue", store: testenv.Postgres, transport: testenv.OwnDatabase},
		{name: "mysql-dbqueue", store: testenv.MySQL, transport: testenv.OwnDatabase},
		{name: "sqlite-dbqueue", store: testenv.SQLite, transport: testenv.OwnDatabase},
		{name: "failover", store: testenv.Postgres, transport: testenv.Classic, hasFailovers: true},
		{name: "cluster", store: testenv.Postgres, transport: testenv.Quorum, hasCluster: true, rate: 120},
		{name: "combined", store: testenv.Postgres, transport: testenv.Quorum, hasFailovers: true, hasCluster: true, rate: 120},
	} {
		p.messages, p.faults, p.rate = 100_000, 24, cmp.Or(p.rate, 300)
		ordered := p
		ordered.name += "-ordered"
		if p.name == "postgres" {
			p.messages, p.faults, p.rate = 1_000_000, 200, 700
		}
		p.short = slices.Contains([]string{"postgres", "sqlite"}, p.name)
		ordered.short = slices.Contains([]string{"postgres", "mysql", "embedded", "postgres-dbqueue"}, p.name)
		plans = append(plans, p, ordered)
	}
	return plans
}

func TestSoak(t *testing.T) {
	for _, p := range listPlans() {
		if *planFlag != p.name && (*planFlag != "" || !*long && !p.short) {
			continue
		}
		t.Run(p.name, func(t *testing.T) {
			seed := cmp.Or(*seedFlag, rand.Uint64N(1e9))
			if !*long {
				t.Parallel()
				seed, p.messages, p.faults, p.rate = cmp.Or(*seedFlag, 1), 500, 10, 35
			}
			p.messages, p.faults = cmp.Or(*messagesFlag, p.messages), cmp.Or(*faultsFlag, p.faults)
			t.Logf("seed %d; repeat the schedule with: scripts/test --soak -soak.plan=%s -soak.seed=%[1]d", seed, p.name)
			soak(t, p, rand.New(rand.NewPCG(seed, 0)))
		})
	}
}

// system is what the faults act on. A server or a proxy is nil where there is none to break.
type system struct {
	*testharness.Fixture
	t                  *testing.T
	random             *rand.Rand
	database, broker   *servers.Server
	cluster            *servers.Cluster
	plan               plan
	databaseProxy      *testenv.Proxy
	unreplicated       check.Unreplicated
	proxies            []*testenv.Proxy
	senders, receivers []*testharness.Supervised
	node               testharness.ProcessConfig
}

const lease = 2 * time.Second

func newSystem(t *testing.T, p plan, random *rand.Rand) *system {
	s := &system{t: t, random: random, plan: p}
	// The short run restarts only one database and one broker, as they take long to come back.
	private := *long || p.name == "postgres" || p.hasFailovers
	var db *testenv.Database
	switch {
	case p.store == testenv.SQLite || !private:
		db = testenv.NewDatabase(t, p.store)
	case p.store == testenv.MySQL:
		s.database = testenv.StartDedicatedServer(t, servers.MySQL)
	default:
		s.database = testenv.StartDedicatedServer(t, servers.Postgres)
	}
	if s.database != nil {
		db = testenv.DatabaseOn(t, p.store, s.database.URL)
	}
	if p.hasFailovers {
		// Each replica inherits this. It keeps a checkpoint from deleting the log that a new replica needs.
		db.MustExec("ALTER SYSTEM SET wal_keep_size = '256MB'")
		db.MustExec("SELECT pg_reload_conf()")
	}
	var broker *testenv.Broker
	switch {
	case p.hasCluster:
		s.cluster = startCluster(t)
		broker = testenv.BrokerAt(t, p.transport, s.cluster.Nodes[0].URL)
	case p.transport == testenv.OwnDatabase:
		broker = testenv.BrokerAt(t, p.transport, db.URL)
	case private && p.transport.IsRabbitMQ():
		s.broker = testenv.StartDedicatedServer(t, servers.RabbitMQ)
		broker = testenv.BrokerAt(t, p.transport, s.broker.URL)
	default:
		broker = testenv.NewBroker(t, p.transport)
	}
	s.Fixture = testharness.NewFixture(t, db, broker)
	s.Ordered = strings.HasSuffix(p.name, "-ordered")
	s.Declare()

	s.node = s.NewProcessConfig()
	s.node.Lease, s.node.Drain = lease, lease
	s.node.CircuitBreaker = retry.CircuitBreaker{ConsecutiveFailures: 10, OpenFor: 300 * time.Millisecond}
	s.startNodes()
	return s
}

func (s *system) addProxy(serverURL string) *testenv.Proxy {
	proxy := testenv.NewProxy(s.t, serverURL)
	s.proxies = append(s.proxies, proxy)
	return proxy
}

// startNodes gives each node of a cluster one sender and one receiver.
func (s *system) startNodes() {
	const senderCount = 3
	if s.plan.store != testenv.SQLite {
		s.databaseProxy = s.addProxy(s.node.DatabaseURL)
		s.node.DatabaseURL = s.databaseProxy.URL
	}
	brokerURLs := []string{s.node.BrokerURL}
	if s.cluster != nil {
		brokerURLs, s.node.VerifyOnly = s.createLeastPrivilegeAccount(), true
	}
	if s.plan.transport.IsRabbitMQ() {
		for i := range brokerURLs {
			brokerURLs[i] = s.addProxy(brokerURLs[i]).URL
		}
	}
	for i, mode := range []testharness.Mode{testharness.InTx, testharness.Groups, testharness.Batches, testharness.NoTx} {
		s.node.BrokerURL = brokerURLs[i%len(brokerURLs)]
		sender, receiver := s.node, s.node
		sender.Service, sender.SendRate, sender.TakesEchoes = "sender", s.plan.rate, true
		receiver.Service, receiver.Mode = "receiver", mode
		if i < senderCount {
			s.senders = append(s.senders, s.Supervise(sender))
		}
		s.receivers = append(s.receivers, s.Supervise(receiver))
	}
}

func soak(t *testing.T, p plan, random *rand.Rand) {
	s, startTime := newSystem(t, p, random), time.Now()
	injected, total := map[string]int{}, 0
	faults := s.faults()
	for total < p.faults || s.DB.Rows("sent")() < p.messages {
		// Each round has every kind of fault once, in an order of its own.
		if total%len(faults) == 0 {
			random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
		}
		s.limitBacklog()
		s.waitForProgress()
		s.sleepRandomly(2 * time.Second)
		f := faults[total%len(faults)]
		f.inject()
		injected[f.name]++
		total++
	}
	s.drain()

	report, err := check.Compare(s.DB.DB.DB, s.readDeadLetterBodies(s.Queue), s.readDeadLetterBodies(s.node.Echoes), s.unreplicated)
	require.NoError(t, err)
	t.Logf("in %v: %d committed, %d handled on %d keys, %d dead-lettered (%d meant to be); %d faults: %v", time.Since(startTime).Round(time.Second),
		report.Committed, report.Handled, report.Keys, report.DeadLettered, s.DB.Rows("sent WHERE k LIKE 'poison-%'")(), total, injected)
	if p.hasFailovers {
		t.Logf("explained by replication lag: %+v", report.Explained)
	}
	require.NoError(t, report.Err())
}

// limitBacklog pauses the senders while the backlog is large, as a killed broker takes minutes to reread one.
func (s *system) limitBacklog() {
	const large = 20_000
	if sent := s.DB.Rows("sent")(); sent-s.DB.Rows("effects")() > large {
		s.OpenBarrier(s.node)
		testenv.WaitUntilEqual(s.t, 0, func() int {
			time.Sleep(time.Second / 2) // counting takes the processor from the work
			return max(sent-large/2-s.DB.Rows("effects")(), 0)
		})
		require.NoError(s.t, os.Remove(s.node.BarrierFile))
	}
}

// waitForProgress makes sure that the next fault meets a system at work.
func (s *system) waitForProgress() {
	readLatestExpiry := func() int {
		return s.DB.Number("SELECT COALESCE(MAX(expires_at), 0) FROM millbus_inbox WHERE expires_at IS NOT NULL")
	}
	before := max(readLatestExpiry(), 0)
	testenv.WaitUntilEqual(s.t, true, func() bool { return readLatestExpiry() > before }, "nothing is being handled")
}

type drainProgress struct{ waitingCount, newRecordCount int }

// drain stops the sending, and returns once no message is left anywhere.
func (s *system) drain() {
	for _, sender := range s.senders {
		sender.Stop(syscall.SIGKILL)
	}
	for _, receiver := range s.receivers {
		receiver.Stop(syscall.SIGKILL)
	}
	waiting := func() (total int) {
		for _, count := range []func() int{
			s.DB.Rows("millbus_outbox"), s.DB.Rows("millbus_inbox WHERE expires_at IS NULL"), s.undelivered(s.Queue), s.undelivered(s.node.Echoes),
		} {
			n := count()
			total += max(n, -n) // -1 is a count that failed
		}
		return total
	}
	// A broker counts only messages that no consumer holds, so the final count is taken after a stop.
	for round := 0; round == 0 || waiting() > 0; round++ {
		require.Less(s.t, round, 10, "messages keep coming back")
		sender, receiver := s.node, s.node
		sender.Service, sender.TakesEchoes = "sender", true
		receiver.Service, receiver.Mode = "receiver", testharness.Batches
		processes := []*testharness.Process{s.Run(receiver), s.Run(sender)}
		// The wait fails once these counts stop changing, however long a backlog takes.
		testenv.WaitUntilEqual(s.t, drainProgress{}, func() drainProgress {
			before := s.DB.Rows("millbus_inbox")()
			time.Sleep(time.Second) // the condition is that a second passes with nothing handled
			return drainProgress{waiting(), s.DB.Rows("millbus_inbox")() - before}
		})
		for _, p := range processes {
			p.Signal(syscall.SIGTERM)
			testenv.Receive(s.t, p.Exited)
		}
	}
}

// undelivered and readDeadLetterBodies read the broker without Millbus.
func (s *system) undelivered(queue string) func() int {
	return func() int {
		if !s.Broker.Kind.IsRabbitMQ() {
			return len(s.readStoredBodies(queue))
		}
		conn := testenv.Must(amqp.Dial(s.Broker.URL))
		defer conn.Close()
		return testenv.Must(testenv.Must(conn.Channel()).QueueDeclarePassive(queue, true, false, false, false, nil)).Messages
	}
}

func (s *system) readDeadLetterBodies(queue string) (bodies [][]byte) {
	queue += ".dead-letter"
	if !s.Broker.Kind.IsRabbitMQ() {
		return s.readStoredBodies(queue)
	}
	for ch := s.Broker.Channel(s.t); ; {
		delivery, ok, err := ch.Get(queue, true)
		require.NoError(s.t, err)
		if !ok {
			return bodies
		}
		bodies = append(bodies, delivery.Body)
	}
}

func (s *system) readStoredBodies(queue string) (bodies [][]byte) {
	if s.Broker.Kind == testenv.OwnDatabase {
		require.NoError(s.t, s.DB.Select(&bodies, s.DB.Rebind("SELECT body FROM millbus_messages WHERE queue = ?"), queue))
		return bodies
	}
	file := sqlx.MustOpen("sqlite", "file:"+s.Broker.URL+"?_busy_timeout=10000")
	defer file.Close()
	require.NoError(s.t, file.Select(&bodies, "SELECT body FROM millbus_local_messages WHERE queue = ?", queue))
	return bodies
}
