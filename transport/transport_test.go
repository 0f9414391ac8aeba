package transport_test

import (
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/tests"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/transport"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// TestWatermillSuite runs the tests of Watermill's suite that apply to a queue: it is persistent and has
// consumer groups, and keeps order while one message is unsettled at a time. It delivers at least once,
// and does not give a new queue old messages. The others would skip themselves.
func TestWatermillSuite(t *testing.T) {
	type test func(*testing.T, tests.TestContext, tests.PubSubConstructor)
	unordered := map[string]test{
		"PublishSubscribe":                  tests.TestPublishSubscribe,
		"ConcurrentSubscribe":               tests.TestConcurrentSubscribe,
		"ConcurrentSubscribeMultipleTopics": tests.TestConcurrentSubscribeMultipleTopics,
		"ResendOnError":                     tests.TestResendOnError,
		"ContinueAfterSubscribeClose":       tests.TestContinueAfterSubscribeClose,
		"ConcurrentClose":                   tests.TestConcurrentClose,
		"ContinueAfterErrors":               tests.TestContinueAfterErrors,
		"PublisherClose":                    tests.TestPublisherClose,
		"Topic":                             tests.TestTopic,
		"MessageCtx":                        tests.TestMessageCtx,
		"SubscribeCtx":                      tests.TestSubscribeCtx,
	}
	ordered := map[string]test{"NoAck": tests.TestNoAck, "PublishSubscribeInOrder": tests.TestPublishSubscribeInOrder}

	testenv.Each(t, testenv.Transports, func(t *testing.T, kind testenv.Transport) {
		broker := testenv.NewBroker(t, kind)
		context := func(inOrder bool) tests.TestContext {
			return tests.TestContext{TestID: tests.NewTestID(), Features: tests.Features{
				Persistent: true, ConsumerGroups: true, ForceShort: true,
				GuaranteedOrder: inOrder, GuaranteedOrderWithSingleSubscriber: inOrder,
				GenerateTopicFunc: func(c tests.TestContext) string { return broker.Name(string(c.TestID)) },
			}}
		}
		open := func(t *testing.T, queue transport.Queue) (message.Publisher, message.Subscriber) {
			client := broker.Client(t)
			subscriber := client.Subscriber(queue)
			t.Cleanup(func() { _ = subscriber.Close() }) // the suite leaves some open
			return client, subscriber
		}
		for prefetch, suite := range map[int]map[string]test{32: unordered, 1: ordered} {
			for name, run := range suite {
				t.Run(name, func(t *testing.T) {
					run(t, context(prefetch == 1), func(t *testing.T) (message.Publisher, message.Subscriber) {
						return open(t, transport.Queue{Prefetch: prefetch})
					})
				})
			}
		}
		t.Run("ConsumerGroups", func(t *testing.T) {
			tests.TestConsumerGroups(t, context(false), func(t *testing.T, group string) (message.Publisher, message.Subscriber) {
				return open(t, transport.Queue{Name: broker.Name(group), Prefetch: 32})
			})
		})
	})
}

func FuzzParseDestination(f *testing.F) {
	for _, seed := range []string{"exchange/a", "queue/a%2Fb?declare=a%2Fb", "exchange/a?declare=b&declare=c&subscriber=optional", "queue/", "%"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		parsed, err := transport.ParseDestination(text)
		if err != nil {
			if parsed = (transport.Destination{Exchange: text, Declare: []string{text}}); parsed.Check() != nil {
				return
			}
		}
		again, err := transport.ParseDestination(parsed.String())
		require.NoError(t, err)
		require.True(t, parsed.Equal(again), "%+v became %+v", parsed, again)
	})
}
