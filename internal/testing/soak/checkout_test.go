package soak

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/soak/check"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

const emma, middlemarch = "9780141439587", "9780141439549"

// bookstore is replicas of each service, as processes that are started again whenever they end.
type bookstore struct {
	*system
	databases map[string]*testenv.Database
	replicas  []*testharness.Supervised
	urls      map[string][]string // by service
}

// startBookstore runs the short soak on queues in the shared PostgreSQL server, since the Bookstore's queue names are fixed.
func startBookstore(t *testing.T) *bookstore {
	program := filepath.Join(t.TempDir(), "bookstore")
	output, err := exec.Command("go", "build", "-o", program, "../../../examples/bookstore").CombinedOutput()
	require.NoError(t, err, "%s", output)
	s := &system{t: t, random: rand.New(rand.NewPCG(cmp.Or(*seedFlag, 1), 0))}
	var serverURL string
	var broker *testenv.Broker
	services := []string{"ordering", "inventory", "payments", "notifications"}
	if *long {
		s.database, s.broker = testenv.StartDedicatedServer(t, servers.Postgres), testenv.StartDedicatedServer(t, servers.RabbitMQ)
		serverURL, broker, services = s.database.URL, testenv.BrokerAt(t, testenv.Classic, s.broker.URL), append(services, "catalog")
	} else {
		serverURL, broker = testenv.RequireEnv(t, servers.PostgresVariable), testenv.NewBroker(t, testenv.PostgresQueues)
	}
	b := &bookstore{system: s, databases: map[string]*testenv.Database{}, urls: map[string][]string{}}
	s.Fixture = testharness.NewFixture(t, testenv.NewDatabase(t, testenv.SQLite), broker)
	for _, service := range services {
		args := []string{service, "--broker", broker.URL}
		if service != "notifications" {
			b.databases[service] = testenv.DatabaseOn(t, testenv.Postgres, serverURL)
			args = append(args, "--db", b.databases[service].URL)
		}
		if service == "ordering" {
			args = append(args, "--payment-timeout", "4s")
		}
		for range ifLong(3, 1) {
			address := testenv.NoServer()
			replica := s.SuperviseProgram(program, append(args, "--addr", address)...)
			b.replicas, b.urls[service] = append(b.replicas, replica), append(b.urls[service], "http://"+address)
			s.Logs.WaitForText(t, "answers on http://"+address)
		}
	}
	return b
}

// call tries random replicas until one answers with a success.
func (b *bookstore) call(service, method, path, body string) {
	for b.t.Context().Err() == nil {
		request := testenv.Must(http.NewRequestWithContext(b.t.Context(), method, b.urls[service][rand.IntN(len(b.urls[service]))]+path, strings.NewReader(body)))
		request.Close = true
		if response, err := http.DefaultClient.Do(request); err == nil && response.Body.Close() == nil && response.StatusCode < 300 {
			return
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// placeOrders keeps the backlog short, or nearly every payment would time out.
func (b *bookstore) placeOrders(orderCount int) {
	const groupSize, maxOpenCount = 20, 300
	for placedCount := 0; placedCount < orderCount && b.t.Context().Err() == nil; {
		if b.databases["ordering"].Rows("order_statuses WHERE status IN ('pending', 'stockReserved')")() > maxOpenCount {
			time.Sleep(200 * time.Millisecond)
			continue
		}
		var clients sync.WaitGroup
		for i := range groupSize {
			card := cmp.Or(map[int]string{0: "slow", 1: "declined", 2: "declined"}[i], "ok")
			body := fmt.Sprintf(`{"customerEmail": "a@example.com", "card": %q, "lines": [{"isbn": %q, "quantity": 1}, {"isbn": %q, "quantity": %d}]}`, card, emma, middlemarch, 1+i%3)
			clients.Go(func() { b.call("ordering", http.MethodPost, "/api/v1/orders", body) })
		}
		clients.Wait()
		placedCount += groupSize
	}
}

func (b *bookstore) injectFault() (name string) {
	replica := pick(b.system, b.replicas).Current()
	faults := []fault{{"kill", replica.Kill}, {"kill", replica.Kill}, {"kill", replica.Kill}, {"terminate", func() { replica.Signal(syscall.SIGTERM) }}}
	if *long && b.random.IntN(5) == 0 {
		faults = []fault{{"restart the broker", func() { b.restart(b.broker) }}, {"restart the database", func() { b.restart(b.database) }}}
	}
	f := pick(b.system, faults)
	f.inject()
	return f.name
}

func TestSoakCheckout(t *testing.T) {
	if *planFlag != "" && *planFlag != "checkout" {
		return
	}
	if !*long {
		t.Parallel()
	}
	b, orderCount, startTime := startBookstore(t), cmp.Or(*messagesFlag, ifLong(20_000, 100)), time.Now()
	stock := map[string]int{emma: orderCount * 3 / 4, middlemarch: 3 * orderCount} // the first runs out
	for isbn, available := range stock {
		b.call("inventory", http.MethodPut, "/api/v1/admin/stock/"+isbn, fmt.Sprintf(`{"available": %d}`, available))
	}
	placed, injected := make(chan struct{}), map[string]int{}
	go func() {
		defer close(placed)
		b.placeOrders(orderCount)
	}()
	for isPlaced := false; !isPlaced; {
		select {
		case <-placed:
			isPlaced = true
		case <-time.After(ifLong(5*time.Second, time.Second)):
		}
		injected[b.injectFault()]++
	}

	ordering, payments := b.databases["ordering"], b.databases["payments"]
	checker := check.Bookstore{Ordering: ordering.DB.DB, Inventory: b.databases["inventory"].DB.DB, Payments: payments.DB.DB, InitialStock: stock}
	countUnfinished := func() int {
		// Each reservation leads to one charge, which leaves a deduplication record, as does each refund.
		reservationCount := ordering.Rows("order_statuses WHERE status <> 'outOfStock'")()
		return reservationCount + payments.Rows("payments WHERE refunded > 0")() - payments.Rows("millbus_inbox WHERE expires_at IS NOT NULL")()
	}
	testenv.WaitUntilEqual(t, 0, countUnfinished, "charges that Payments has not handled")
	var statusCounts map[string]int
	testenv.WaitUntilEqual(t, "<nil>", func() string {
		var err error
		statusCounts, err = checker.Compare()
		return fmt.Sprint(err)
	})
	refundCount := payments.Rows("payments WHERE refunded > 0")()
	t.Logf("in %v: %v, %d refunds; faults: %v", time.Since(startTime).Round(time.Second), statusCounts, refundCount, injected)
	assert.GreaterOrEqual(t, ordering.Rows("orders")(), orderCount)
	assert.True(t, refundCount > 0 || !*long, "no payment came late")
	assert.Zero(t, b.Logs.Count("dead-lettered"))
}
