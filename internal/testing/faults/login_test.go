package faults

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/rabbitmq"
)

const secret = "hunter2-is-wrong"

func withWrongLogin(serverURL string) string {
	wrong := testenv.Must(url.Parse(serverURL))
	wrong.User = url.UserPassword("stranger", secret)
	return wrong.String()
}

func TestWrongPasswordGivesAClearErrorWithNoSecret(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		var err error
		testenv.WaitUntilEqual(t, true, func() bool { // a refusal takes 3 s, and one that comes too late looks like an outage
			err = w.Service(func(s *testharness.Settings) { s.Transport = rabbitmq.New(withWrongLogin(w.Broker.URL)) }).Start(t.Context())
			return err != nil
		})
		require.ErrorContains(t, err, "username or password not allowed")
		assert.NotContains(t, err.Error()+w.Logs.String(), secret)

		err = w.Service(func(s *testharness.Settings) { s.DatabaseURL = withWrongLogin(w.DB.URL) }).Start(t.Context())
		require.ErrorContains(t, err, "stranger")
		assert.NotContains(t, err.Error()+w.Logs.String(), secret)
	}, testenv.Networked...)
}

func roundTrip(w *testharness.Fixture, broker transport.Transport) {
	s, _ := w.Consumer(bus.Listener{}, testharness.Record, func(s *testharness.Settings) { s.Transport = broker })
	w.Publish(s, "a")
	w.WaitForProcessedKeys("a")
}

func TestNodeListWithOneDown(t *testing.T) {
	testharness.EachTransport(t, func(t *testing.T, w *testharness.Fixture) {
		roundTrip(w, rabbitmq.New("amqp://"+testenv.NoServer(), rabbitmq.OtherNodes(w.Broker.URL)))
		assert.Zero(t, w.Logs.Count("outage"))
	}, testenv.Classic)
}

func TestTLSWithAPrivateCA(t *testing.T) {
	t.Parallel()
	// httptest has a certificate for 127.0.0.1 that is its own CA.
	certificateSource := httptest.NewTLSServer(nil)
	certificateSource.Close()
	dir := testenv.Must(os.MkdirTemp("", "millbus-tls-"))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	require.NoError(t, os.Chmod(dir, 0o755)) // the broker may run as another user
	write := func(name, kind string, der []byte) string {
		path := filepath.Join(dir, name)
		require.NoError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o644))
		return path
	}
	address := fmt.Sprint("127.0.0.1:", servers.FreePort())
	broker := testenv.StartDedicatedServer(t, servers.RabbitMQ,
		"listeners.ssl.default = "+address,
		"ssl_options.verify = verify_none",
		"ssl_options.fail_if_no_peer_cert = false",
		"ssl_options.certfile = "+write("cert.pem", "CERTIFICATE", certificateSource.Certificate().Raw),
		"ssl_options.keyfile = "+write("key.pem", "PRIVATE KEY", testenv.Must(x509.MarshalPKCS8PrivateKey(certificateSource.TLS.Certificates[0].PrivateKey))))
	w := worldOn(t, testenv.SQLite, testenv.Classic, broker)
	secure := "amqps://guest:guest@" + address

	testenv.WaitUntilEqual(t, true, func() bool { // the TLS listener may open after the plain one
		err := w.Service(func(s *testharness.Settings) { s.Transport = rabbitmq.New(secure) }, noRelay).Start(t.Context())
		return err != nil && assert.ErrorContains(t, err, "unknown authority")
	})
	fromFile := w.Broker.ClientAt(t, secure+"/?cacertfile="+url.QueryEscape(filepath.Join(dir, "cert.pem")))
	require.NoError(t, fromFile.Ping(t.Context()))
	roots := x509.NewCertPool()
	roots.AddCert(certificateSource.Certificate())
	roundTrip(w, rabbitmq.New(secure, rabbitmq.TLS(&tls.Config{RootCAs: roots})))
}
