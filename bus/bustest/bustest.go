// Package bustest tests a service's handlers with no servers and no sleeps. A [Kit] is the transport of the
// buses under test, which run as they do in production, on SQLite or on any database of yours.
//
//	k := bustest.New(t)
//	b, err := orders.New(k.DB(), k)
//	k.Start(b)
//	k.Deliver(PaymentTaken{Order: 7})
//	shipped := bustest.Published[ShipOrder](k)
//
// Each call that sets messages moving returns once every bus is idle. Time passes only through
// [Kit.Advance]. [Kit.SkipCooldowns] and [Kit.SendScheduled] end single waits early.
package bustest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/inbox"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/local"
)

// T is the part of [testing.T] that a kit uses.
type T interface {
	Helper()
	Cleanup(func())
	Fatalf(format string, args ...any)
}

// Kit is a [transport.Transport] for one test. What its buses publish reaches their own listeners, and
// is recorded whether or not a queue takes it.
type Kit struct {
	*recorder
	t      T
	dir    string
	client transport.Client
	tenant string // empty for all
}

// New returns a kit that is removed after the test.
func New(t T) *Kit {
	t.Helper()
	k := &Kit{t: t}
	var err error
	k.dir, err = os.MkdirTemp("", "bustest")
	k.check(err)
	t.Cleanup(func() { _ = os.RemoveAll(k.dir) })
	k.recorder = &recorder{inner: local.New(filepath.Join(k.dir, "queues.db")), clock: newClock()}
	k.client, err = k.inner.Open("bustest", slog.Default())
	k.check(err)
	t.Cleanup(func() { _ = k.client.Close() })
	return k
}

// DB returns a new, empty SQLite database.
func (k *Kit) DB() *sqlx.DB {
	k.t.Helper()
	db, err := sqlite.Open(filepath.Join(k.dir, rand.Text()+".db"))
	k.check(err)
	k.t.Cleanup(func() { _ = db.Close() })
	return db
}

// ForTenant returns a view of the kit in which [Kit.Deliver] and [Request] send for a tenant, and [Published] returns only
// that tenant's messages.
func (k *Kit) ForTenant(tenant string) *Kit {
	view := *k
	view.tenant = tenant
	return &view
}

func (k *Kit) addTenant(options []bus.PublishOption) []bus.PublishOption {
	if k.tenant == "" {
		return options
	}
	return append([]bus.PublishOption{bus.WithHeader(contracts.HeaderTenantID, k.tenant)}, options...)
}

// Service is a bus, or a type that embeds one.
type Service interface {
	Start(context.Context) error
	Stop() error
}

// Start starts buses that were made on the kit, and stops them after the test.
func (k *Kit) Start(services ...Service) {
	k.t.Helper()
	for _, s := range services {
		k.check(s.Start(context.Background()))
		k.t.Cleanup(func() { k.check(s.Stop()) })
	}
}

// Deliver sends a message and settles. If a started bus has a route for its type, the message follows that route,
// and the test fails unless a queue takes it. Otherwise it goes to each listener that has a handler for it. To
// deliver a duplicate, use one [bus.WithID] twice.
func (k *Kit) Deliver(msg any, options ...bus.PublishOption) {
	k.t.Helper()
	options = k.addTenant(options)
	var routed, direct []transport.Outgoing
	var firstErr error
	for _, b := range k.attached() {
		envelope, queues, err := b.NewEnvelope(context.Background(), msg, options)
		if err != nil {
			firstErr = cmp.Or(firstErr, err)
			continue
		}
		for _, queue := range queues {
			if !slices.ContainsFunc(direct, func(m transport.Outgoing) bool { return m.To.Queue == queue }) { // replicas share a queue
				direct = append(direct, transport.Outgoing{Envelope: envelope, To: transport.Destination{Queue: queue}})
			}
		}
		if len(routed) == 0 { // replicas and other senders have the same routes
			for _, to := range b.ListDestinations(msg, options) {
				to.AllowNoSubscriber = false
				routed = append(routed, transport.Outgoing{Envelope: envelope, To: to})
			}
		}
	}
	switch {
	case len(direct) == 0:
		k.check(cmp.Or(firstErr, fmt.Errorf("no bus that was started has a handler for %T", msg)))
	case len(routed) == 0:
		k.check(cmp.Or(k.client.Send(context.Background(), direct)...))
	default:
		if results := k.client.Send(context.Background(), routed); !slices.Contains(results, nil) {
			k.check(fmt.Errorf("the route of %T leads to no listener: %w", msg, errors.Join(results...)))
		}
	}
	k.Settle()
}

// Published settles, and returns the messages of type M that have been sent so far, in order.
func Published[M any](k *Kit) (messages []M) {
	k.t.Helper()
	k.Settle()
	decoder := executor.NewDecoder[M]()
	unnamed := errors.New("no bus was started")
	for _, b := range k.attached() {
		var name string
		if name, unnamed = b.NameOf(reflect.TypeFor[M]()); unnamed != nil {
			continue
		}
		for _, e := range k.sentAs(name) {
			if k.tenant != "" && e.Tenant() != k.tenant {
				continue
			}
			msg, _, err := decoder.Decode(context.Background(), b.Reader, e)
			k.check(err)
			messages = append(messages, msg.(M))
		}
		break
	}
	k.check(unnamed)
	return messages
}

// SkipCooldowns gives each message that is cooling down or snoozed its next attempt, and settles. It returns how many
// there were, so a loop that waits for 0 runs the retry rules, and the limit on snoozes, to their end.
func (k *Kit) SkipCooldowns() (skipped int) {
	k.t.Helper()
	k.Settle()
	cooldowns := k.clock.takeTimers(func(t *timer) bool { return t.isCooldown })
	k.eachInbox(func(box *inbox.Inbox) error {
		count, err := box.SkipCooldowns(context.Background())
		skipped += count
		return err
	})
	for _, cooldown := range cooldowns {
		cooldown.fire()
	}
	k.Settle()
	return skipped + len(cooldowns)
}

// Parked settles, and returns the messages that are cooling down in an inbox, each with the number that
// wait behind it for their key.
func (k *Kit) Parked() []inbox.ParkedMessage {
	k.t.Helper()
	k.Settle()
	return k.listParked()
}

func (k *Kit) listParked() (parked []inbox.ParkedMessage) {
	k.t.Helper()
	k.eachInbox(func(box *inbox.Inbox) error {
		more, err := box.Parked(context.Background(), noLimit)
		parked = append(parked, more...)
		return err
	})
	return parked
}

// DeadLetters settles, and returns the dead letters of every listener.
func (k *Kit) DeadLetters() (letters []deadletter.Letter) {
	k.t.Helper()
	k.Settle()
	for _, l := range k.listListeners() {
		more, err := l.DeadLetters.List(context.Background(), deadletter.Selection{Limit: noLimit})
		k.check(err)
		letters = append(letters, more...)
	}
	return letters
}

// Scheduled settles, and returns the messages that wait for their time, the soonest first.
func (k *Kit) Scheduled() (messages []outbox.Message) {
	k.t.Helper()
	k.Settle()
	for _, s := range k.schedule() {
		messages = append(messages, s.Message)
	}
	return messages
}

// SendScheduled sends the messages that are due within a time from now, the soonest first, and settles
// after each. Those that handlers schedule meanwhile are left for the next call.
func (k *Kit) SendScheduled(within time.Duration) {
	k.t.Helper()
	k.Settle()
	for _, s := range k.schedule() {
		if s.DueIn <= within {
			_, err := s.outbox.SendNow(context.Background(), s.Seq)
			k.check(err)
			k.Settle()
		}
	}
}

type scheduled struct {
	outbox.Message
	outbox *outbox.Outbox
}

func (k *Kit) schedule() (all []scheduled) {
	k.t.Helper()
	type rowKey struct {
		id  string
		seq int64
	}
	isListed := map[rowKey]bool{} // replicas share an outbox
	for _, b := range k.attached() {
		if b.Outbox != nil {
			messages, err := b.Outbox.Scheduled(context.Background(), 0, noLimit)
			k.check(err)
			for _, m := range messages {
				if key := (rowKey{m.ID, m.Seq}); !isListed[key] {
					all, isListed[key] = append(all, scheduled{m, b.Outbox}), true
				}
			}
		}
	}
	slices.SortStableFunc(all, func(a, b scheduled) int { return cmp.Compare(a.DueIn, b.DueIn) })
	return all
}

const noLimit = math.MaxInt32 - 1

func (k *Kit) eachInbox(visit func(*inbox.Inbox) error) {
	k.t.Helper()
	for _, l := range k.listListeners() {
		if l.Inbox != nil {
			k.check(visit(l.Inbox))
		}
	}
}

// listListeners returns one listener for each queue, since replicas share its messages. It prefers that of a running bus.
func (k *Kit) listListeners() (listeners []*admin.Listener) {
	for _, b := range k.attached() {
		for _, l := range b.Listeners {
			index := slices.IndexFunc(listeners, func(other *admin.Listener) bool { return other.Queue == l.Queue })
			if index < 0 {
				listeners = append(listeners, l)
			} else if b.IsRunning() {
				listeners[index] = l
			}
		}
	}
	return listeners
}

func (k *Kit) check(err error) {
	if err != nil {
		k.t.Helper()
		k.t.Fatalf("bustest: %v", err)
	}
}
