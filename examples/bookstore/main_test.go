package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/examples/bookstore/internal/sandbox"
	"github.com/millbus/millbus/examples/bookstore/ordering"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const emma = "9780141439587"

func execute(ctx context.Context, out io.Writer, args ...string) error {
	cmd := newCommand()
	cmd.SetArgs(append([]string{}, args...))
	cmd.SetOut(out)
	cmd.SetErr(out)
	return cmd.ExecuteContext(ctx)
}

// background runs a command until the test ends, and waits for it to print ready.
func background(t *testing.T, ready string, args ...string) *testenv.Logs {
	out, done := testenv.NewLogs(t), make(chan error, 1)
	go func() { done <- execute(t.Context(), out, args...) }()
	t.Cleanup(func() { assert.NoError(t, <-done) })
	out.WaitForText(t, ready)
	return out
}

func call(t *testing.T, method, url, body string) (int, string) {
	request := testenv.Must(http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body)))
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	return response.StatusCode, string(testenv.Must(io.ReadAll(response.Body)))
}

// awaitReady returns a service's health report.
func awaitReady(t *testing.T, serviceURL string) (health string) {
	t.Helper()
	testenv.WaitUntilEqual(t, http.StatusOK, func() (status int) {
		status, health = call(t, http.MethodGet, serviceURL+"/healthz", "")
		return status
	})
	return health
}

func copyOfEmma(t *testing.T, orderingURL string) func() string {
	return func() string {
		var b ordering.BookView
		_, body := call(t, http.MethodGet, orderingURL+"/api/v1/books/"+emma, "")
		require.NoError(t, json.Unmarshal([]byte(body), &b))
		return fmt.Sprintf("%s v%d, %s v%d", b.Title, b.TitleVersion, b.Price, b.PriceVersion)
	}
}

func TestTour(t *testing.T) {
	testenv.Each(t, testenv.Engines, func(t *testing.T, store testenv.Store) {
		argLists := [][]string{{}, {"tour", "--broker", "db"}}
		if variable := map[testenv.Store]string{testenv.Postgres: servers.PostgresVariable, testenv.MySQL: servers.MySQLVariable}[store]; variable != "" {
			server := testenv.RequireEnv(t, variable)
			argLists = nil
			for _, broker := range []string{testenv.RequireEnv(t, servers.RabbitMQVariable), server, "db"} {
				argLists = append(argLists, []string{"tour", "--db", server, "--broker", broker})
			}
		}
		for _, args := range argLists {
			var out bytes.Buffer
			require.NoError(t, execute(t.Context(), &out, args...), out.String())
			assert.Contains(t, out.String(), "All 13 steps held")
		}
	})
}

func TestServe(t *testing.T) {
	t.Parallel()
	addresses := strings.Fields(background(t, "Ctrl-C", "serve").String())
	for _, url := range []string{addresses[1], addresses[3], addresses[5]} {
		awaitReady(t, url)
	}
	_, page := call(t, http.MethodGet, addresses[7], "")
	assert.Contains(t, page, "ordering.catalog-events")
}

func TestServicesOnTheirOwnAndTheTourBesideThem(t *testing.T) {
	t.Parallel()
	broker, database := testenv.StartDedicatedServer(t, servers.RabbitMQ), testenv.StartDedicatedServer(t, servers.Postgres)
	proxy := testenv.NewProxy(t, broker.URL)
	start := func(name, brokerURL string, more ...string) string {
		addr := testenv.NoServer()
		background(t, "answers on", append([]string{name, "--addr", addr, "--broker", brokerURL}, more...)...)
		awaitReady(t, "http://"+addr)
		return "http://" + addr
	}
	start("notifications", broker.URL)
	orderingDB := testenv.DatabaseOn(t, testenv.Postgres, database.URL)
	orderingURL := start("ordering", broker.URL, "--db", orderingDB.URL)
	proxy.Down()
	catalogDB := testenv.DatabaseOn(t, testenv.Postgres, database.URL)
	catalogURL := start("catalog", proxy.URL, "--db", catalogDB.URL)

	status, _ := call(t, http.MethodPut, catalogURL+"/api/v1/admin/books/"+emma+"/price", `{"price": 219.90}`)
	require.Equal(t, http.StatusNoContent, status)

	status, _ = call(t, http.MethodPost, orderingURL+"/api/v1/orders", `{"customerEmail": "a@example.com", "lines": [{"isbn": "`+emma+`", "quantity": 1}]}`)
	require.Equal(t, http.StatusCreated, status)
	testenv.WaitUntilEqual(t, 1, orderingDB.Rows("millbus_sagas"))
	testenv.WaitUntilEqual(t, 0, orderingDB.Rows("millbus_outbox"), "the command waits in Inventory's queue")

	databases := catalogDB.Rows("pg_database")()
	require.NoError(t, execute(t.Context(), io.Discard, "tour", "--db", database.URL, "--broker", broker.URL))
	assert.Equal(t, databases, catalogDB.Rows("pg_database")())
	assert.Equal(t, "Emma v1, 189.90 v1", copyOfEmma(t, orderingURL)(), "the tour's events went elsewhere")

	proxy.Up()
	testenv.WaitUntilEqual(t, "Emma v1, 219.90 v2", copyOfEmma(t, orderingURL))

	names := testenv.Must(broker.Run("rabbitmqctl", "-q", "list_queues", "name", "--no-table-headers")) +
		testenv.Must(broker.Run("rabbitmqctl", "-q", "list_exchanges", "name", "--no-table-headers"))
	assert.ElementsMatch(t, []string{
		"ordering.catalog-events", "ordering.dead-letter", "notifications.ordering-events", "notifications.dead-letter",
		"bookstore.catalog", "bookstore.ordering",
		"ordering.checkout", "ordering.checkout.dead-letter", "inventory.commands", "inventory.queries", "payments.commands",
	}, slices.DeleteFunc(strings.Fields(names), func(name string) bool { return strings.HasPrefix(name, "amq.") }))
}

func startSandbox(t *testing.T, options sandbox.Options) *sandbox.Sandbox {
	options.Config.Logger = testenv.NewLogs(t).Logger()
	s, err := sandbox.Start(t.Context(), options)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return s
}

func TestRequests(t *testing.T) {
	t.Parallel()
	s := startSandbox(t, sandbox.Options{})
	books, orders := s.CatalogURL+"/api/v1/admin/books", s.OrderingURL+"/api/v1/orders"
	order := func(lines string) string { return `{"customerEmail": "a@example.com", "lines": [` + lines + `]}` }
	for _, c := range []struct {
		method, url, body string
		status            int
		answer            string
	}{
		{"POST", books, "\uFEFF" + `{"ISBN": "1234567890123", "Title": " Şiir ", "Price": "12.5", "Currency": "eur"}`, 201, `"title":"Şiir","price":12.50,"currency":"EUR"`},
		{"POST", books, `{"isbn": "` + emma + `", "title": "Emma", "price": 1, "currency": "TRY"}`, 409, "exists"},
		{"POST", books, `{"isbn": "123", "title": "A", "price": 1, "currency": "TRY"}`, 400, "13 digits"},
		{"POST", books, `{"isbn": "1234567890124", "title": "A", "price": 1}`, 400, "currency"},
		{"POST", books, `{"isbn":`, 400, "JSON"},
		{"PUT", books + "/" + emma + "/price", `{"price": -1}`, 400, "above 0"},
		{"PUT", books + "/" + emma + "/price", `{"price": 1e999999999}`, 400, "below"},
		{"PUT", books + "/" + emma + "/price", `{}`, 400, "price"},
		{"PUT", books + "/" + emma + "/title", `{"title": "a\u0000b"}`, 400, "title"},
		{"PUT", books + "/0000000000000/title", `{"title": "A"}`, 404, "no book"},
		{"PUT", books + "/%00/price", `{"price": 1}`, 404, "no book"},
		{"PUT", books + "/" + emma + "/title", `{"title": "Emma: A Novel"}`, 204, ""},
		{"GET", s.OrderingURL + "/api/v1/books/0000000000000", "", 404, "no book"},
		{"POST", orders, order(`{"isbn": "` + emma + `", "quantity": 2}, {"isbn": "9780141439549", "quantity": 1}`), 201, `"total":629.70`},
		{"POST", orders, order(`{"isbn": "0000000000000", "quantity": 1}`), 404, "no book"},
		{"POST", orders, order(`{"isbn": "` + emma + `", "quantity": 0}`), 400, "quantity"},
		{"POST", orders, order(""), 400, "lines"},
		{"POST", orders, `{"card": "4242"}`, 400, "card must be"},
		{"GET", orders + "/00000000-0000-0000-0000-000000000000", "", 404, "no order"},
		{"GET", orders + "/%00", "", 404, "no order"},
		{"PUT", s.InventoryURL + "/api/v1/admin/stock/1234567890123", `{"available": 7}`, 204, ""},
		{"PUT", s.InventoryURL + "/api/v1/admin/stock/1234567890123", `{"available": -1}`, 400, "available"},
		{"GET", s.InventoryURL + "/api/v1/stock/1234567890123", "", 200, `{"available":7}`},
		{"GET", s.InventoryURL + "/api/v1/stock/%00", "", 404, "no book"},
		{"POST", orders, `{"customerEmail": "nobody"}`, 400, "customerEmail"},
	} {
		status, answer := call(t, c.method, c.url, c.body)
		assert.Equal(t, c.status, status, c.body)
		assert.Contains(t, answer, c.answer)
	}
	testenv.WaitUntilEqual(t, "Emma: A Novel v2, 189.90 v1", copyOfEmma(t, s.OrderingURL))
}

func TestBooksThatAreAddedAndAtOnceRepricedLeaveNoDeadLetter(t *testing.T) {
	t.Parallel()
	const books, clients = 1000, 8
	broker := testenv.StartDedicatedServer(t, servers.RabbitMQ)
	catalogDB, orderingDB := testenv.NewDatabase(t, testenv.Postgres), testenv.NewDatabase(t, testenv.Postgres)
	var catalogs []string
	for range 2 {
		for name, db := range map[string]*testenv.Database{"catalog": catalogDB, "ordering": orderingDB} {
			addr := testenv.NoServer()
			background(t, "answers on", name, "--addr", addr, "--broker", broker.URL, "--db", db.URL)
			if db == catalogDB {
				catalogs = append(catalogs, "http://"+addr+"/api/v1/admin/books")
			}
		}
	}
	var group sync.WaitGroup
	for client := range clients {
		group.Go(func() {
			for n := client; n < books; n += clients {
				isbn := fmt.Sprint(1000000000000 + n)
				added, _ := call(t, http.MethodPost, catalogs[client%2], `{"isbn": "`+isbn+`", "title": "A", "price": 1, "currency": "TRY"}`)
				repriced, _ := call(t, http.MethodPut, catalogs[1-client%2]+"/"+isbn+"/price", `{"price": 2}`)
				assert.Equal(t, [2]int{http.StatusCreated, http.StatusNoContent}, [2]int{added, repriced})
			}
		})
	}
	group.Wait()
	testenv.WaitUntilEqual(t, books, orderingDB.Rows("books WHERE price_version = 2"))
	dead := testenv.Must(testenv.BrokerAt(t, testenv.Classic, broker.URL).Channel(t).QueueDeclarePassive("ordering.dead-letter", true, false, false, false, nil))
	assert.Zero(t, dead.Messages)
}

func TestCheckoutOutcomesAndTheSalesReport(t *testing.T) {
	t.Parallel()
	logs := testenv.NewLogs(t)
	s := testenv.Must(sandbox.Start(t.Context(), sandbox.Options{Config: bus.Config{Logger: logs.Logger()}, PaymentTimeout: time.Hour}))
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	expectStatus := func(card string, quantity int, expected string) {
		var placed contracts.OrderPlaced
		_, answer := call(t, http.MethodPost, s.OrderingURL+"/api/v1/orders", fmt.Sprintf(
			`{"customerEmail": "a@example.com", "card": %q, "lines": [{"isbn": %q, "quantity": %d}, {"isbn": "9780141439549", "quantity": 1}]}`, card, emma, quantity))
		require.NoError(t, json.Unmarshal([]byte(answer), &placed))
		testenv.WaitUntilEqual(t, true, func() bool {
			_, answer = call(t, http.MethodGet, s.OrderingURL+"/api/v1/orders/"+placed.OrderID, "")
			return strings.Contains(answer, expected)
		}, expected)
	}
	expectStatus("ok", 101, "outOfStock")
	expectStatus("slow", 1, "confirmed")
	_, stock := call(t, http.MethodGet, s.InventoryURL+"/api/v1/stock/9780141439549", "")
	assert.JSONEq(t, `{"available": 99}`, stock)
	expectStatus("gatewayError", 1, "stockReserved")
	testenv.WaitUntilEqual(t, 1, testharness.Depth(s.Payments.Commands.DeadLetters()))

	require.NoError(t, s.Ordering.InTx(t.Context(), func(ctx context.Context, tx *sqlx.Tx) error {
		_, err := tx.ExecContext(ctx, "UPDATE orders SET placed_at = ?", time.Now().UTC().AddDate(0, 0, -1).Format(time.RFC3339))
		return err
	}))
	require.NoError(t, s.Ordering.Admin().RunSchedule(t.Context(), "daily-sales-report"))
	logs.WaitForText(t, "order_count=1 totals=map[TRY:439.8]")

	require.NoError(t, s.Inventory.Stop())
	status, _ := call(t, http.MethodGet, s.OrderingURL+"/api/v1/books/"+emma+"/availability", "")
	assert.Equal(t, http.StatusGatewayTimeout, status)
}
