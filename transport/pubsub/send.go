package pubsub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

const (
	// maxMessagesPerCall keeps watermill-sql's one statement within a database's limit on arguments.
	maxMessagesPerCall = 200
	// maxConsecutiveFailures is how many of a topic's messages may fail in a row before the rest are left for later.
	maxConsecutiveFailures = 3
)

func (c *client) Send(ctx context.Context, messages []transport.Outgoing) []error {
	failAll := func(err error) []error {
		return slices.Repeat([]error{fmt.Errorf("%w: %w", transport.ErrUnavailable, err)}, len(messages))
	}
	if c.publisher == nil {
		return failAll(errors.New("pubsub.New was given no publisher"))
	}
	results, err := wake.CallWithContext(ctx, func() ([]error, error) { return c.send(ctx, messages), nil })
	if err != nil {
		return failAll(err)
	}
	return results
}

// sendOperation is one Send. It has to tell a bad message from an outage, which a Watermill Publisher does not, so it
// attributes the error to a message only if that fails by itself both before and after another has succeeded.
type sendOperation struct {
	ctx       context.Context
	publisher message.Publisher
	messages  []transport.Outgoing
	results   []error

	calls              int
	failedAt           map[int]int    // the call in which a message failed by itself
	lastSuccessByTopic map[string]int // the last call that succeeded, by topic
	lastSuccess        int
}

func (c *client) send(ctx context.Context, messages []transport.Outgoing) []error {
	s := &sendOperation{ctx: ctx, publisher: c.publisher, messages: messages, results: make([]error, len(messages)), failedAt: map[int]int{}, lastSuccessByTopic: map[string]int{}}
	byTopic := map[string][]int{}
	for i := range messages {
		byTopic[s.getTopic(i)] = append(byTopic[s.getTopic(i)], i)
	}
	for _, topic := range slices.SortedFunc(maps.Keys(byTopic), func(a, b string) int { return byTopic[a][0] - byTopic[b][0] }) {
		for chunk := range slices.Chunk(byTopic[topic], maxMessagesPerCall) {
			if !s.publish(chunk...) && len(chunk) > 1 {
				s.publishIndividually(chunk)
			}
		}
	}
	s.classifyFailures()
	if s.lastSuccess > 0 {
		c.failing.Store(nil)
	} else if len(messages) > 0 {
		c.failing.Store(new(s.results[0]))
	}
	return s.results
}

func (s *sendOperation) getTopic(i int) string {
	return cmp.Or(s.messages[i].To.Exchange, s.messages[i].To.Queue)
}

// publish sends messages of one topic, and reports whether that succeeded.
func (s *sendOperation) publish(indexes ...int) bool {
	copies := make([]*message.Message, len(indexes))
	for n, i := range indexes {
		copies[n] = toWatermillMessage(s.ctx, s.messages[i].Envelope)
	}
	topic, err := s.getTopic(indexes[0]), s.ctx.Err()
	if err == nil {
		err = s.publisher.Publish(topic, copies...)
	}
	for _, i := range indexes {
		s.results[i] = err
	}
	s.calls++
	if err == nil {
		s.lastSuccessByTopic[topic], s.lastSuccess = s.calls, s.calls
	} else if len(indexes) == 1 {
		s.failedAt[indexes[0]] = s.calls
	}
	return err == nil
}

// publishIndividually tries messages in their order. After a failure it picks at random, so that consecutive bad ones
// cannot reach maxConsecutiveFailures every time.
func (s *sendOperation) publishIndividually(indexes []int) {
	for failures := 0; len(indexes) > 0 && failures < maxConsecutiveFailures; indexes = indexes[1:] {
		if failures > 0 {
			other := rand.IntN(len(indexes))
			indexes[0], indexes[other] = indexes[other], indexes[0]
		}
		failures++
		published := s.publish(indexes[0])
		if published {
			failures = 0
		}
	}
}

func (s *sendOperation) classifyFailures() {
	for i, failedAt := range maps.Clone(s.failedAt) {
		resultErr := transport.ErrNotTaken // perhaps its whole topic fails, which can be temporary
		if s.lastSuccessByTopic[s.getTopic(i)] > failedAt {
			resultErr = transport.ErrRefused
		}
		if s.lastSuccess > failedAt && !s.publish(i) {
			s.results[i] = fmt.Errorf("%w: topic %q: %w", resultErr, s.getTopic(i), s.results[i])
		}
	}
}

// toWatermillMessage returns a message that also has its type where Watermill's cqrs package looks for it.
func toWatermillMessage(ctx context.Context, e contracts.Envelope) *message.Message {
	e.Headers = maps.Clone(e.Headers)
	if e.Type() != "" {
		e.Headers[contracts.HeaderName] = cmp.Or(e.Headers[contracts.HeaderName], e.Type())
	}
	m := e.Message()
	m.SetContext(ctx)
	return m
}
