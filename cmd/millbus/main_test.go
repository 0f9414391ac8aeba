package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transport"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// cli runs commands with some arguments that they all have.
type cli struct {
	t      *testing.T
	common []string
}

func brokerURL(w *testharness.Fixture) string {
	if w.Broker.Kind == testenv.Local {
		return "local:" + w.Broker.URL
	}
	return w.Broker.URL
}

func on(t *testing.T, w *testharness.Fixture) cli {
	return cli{t, []string{"--db", w.DB.URL, "--broker", brokerURL(w)}}
}

func (c cli) run(expectedCode int, args ...string) (out, errOut string) {
	c.t.Helper()
	var stdout bytes.Buffer
	var stderr testenv.Logs
	code := run(c.t.Context(), slices.Concat(args, c.common), strings.NewReader(""), &stdout, &stderr)
	require.Equal(c.t, expectedCode, code, "%v: %s%s", args, &stdout, &stderr)
	return stdout.String(), stderr.String()
}

func decode[T any](c cli, expectedCode int, args ...string) (value T) {
	c.t.Helper()
	out, _ := c.run(expectedCode, append(args, "--json")...)
	require.NoError(c.t, json.Unmarshal([]byte(out), &value), out)
	return value
}

type objects = []map[string]any

func TestDeadLetters(t *testing.T) {
	test := func(inTable bool) func(*testing.T, *testharness.Fixture) {
		return func(t *testing.T, w *testharness.Fixture) {
			var fixed atomic.Bool
			_, l := w.Consumer(bus.Listener{DeadLettersInTable: inTable, Retry: retry.Policy{retry.Any().DeadLetter()}}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
				if !fixed.Load() {
					return errors.New("no stock of " + e.Key + " \x1b[2J\u009b\u202e")
				}
				return testharness.Record(ctx, tx, e)
			})
			w.Send(testharness.Keys(5)...)
			w.SendRaw(contracts.Envelope{ID: "odd\x1b]0;\a", Headers: contracts.Headers{"x\r": "\x7f"}, Body: []byte("\xff\x1b[H")})
			w.WaitForDeadLetters(l.DeadLetters(), 6)
			c := on(t, w)
			if !inTable {
				c.common = []string{"--broker", brokerURL(w), "--queue", w.Queue + ".dead-letter"}
			}
			settled := func(depth int) { testenv.WaitUntilEqual(t, depth, testharness.Depth(l.DeadLetters())) }

			for _, args := range [][]string{{"list"}, {"list", "--json"}, {"groups"}, {"export"}, {"show", "k000001"}, {"show", "--error", "no type"}, {"discard", "--all", "--dry-run"}} {
				out, errOut := c.run(0, append([]string{"dlq"}, args...)...)
				assert.NotRegexp(t, "[\x1b\a\r\x7f\u009b\u202e]", out+errOut, args)
				assert.NotEmpty(t, out)
				settled(6)
			}
			odd := decode[objects](c, 0, "dlq", "list", "--limit", "1000", "--error", "missingtype")
			assert.Equal(t, map[string]any{"base64": "/xtbSA=="}, odd[0]["body"])
			assert.Equal(t, "odd\x1b]0;\a", odd[0]["id"])
			settled(6)
			assert.Empty(t, decode[objects](c, 0, "dlq", "list", "--older-than", "7d"))
			settled(6)
			for _, filter := range [][]string{{"--id", "k000003"}, {"--body", "K000003"}} {
				found := decode[objects](c, 0, append([]string{"dlq", "list"}, filter...)...)
				require.Len(t, found, 1)
				assert.Equal(t, "k000003", found[0]["id"])
				settled(6)
			}
			_, note := c.run(0, "dlq", "list", "--limit", "2")
			assert.Contains(t, note, "first 2 of 6")
			settled(6)
			groups := decode[[]deadletter.Group](c, 0, "dlq", "groups")
			require.Len(t, groups, 2)
			assert.Equal(t, 5, groups[0].Count)
			settled(6)
			assert.Equal(t, 6, *decode[[]admin.Status](c, needsAttention, "status")[0].Listeners[0].DeadLetters)

			c.run(badUsage, "dlq", "discard")
			c.run(badUsage, "dlq", "discard", "--type", "", "--newer-than", "1h")
			c.run(failed, "dlq", "discard", "--id", "nobody")
			settled(6)
			_, log := c.run(0, "dlq", "discard", "--id", "k000000")
			assert.Regexp(t, "dead letter discarded.*k000000", log)
			settled(5)
			c.run(0, "dlq", "discard", "--group", groups[1].ID)
			settled(4)
			fixed.Store(true)
			out, _ := c.run(0, "dlq", "replay", "--all")
			assert.Equal(t, "4 dead letters replayed\n", out)
			w.WaitForProcessedKeys(testharness.Keys(5)[1:]...)
			out, _ = on(t, w).run(0, "status")
			assert.Contains(t, out, "Nothing needs attention")
		}
	}
	t.Run("table", func(t *testing.T) { testharness.EachStore(t, test(true), testenv.Engines...) })
	t.Run("queue", func(t *testing.T) { testharness.EachTransport(t, test(false)) })
}

// cancelling ends a context at the first line of a log.
type cancelling struct{ cancel func() }

func (c cancelling) Write(p []byte) (int, error) {
	c.cancel()
	return len(p), nil
}

func TestInterruptedReplayLosesNothing(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		target := w.Broker.Name("target")
		w.Declare()
		require.NoError(t, w.Broker.Client(t).Prepare(t.Context(), transport.Topology{Queues: []transport.Queue{{Name: target}}}))
		keys := testharness.Keys(2500)
		var letters []contracts.Envelope
		for _, key := range keys {
			letters = append(letters, deadletter.Letter{Envelope: testharness.Envelope(key), Failure: deadletter.Failure{Origin: deadletter.FormatQueueURI("any", target)}}.ToEnvelope())
		}
		w.SendRaw(letters...)
		testenv.WaitUntilEqual(t, len(keys), testharness.Depth(w.InQueue(w.Queue)))
		args := []string{"dlq", "replay", "--all", "--broker", brokerURL(w), "--queue", w.Queue}

		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		require.Equal(t, failed, run(ctx, args, nil, &bytes.Buffer{}, cancelling{cancel}))
		testenv.WaitUntilEqual(t, true, func() bool {
			return testharness.Depth(w.InQueue(w.Queue))()+testharness.Depth(w.InQueue(target))() >= len(keys)
		})
		var ids []string
		testenv.WaitUntilEqual(t, keys, func() []string { // the broker takes a moment to put back what the first run held
			run(t.Context(), args, nil, &bytes.Buffer{}, &testenv.Logs{})
			for _, letter := range testenv.Must(w.InQueue(target).List(t.Context(), deadletter.Selection{Limit: 10_000})) {
				ids = append(ids, letter.ID)
			}
			return slices.Compact(slices.Sorted(slices.Values(ids)))
		})
	})
}

func TestOutboxAndRelay(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		s, c := w.Service(func(s *testharness.Settings) { s.Relay.Disabled = true }), on(t, w)
		w.Start(s)
		w.Publish(s, "a", "b", "c")
		assert.Equal(t, "due", decode[objects](c, 0, "outbox", "list")[0]["state"])
		assert.Equal(t, 0, decode[map[string]int](c, 0, "outbox", "discard", "--all")["done"], "only held messages can be discarded")
		assert.Equal(t, 0, decode[map[string]int](c, 0, "relay", "--once")["sent"])

		held := decode[objects](c, 0, "outbox", "list", "--held", "--error", "NO QUEUE", "--type", testharness.EventType)
		require.Len(t, held, 3)
		out, _ := c.run(needsAttention, "status")
		assert.Contains(t, out, "3 held messages")
		c.run(badUsage, "outbox", "discard")
		assert.Len(t, decode[objects](c, 0, "outbox", "discard", "--all", "--dry-run"), 3)
		_, log := c.run(0, "outbox", "discard", "--id", held[0]["id"].(string))
		assert.Contains(t, log, held[0]["id"])

		w.Declare()
		assert.Equal(t, 2, decode[map[string]int](c, 0, "outbox", "retry", "--newer-than", "1h")["done"])
		background(t, "Relaying", append([]string{"relay"}, c.common...)...)
		testenv.WaitUntilEqual(t, 2, testharness.Depth(w.InQueue(w.Queue)))

		w.Start(w.Service(func(s *testharness.Settings) { s.Service = "second" }))
		_, problem := c.run(badUsage, "outbox", "list")
		assert.Contains(t, problem, "choose with --service: second, test")
	}, testenv.Engines...)
}

func TestScheduled(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		s, c := w.Service(func(s *testharness.Settings) { s.Relay.Disabled = true }), on(t, w)
		w.Start(s)
		w.Declare()
		for _, id := range []string{"a", "b", "c"} {
			require.NoError(t, s.InTx(t.Context(), func(ctx context.Context, tx testharness.Tx) error {
				return s.Publish(ctx, tx, testharness.Event{}, bus.WithID(id), bus.WithKey("k"), bus.WithDelay(time.Hour))
			}))
		}
		listed := decode[objects](c, 0, "scheduled", "list")
		require.Len(t, listed, 3)
		assert.Equal(t, "k", listed[0]["key"])
		assert.InDelta(t, 3600, listed[0]["due_in_seconds"], 120)
		assert.Empty(t, decode[objects](c, 0, "outbox", "list", "--waiting"))
		c.run(badUsage, "scheduled", "cancel")
		c.run(0, "scheduled", "cancel", "--id", "a")
		c.run(0, "scheduled", "send", "--id", "b")
		assert.Equal(t, 1, decode[map[string]int](c, 0, "relay", "--once")["sent"])
		assert.Equal(t, 1, *decode[[]admin.Status](c, 0, "status")[0].Scheduled)
	}, testenv.Engines...)
}

func background(t *testing.T, ready string, args ...string) string {
	out, done := testenv.NewLogs(t), make(chan int, 1)
	go func() { done <- run(t.Context(), args, nil, out, out) }()
	t.Cleanup(func() { assert.Zero(t, <-done) })
	out.WaitForText(t, ready)
	return out.String()
}

func TestMigrate(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		c := cli{t, []string{"--db", w.DB.URL, "--table-prefix", "ours_"}}
		out, _ := c.run(0, "migrate", "apply", "--dry-run")
		assert.Contains(t, out, "ours_outbox")
		c.run(needsAttention, "migrate", "check")
		c.run(failed, "status")
		applied := decode[map[string]int](c, 0, "migrate", "apply")
		assert.Equal(t, applied["version"], applied["applied"])
		c.run(0, "migrate", "check")
		dir := t.TempDir()
		c.run(0, "migrate", "sql", "--dir", dir)
		assert.Contains(t, string(testenv.Must(os.ReadFile(filepath.Join(dir, "001_millbus_init.up.sql")))), "ours_outbox")
	}, testenv.Engines...)
}

func TestUIAnswersOnlyOnLoopback(t *testing.T) {
	w := testharness.OnStore(t, testenv.SQLite)
	w.Start(w.Service())
	t.Setenv("MILLBUS_DB", w.DB.URL)
	cli{t: t}.run(badUsage, "ui", "--addr", ":0")
	url := regexp.MustCompile(`http://\S+`).FindString(background(t, "http://", "ui", "--addr", "127.0.0.1:0"))
	for host, expected := range map[string]int{"": http.StatusOK, "localhost:1": http.StatusOK, "shop.example": http.StatusForbidden} {
		request := testenv.Must(http.NewRequest(http.MethodGet, url, nil))
		request.Host, request.Close = host, true
		response, err := http.DefaultClient.Do(request)
		require.NoError(t, err)
		assert.Equal(t, expected, response.StatusCode, host)
		require.NoError(t, response.Body.Close())
	}
}

func TestUsage(t *testing.T) {
	t.Setenv("MILLBUS_BROKER", "amqp://user:sesame@"+testenv.NoServer())
	c, missing := cli{t: t}, filepath.Join(t.TempDir(), "typo.db")
	for _, args := range [][]string{{"nonsense"}, {"dlq", "nonsense"}, {"status"}, {"dlq", "list", "--limit", "-1"}, {"dlq", "list", "--older-than", "0s"}} {
		c.run(badUsage, args...)
	}
	c.run(failed, "status", "--db", "sqlite:"+missing)
	assert.NoFileExists(t, missing)
	out, problem := c.run(failed, "dlq", "list", "--json", "--queue", "q")
	assert.Empty(t, out)
	help, _ := c.run(0, "dlq", "list", "--help")
	assert.NotContains(t, help+problem, "sesame")
	out, _ = c.run(0, "completion", "bash")
	assert.Contains(t, out, "millbus")
	out, _ = c.run(0, "migrate", "sql", "--for", "mysql")
	assert.Contains(t, out, "InnoDB")
}
