package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/consumer"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/gotype"
	"github.com/millbus/millbus/retry"
)

// Handle registers the handler for messages of type T. Its writes, what it publishes and the message's deduplication
// record commit together, so a message has one effect however often it arrives. Each call gets a transaction of its
// own, which it must not end. Any rules given are tried before the listener's.
func Handle[Tx, T any](l *TxConsumer[Tx], handle func(ctx context.Context, tx Tx, msg T) error, rules ...retry.Rule) {
	l.addHandler(handle == nil, &executor.Registration{CallSite: getCallSite(), Mode: executor.InTransaction, Policy: rules,
		Invoker: executor.NewInvoker(func(ctx context.Context, tx Tx, messages []T) error { return handle(ctx, tx, messages[0]) })})
}

// HandleBatch is [Handle] for all the prefetched messages of type T, in one transaction. It does not wait for a
// batch to fill. A batch that fails is split until the failing message is alone, and only that one uses an attempt.
// [handler.Deliveries] describes the messages.
func HandleBatch[Tx, T any](l *TxConsumer[Tx], handle func(ctx context.Context, tx Tx, messages []T) error, rules ...retry.Rule) {
	l.addHandler(handle == nil, &executor.Registration{CallSite: getCallSite(), Mode: executor.InBatches, Policy: rules, Invoker: executor.NewInvoker(handle)})
}

// HandleNoTx registers a handler that holds no transaction or connection, for slow outside calls. It runs
// at least once, so give the message's id to the other side as an idempotency key. On a bus with a
// database, duplicates are still filtered, and the handler may end with [Bus.Finish].
func HandleNoTx[T any](l AnyConsumer, handle func(ctx context.Context, msg T) error, rules ...retry.Rule) {
	l.getConsumer().addHandler(handle == nil, &executor.Registration{CallSite: getCallSite(), Mode: executor.WithoutTransaction, Policy: rules,
		Invoker: executor.NewInvoker(func(ctx context.Context, _ any, messages []T) error { return handle(ctx, messages[0]) })})
}

func (c *Consumer) addHandler(isNil bool, registration *executor.Registration) {
	c.bus.register(registration.CallSite, func() error {
		c.registrations = append(c.registrations, registration)
		if isNil {
			return errors.New("the handler is nil")
		}
		return registration.Policy.Check()
	})
}

// defaultRuleInMemory is short, since a message that waits in memory holds a prefetch slot.
var defaultRuleInMemory = retry.Any().Cooldown(200*time.Millisecond, time.Second, 5*time.Second)

func (c *Consumer) buildHandler(r *executor.Registration) (err error) {
	if r.Names, err = c.bus.addUpcasts(&r.Decoder, c.registrations); err != nil {
		return err
	}
	r.Policy = slices.Concat(r.Policy, c.config.Retry, c.bus.config.Retry)
	r.Metrics = c.bus.telemetry.NewHandlerMetrics(c.config.Queue, r.Names[0])
	if c.bus.storage == nil && r.Policy.Check() == nil && r.Policy.WaitsLongerThan(consumer.MaxDelayInMemory) {
		return fmt.Errorf("the cooldowns for %s can add up to more than %v, the most that a listener without a database can wait",
			r.Names[0], consumer.MaxDelayInMemory)
	}
	if c.bus.storage == nil {
		r.Policy = append(r.Policy, defaultRuleInMemory)
	}
	return errors.Join(c.registry.Add(r), c.bus.config.Codecs.Validate(r.Contract()))
}

// OnDeadLetter registers a hook for messages of type T that are dead-lettered, as to mark a payment as failed. It
// commits together with the dead letter, and may publish. If it fails three times, its writes are rolled back and the
// letter is stored with the hook's error. It does not run for a body that cannot be decoded.
func OnDeadLetter[Tx, T any](l *TxConsumer[Tx], call func(ctx context.Context, tx Tx, msg T, failure deadletter.Failure) error) {
	hook := deadLetterHook{callSite: getCallSite(), invoker: executor.NewInvoker(func(ctx context.Context, tx Tx, messages []T) error {
		return call(ctx, tx, messages[0], consumer.GetFailure(ctx))
	})}
	l.bus.register(hook.callSite, func() error {
		l.hooks = append(l.hooks, hook)
		return errorUnless(call != nil, "the hook is nil")
	})
}

type deadLetterHook struct {
	invoker  executor.Invoker
	callSite string
}

func (c *Consumer) buildHook(hookIndex int) error {
	hook := &c.hooks[hookIndex].invoker
	hasSameContract := func(other executor.Invoker) bool { return gotype.IsSame(hook.Contract(), other.Contract()) }
	index := slices.IndexFunc(c.registrations, func(r *executor.Registration) bool { return hasSameContract(r.Invoker) })
	if index < 0 {
		return fmt.Errorf("%v has a dead-letter hook, and no handler on this listener", hook.Contract())
	}
	if first := slices.IndexFunc(c.hooks, func(other deadLetterHook) bool { return hasSameContract(other.invoker) }); first < hookIndex {
		return fmt.Errorf("%v already has a dead-letter hook, registered at %s", hook.Contract(), c.hooks[first].callSite)
	}
	hook.Upcasts = c.registrations[index].Upcasts
	c.registrations[index].DeadLetterHook = hook
	return nil
}
