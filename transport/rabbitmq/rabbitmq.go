// Package rabbitmq is the transport for RabbitMQ 3.10 and later. It speaks Wolverine's envelope, counts
// a message as sent only once it is confirmed and routed, and reconnects by itself.
//
//	rabbitmq.New("amqps://shop:secret@mq1.example.com/", rabbitmq.QuorumQueues())
package rabbitmq

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/url"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/produce"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/transport"
)

// Option changes the transport's defaults.
type Option func(*settings)

type settings struct {
	urls           []string
	tls            *tls.Config
	queueType      queueType // unknownType for the virtual host's default
	getCredentials func(context.Context) (username, password string, err error)
	verifyOnly     bool
	queueArguments map[string]amqp.Table
}

// New returns the transport for the broker at an amqp:// or amqps:// URL.
func New(url string, options ...Option) transport.Transport { return newSettings(url, options) }

func newSettings(url string, options []Option) settings {
	s := settings{urls: []string{url}, queueArguments: map[string]amqp.Table{}}
	for _, option := range options {
		option(&s)
	}
	return s
}

// OtherNodes names more nodes of the same cluster, to be tried in order.
func OtherNodes(urls ...string) Option {
	return func(s *settings) { s.urls = append(s.urls, urls...) }
}

// TLS sets the configuration for amqps:// URLs, such as a private CA or a client certificate.
func TLS(config *tls.Config) Option { return func(s *settings) { s.tls = config } }

// QuorumQueues declares new queues as quorum queues, whatever the virtual host's default type.
func QuorumQueues() Option { return func(s *settings) { s.queueType = quorumType } }

// ClassicQueues declares new queues as classic queues, even if the virtual host's default type is quorum.
func ClassicQueues() Option { return func(s *settings) { s.queueType = classicType } }

// QueueArguments declares one queue with further arguments, such as those that another framework expects of it. A nil
// value leaves out one of Millbus's own.
func QueueArguments(queue string, arguments map[string]any) Option {
	return func(s *settings) { s.queueArguments[queue] = maps.Clone(arguments) }
}

// Credentials calls get before each connection attempt, and uses its result in place of the URL's username and
// password, so they can rotate without a restart. Calls can be concurrent. An error counts as an outage, and is logged.
func Credentials(get func(ctx context.Context) (username, password string, err error)) Option {
	return func(s *settings) { s.getCredentials = get }
}

// VerifyOnly creates and binds nothing, for accounts that may not. It checks the exchanges and queues as far as the
// account's permissions allow; AMQP offers no way to check a binding.
func VerifyOnly() Option { return func(s *settings) { s.verifyOnly = true } }

func (s settings) Open(name string, log *slog.Logger) (transport.Client, error) {
	var errs []error
	for i := range s.urls {
		errs = append(errs, s.validateURL(s.urls[i]))
	}
	for queue, arguments := range s.queueArguments {
		if err := arguments.Validate(); err != nil {
			errs = append(errs, fmt.Errorf("rabbitmq.QueueArguments for %.255q: %w", queue, err))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	c := &client{
		dialer:      &dialer{settings: s, name: name},
		topology:    &topology{settings: s, log: log},
		log:         log,
		dialLock:    make(chan struct{}, 1),
		monitorLock: make(chan struct{}, 1),
	}
	c.pool = &connectionPool{dialer: c.dialer, entries: map[*pooledConnection]bool{}}
	c.open, c.close = context.WithCancel(context.Background())
	return c, nil
}

// validateURL never repeats any part of the URL, as a misplaced password can be anywhere in it.
func (s settings) validateURL(address string) error {
	parsed, err := url.Parse(address)
	if err == nil {
		_, err = amqp.ParseURI(address)
	}
	switch {
	case err != nil, text.HasUnescapedUserinfo(parsed):
		return errors.New("the RabbitMQ URL is not like amqp://user:password@host:5672/vhost; " +
			"special characters in a password must be percent-encoded")
	case s.tls != nil && parsed.Scheme != "amqps":
		return errors.New("rabbitmq.TLS needs amqps:// URLs")
	}
	return nil
}

// client has one connection for sending, one for its sources and one for monitoring, because a memory alarm blocks
// connections that publish. Prepare and Browse each open a temporary one.
type client struct {
	dialer   *dialer
	topology *topology
	pool     *connectionPool
	log      *slog.Logger

	pendingDestinations sync.Map // of transport.Destination, by declaration key: those that Prepare could not ensure
	isolatedQueues      sync.Map // names of those whose next source gets a dedicated connection

	open          context.Context
	close         context.CancelFunc
	dialLock      chan struct{} // a lock that a context can stop waiting for
	sender        atomic.Pointer[sender]
	monitorLock   chan struct{} // another, which guards monitor and refusalLogged
	monitor       *connection
	refusalLogged bool
	calls         sync.WaitGroup
	mu            sync.RWMutex // orders new calls and Close

	browseSessions sync.Map // its keys are the open *browseSession values
}

var errClosed = fmt.Errorf("%w: the client is closed", transport.ErrUnavailable)

func (*client) Scheme() string { return "rabbitmq" }

func (c *client) Publish(exchange string, messages ...*message.Message) error {
	return produce.Publish(c, exchange, messages)
}

func (c *client) Subscriber(queue transport.Queue) transport.Subscriber {
	return consume.NewSubscriber(c, queue, c.log)
}

func (c *client) Prepare(ctx context.Context, required transport.Topology) error {
	for _, to := range required.Destinations {
		c.pendingDestinations.Store(getDeclarationKey(to), to)
	}
	return c.withConnection(ctx, "topology", func(conn *connection, _ func() bool) error {
		var errs []error
		for _, queue := range required.Queues {
			_, err := c.topology.ensureListener(conn, queue)
			errs = append(errs, err)
		}
		for _, to := range required.Destinations {
			err := c.topology.ensureDestination(conn, to)
			if err == nil {
				c.pendingDestinations.Delete(getDeclarationKey(to))
			}
			errs = append(errs, err)
		}
		return errors.Join(errs...)
	})
}

func (c *client) RemoveTemporaryQueue(ctx context.Context, name string) error {
	return c.withConnection(ctx, "topology", func(conn *connection, _ func() bool) error {
		return conn.withChannel(func(ch *amqp.Channel) error {
			_, err := ch.QueueDelete(name, false, false, false)
			return err
		})
	})
}

// withConnection passes use a new connection, which is closed when ctx ends unless use has called detach.
func (c *client) withConnection(ctx context.Context, purpose string, use func(conn *connection, detach func() bool) error) error {
	if c.open.Err() != nil {
		return errClosed
	}
	conn, err := c.dialer.dial(ctx, purpose)
	if err != nil {
		return err
	}
	defer conn.close()
	detach := context.AfterFunc(ctx, conn.close)
	defer detach()
	err = use(conn, detach)
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

// Close does not end subscribers, which have a Close of their own.
func (c *client) Close() error {
	c.mu.Lock()
	c.close()
	c.mu.Unlock()
	c.dialLock <- struct{}{}
	if s := c.sender.Load(); s != nil {
		s.close()
	}
	<-c.dialLock
	c.monitorLock <- struct{}{}
	if c.monitor != nil {
		c.monitor.close()
	}
	<-c.monitorLock
	c.calls.Wait()
	return nil
}
