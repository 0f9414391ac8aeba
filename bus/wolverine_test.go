package bus_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"uuid"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/inbox"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/transport/rabbitmq"
)

// requestID's first three groups are reversed in requestIDBytes.
const (
	requestID      = "00010203-0405-0607-0809-0a0b0c0d0e0f"
	requestIDBytes = "\x03\x02\x01\x00\x05\x04\x07\x06\x08\x09\x0a\x0b\x0c\x0d\x0e\x0f"
)

// wolverinePeer sends and receives as Wolverine 6.29.2 was observed to.
type wolverinePeer struct {
	t        *testing.T
	channel  *amqp.Channel
	queue    string
	received <-chan amqp.Delivery
}

func newWolverinePeer(t *testing.T, w *testharness.Fixture) *wolverinePeer {
	p := &wolverinePeer{t: t, channel: w.Broker.Channel(t), queue: w.Broker.Name("dotnet")}
	p.declare(p.queue)
	p.received = testenv.Must(p.channel.Consume(p.queue, "", true, false, false, false, nil))
	return p
}

func (p *wolverinePeer) declare(queue string) {
	testenv.Must(p.channel.QueueDeclare(queue, true, false, false, false, amqp.Table{"x-dead-letter-exchange": "wolverine-dead-letter-queue"}))
}

func (p *wolverinePeer) send(queue string, m amqp.Publishing) {
	headers := amqp.Table{
		"accepted-content-types": "application/json", "attempts": "0", "conversation-id": m.MessageId, "reply-uri": "rabbitmq://queue/" + p.queue,
		"sent-at": "2027-01-06 06:17:32:811140 Z", "source": "dotnet", "tenant-id": "*DEFAULT*", "wolverine-protocol-version": "1.0",
	}
	maps.Copy(headers, m.Headers)
	m.Headers, m.Type, m.ContentType = headers, cmp.Or(m.Type, testharness.EventType), cmp.Or(m.ContentType, "application/json")
	require.NoError(p.t, p.channel.Publish("", queue, false, false, m))
}

func eachWolverineFixture(t *testing.T, test func(*testing.T, *testharness.Fixture, *wolverinePeer)) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) { test(t, w, newWolverinePeer(t, w)) }, testenv.Classic)
}

func TestWolverineGetsItsAnswers(t *testing.T) {
	eachWolverineFixture(t, func(t *testing.T, w *testharness.Fixture, peer *wolverinePeer) {
		b := w.NewBus()
		bus.Alias[testharness.FollowUpEvent](b, "Dotnet.Answer")
		bus.HandleRequest(b.Listen(w.Listener(bus.Listener{})), func(ctx context.Context, tx testharness.Tx, e testharness.Event) (testharness.FollowUpEvent, error) {
			return testharness.FollowUpEvent{Key: e.Key}, cmp.Or(map[string]error{"fails": errBoom}[e.Key], testharness.Record(ctx, tx, e))
		}, retry.Any().DeadLetter())
		w.Start(b)
		ask := func(id, key string, headers amqp.Table) []any {
			peer.send(w.Queue, amqp.Publishing{MessageId: id, Expiration: "60000", Headers: headers, Body: fmt.Appendf(nil, `{"key":%q}`, key)})
			d := testenv.Receive(t, peer.received)
			assert.Equal(t, []any{id, ""}, []any{d.Headers["conversation-id"], d.Exchange})
			return []any{d.Type, d.ContentType, d.Headers["is-response"], string(d.Body)}
		}
		const prefix = "Wolverine.Runtime.RemoteInvocation."
		forReply, forAck := amqp.Table{"reply-requested": "Dotnet.Answer"}, amqp.Table{"ack-requested": "true"}
		assert.Equal(t, []any{"Dotnet.Answer", "application/json", "true", `{"key":"reply"}`}, ask(uuid.New().String(), "reply", forReply))
		for _, headers := range []amqp.Table{forReply, forAck} {
			assert.Equal(t, []any{prefix + "FailureAcknowledgement", "binary/wolverine", nil, requestIDBytes + "boom"}, ask(requestID, "fails", headers))
		}
		for range 2 {
			answer := ask(requestID, "ack", forAck)
			assert.Equal(t, []any{prefix + "Acknowledgement", "binary/wolverine", nil}, answer[:3])
			assert.Regexp(t, `^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{7}\+00:00$`, strings.TrimPrefix(answer[3].(string), requestIDBytes))
		}
		w.WaitForProcessedKeys("reply", "ack")
	})
}

func TestWolverineIsAsked(t *testing.T) {
	eachWolverineFixture(t, func(t *testing.T, w *testharness.Fixture, peer *wolverinePeer) {
		b, results := w.NewBus(testharness.SetMultiTenant), make(chan error)
		bus.RouteToQueue[testharness.AddItem](b, peer.queue)
		w.Start(b)
		ctx := bus.WithTenant(t.Context(), "acme")
		answer := func(header string, expected any, m amqp.Publishing) error {
			d := testenv.Receive(t, peer.received)
			queue := strings.TrimPrefix(d.Headers["reply-uri"].(string), "rabbitmq://queue/")
			assert.Regexp(t, `^wolverine\.response\.[0-9a-f-]{36}$`, queue)
			assert.Equal(t, []any{expected, d.MessageId}, []any{d.Headers[header], d.Headers["conversation-id"]})
			assert.InDelta(t, 15_000, testenv.Must(strconv.Atoi(d.Expiration)), 15_000)
			m.Headers = amqp.Table{"conversation-id": d.MessageId}
			peer.send(queue, m)
			peer.send(queue, m) // as a failure is
			return testenv.Receive(t, results)
		}
		request := func() {
			reply, err := b.Request[testharness.Event](ctx, testharness.AddItem{})
			results <- cmp.Or(err, errors.New(reply.Key))
		}
		go request()
		assert.EqualError(t, answer("reply-requested", testharness.EventType, amqp.Publishing{Body: []byte(`{"key":"the reply"}`)}), "the reply")
		go request()
		failure := amqp.Publishing{Type: "Wolverine.Runtime.RemoteInvocation.FailureAcknowledgement", Body: []byte(requestIDBytes + "No response")}
		assert.EqualError(t, answer("reply-requested", testharness.EventType, failure), "millbus: request: the request failed: No response")
		go func() { results <- b.Invoke(ctx, testharness.AddItem{}) }()
		assert.NoError(t, answer("ack-requested", "true", amqp.Publishing{Type: "Wolverine.Runtime.RemoteInvocation.Acknowledgement", Body: []byte(requestIDBytes)}))
	})
}

func TestWolverinesDeadlinesAndKeys(t *testing.T) {
	eachWolverineFixture(t, func(t *testing.T, w *testharness.Fixture, peer *wolverinePeer) {
		w.Ordered = true
		var isFixed atomic.Bool
		s, l := w.Consumer(bus.Listener{Retry: retry.Policy{retry.Is(errBoom).Cooldown(time.Hour), retry.Any().DeadLetter()}}, func(ctx context.Context, tx testharness.Tx, e testharness.Event) error {
			switch {
			case isFixed.Load():
				return testharness.Record(ctx, tx, e)
			case e.Data == "dead":
				return errors.New("permanent")
			}
			return errBoom
		})
		peer.send(w.Queue, amqp.Publishing{MessageId: "1", Expiration: "3000", Body: []byte(`{"data":"dead","key":"replayed"}`)})
		peer.send(w.Queue, amqp.Publishing{MessageId: "2", Expiration: "3000", Body: []byte(`{"key":"expires@k"}`)})
		peer.send(w.Queue, amqp.Publishing{MessageId: "3", Body: []byte(`{"key":"follows@k"}`)})
		testenv.WaitUntilEqual(t, inbox.Counts{Parked: 1, Waiting: 1}, func() inbox.Counts { return testenv.Must(l.Inbox.Count(t.Context())) })
		parked := testenv.Must(s.Admin().Listeners[0].Parked().Collect(t.Context(), admin.Search{}))[0]
		testenv.WaitUntilEqual(t, true, parked.Expired)
		w.WaitForDeadLetters(l.DeadLetters(), 1)
		isFixed.Store(true)
		testenv.Must(l.Inbox.SkipCooldowns(t.Context()))
		testenv.WaitUntilEqual(t, 1, testharness.Depth(l.DeadLetters()))
		testenv.Must(l.DeadLetters().Replay(t.Context(), deadletter.Selection{All: true}))
		w.WaitForProcessedKeys("replayed", "follows@k")
		assert.Equal(t, 1, w.Counted("expired")())
	})
}

func TestExpirationIsWrittenOnlyWhereItIsSafe(t *testing.T) {
	t.Parallel()
	marshal := func(deadline time.Time, more ...string) string {
		headers := contracts.Headers{contracts.HeaderDeliverBy: contracts.FormatTime(deadline)}
		for _, key := range more {
			headers[key] = "set"
		}
		return testenv.Must(rabbitmq.Marshaler{}.Marshal(contracts.Envelope{Headers: headers}.Message())).Expiration
	}
	assert.Equal(t, "1", marshal(time.Now().Add(-time.Hour)))
	assert.Empty(t, marshal(time.Now().AddDate(11, 0, 0)))
	assert.Empty(t, marshal(time.Now().Add(time.Hour), contracts.HeaderExceptionType))
}

func TestWolverineCanDeclareOurQueueAndItsRejectsAreShown(t *testing.T) {
	eachWolverineFixture(t, func(t *testing.T, w *testharness.Fixture, peer *wolverinePeer) {
		shared, letters := w.Broker.Name("shared"), w.Broker.Name("letters")
		arguments := map[string]any{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": letters, "x-delivery-limit": nil}
		b := w.NewBus(func(s *testharness.Settings) {
			s.Transport = rabbitmq.New(w.Broker.URL, rabbitmq.QuorumQueues(), rabbitmq.QueueArguments(shared, arguments))
		})
		bus.Route[testharness.FollowUpEvent](b, w.Broker.Name("out"), bus.DeclareQueues(shared))
		w.Start(b)
		peer.declare(letters)
		testenv.Must(peer.channel.QueueDeclare(shared, true, false, false, false, amqp.Table{"x-queue-type": "quorum", "x-dead-letter-exchange": "", "x-dead-letter-routing-key": letters}))
		deliveries := testenv.Must(peer.channel.Consume(shared, "", false, false, false, false, nil))
		testharness.Commit(t.Context(), t, b, testharness.FollowUpEvent{}, bus.WithID("1"))
		require.NoError(t, testenv.Receive(t, deliveries).Reject(false))

		letter := w.WaitForDeadLetters(w.InQueue(letters), 1)[0]
		assert.Equal(t, []any{"rabbitmq.rejected", "the broker dead-lettered it from " + shared + ": a consumer rejected it", 1}, []any{letter.ErrorType, letter.Error, letter.Attempts})
		assert.WithinDuration(t, time.Now(), letter.FailedAt, testenv.DefaultTimeout)
		testenv.WaitUntilEqual(t, 1, testharness.Depth(w.InQueue(letters)))
		testenv.Must(w.InQueue(letters).Replay(t.Context(), deadletter.Selection{All: true}))
		replayed := testenv.Receive(t, deliveries)
		assert.Equal(t, []any{"1", w.Broker.Name("out")}, []any{replayed.MessageId, replayed.Headers["amqp-exchange"]})
	})
}
