package rabbitmq

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/transport"
)

const (
	// defaultDialTimeout bounds one node's connection and handshake. A URL's connection_timeout overrides it.
	defaultDialTimeout = 5 * time.Second
	// defaultHeartbeat detects a silent broker within 15 s. A URL's heartbeat overrides it.
	defaultHeartbeat = 10 * time.Second
)

type dialer struct {
	settings
	name          string
	nextNodeIndex atomic.Int64
}

// dial tries each node once. Its error is an ErrRefused if one of them refused the settings.
func (d *dialer) dial(ctx context.Context, purpose string) (*connection, error) {
	var errs []error
	resultErr := transport.ErrUnavailable
	firstIndex := int(d.nextNodeIndex.Load())
	for i := range d.urls {
		nodeIndex := (firstIndex + i) % len(d.urls)
		uri, _ := amqp.ParseURI(d.urls[nodeIndex]) // validated by Open
		conn, err := d.dialNode(ctx, d.urls[nodeIndex], uri, purpose)
		if err == nil {
			return conn, nil
		}
		d.nextNodeIndex.Store(int64(nodeIndex + 1))
		if isConnectionRefusal(err) {
			resultErr = transport.ErrRefused
		}
		errs = append(errs, fmt.Errorf("RabbitMQ at %s:%d: %w", uri.Host, uri.Port, err))
		if ctx.Err() != nil {
			resultErr = transport.ErrUnavailable // an interrupted handshake looks like a refused login
			break
		}
	}
	return nil, fmt.Errorf("%w: %w", resultErr, errors.Join(errs...))
}

// virtualHostRefusal matches the replies for a virtual host that is missing or forbidden. A connection limit has the
// same code, and appends its cause to the second text.
var virtualHostRefusal = regexp.MustCompile(`^vhost |^access to vhost '.*' refused for user '[^']*'$`)

// isConnectionRefusal reports whether a dial fails until someone changes a setting.
func isConnectionRefusal(err error) bool {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	return untrusted || errors.Is(err, amqp.ErrCredentials) || errors.Is(err, amqp.ErrVhost) || errors.Is(err, amqp.ErrSASL) ||
		hasCode(err, amqp.NotAllowed) && virtualHostRefusal.MatchString(getReplyText(err))
}

func (d *dialer) dialNode(ctx context.Context, nodeURL string, uri amqp.URI, purpose string) (*connection, error) {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(time.Duration(max(uri.ConnectionTimeout, 0))*time.Millisecond, defaultDialTimeout))
	defer cancel()
	libraryURL, _ := url.Parse(nodeURL) // validated by Open
	libraryURL.Scheme = "amqp"          // the socket reads plain frames, so it does the TLS itself
	if d.getCredentials != nil {
		username, password, err := d.getCredentials(ctx)
		if err != nil {
			return nil, fmt.Errorf("the function of rabbitmq.Credentials failed: %w", err)
		}
		libraryURL.User = url.UserPassword(username, password)
	}
	sock, err := d.openSocket(ctx, uri)
	if err != nil {
		return nil, err
	}
	stopClosing := context.AfterFunc(ctx, func() { _ = sock.Close() })
	properties := amqp.NewConnectionProperties()
	properties.SetClientConnectionName(d.name + " " + purpose)
	conn, err := amqp.DialConfig(libraryURL.String(), amqp.Config{
		Heartbeat:  defaultHeartbeat,
		Properties: properties,
		Dial:       func(string, string) (net.Conn, error) { return sock, nil },
	})
	if !stopClosing() {
		return nil, ctx.Err()
	}
	if err != nil {
		_ = sock.Close()
		return nil, err
	}
	return newConnection(conn, sock), nil
}

func (d *dialer) openSocket(ctx context.Context, uri amqp.URI) (*socket, error) {
	address := net.JoinHostPort(uri.Host, strconv.Itoa(uri.Port))
	if uri.Scheme != "amqps" {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err != nil {
			return nil, err
		}
		return newSocket(conn, conn), nil
	}
	config, err := d.loadTLSConfig(uri)
	if err != nil {
		return nil, err
	}
	conn, err := (&tls.Dialer{Config: config}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return newSocket(conn, conn.(*tls.Conn).NetConn()), nil
}

// loadTLSConfig returns the configuration of the [TLS] option, or else reads the files that uri names.
func (d *dialer) loadTLSConfig(uri amqp.URI) (*tls.Config, error) {
	if d.tls != nil {
		return d.tls, nil
	}
	config := &tls.Config{ServerName: uri.ServerName}
	if uri.CACertFile != "" {
		certificates, err := os.ReadFile(uri.CACertFile)
		if err != nil {
			return nil, fmt.Errorf("cacertfile: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		config.RootCAs.AppendCertsFromPEM(certificates)
	}
	if uri.CertFile != "" && uri.KeyFile != "" {
		certificate, err := tls.LoadX509KeyPair(uri.CertFile, uri.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("certfile and keyfile: %w", err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}
