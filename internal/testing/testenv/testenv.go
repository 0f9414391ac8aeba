// Package testenv gives tests real databases and brokers, each test its own.
package testenv

import (
	"crypto/rand"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/millbus/millbus/internal/testing/servers"
)

var (
	mu       sync.Mutex
	skipped  = map[string]bool{}
	cleanups []func()
)

func init() {
	_ = mysql.SetLogger(&mysql.NopLogger{}) // it reports each connection that a test cuts
}

// Main runs a package's tests, checks for leaked goroutines, and names the tests that lacked a server.
func Main(m *testing.M, knownLeaks ...goleak.Option) {
	code := m.Run()
	for _, cleanup := range cleanups {
		cleanup()
	}
	if err := goleak.Find(knownLeaks...); err != nil && code == 0 {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	if len(skipped) > 0 {
		note := fmt.Sprintf("These tests need servers, and were skipped in whole or in part; scripts/test runs them: %s\n",
			strings.Join(slices.Sorted(maps.Keys(skipped)), ", "))
		// go test hides the output of a package that passes, so write past it where there is a terminal.
		terminal, err := os.OpenFile("/dev/tty", os.O_WRONLY, 0)
		if err != nil {
			terminal = os.Stdout
		}
		fmt.Fprint(terminal, note)
	}
	os.Exit(code)
}

// RequireEnv returns the value of one of the variables that scripts/test sets, or skips the test.
func RequireEnv(t testing.TB, variable string) string {
	t.Helper()
	value := os.Getenv(variable)
	if value == "" {
		top, _, _ := strings.Cut(t.Name(), "/")
		mu.Lock()
		skipped[top] = true
		mu.Unlock()
		t.Skipf("needs a server (%s is not set): run scripts/test", variable)
	}
	return value
}

// StartDedicatedServer starts a server that the test may stop and restart.
func StartDedicatedServer(t testing.TB, start func(...string) (*servers.Server, error), settings ...string) *servers.Server {
	t.Helper()
	RequireEnv(t, servers.BinVariable)
	server, err := start(settings...)
	require.NoError(t, err)
	t.Cleanup(server.Remove)
	return server
}

// UniqueName returns a name that is valid for a database, a queue or an exchange.
func UniqueName() string { return "millbus_test_" + strings.ToLower(rand.Text()[:12]) }

// NoServer returns a loopback address at which nothing listens.
func NoServer() string { return fmt.Sprint("127.0.0.1:", servers.FreePort()) }

// DefaultTimeout is how long tests wait for something that should happen. It is no measure of speed.
const DefaultTimeout = time.Minute

// WaitUntilEqual polls read until it returns expected. It waits for as long as the value keeps changing.
func WaitUntilEqual[T any](t testing.TB, expected T, read func() T, why ...any) {
	t.Helper()
	await(t, DefaultTimeout, true, expected, read, why)
}

// WaitUntilEqualWithin is [WaitUntilEqual] for something that is promised within a time.
func WaitUntilEqualWithin[T any](t testing.TB, limit time.Duration, expected T, read func() T, why ...any) {
	t.Helper()
	await(t, limit, false, expected, read, why)
}

func await[T any](t testing.TB, limit time.Duration, renew bool, expected T, read func() T, why []any) {
	t.Helper()
	var last T
	deadline := time.Now().Add(limit)
	for pause := 5 * time.Millisecond; ; pause = min(pause+pause/4, 100*time.Millisecond) {
		got := read()
		if assert.ObjectsAreEqual(expected, got) {
			return
		}
		if renew && !assert.ObjectsAreEqual(last, got) {
			last, deadline = got, time.Now().Add(limit)
		}
		if time.Now().After(deadline) {
			require.Equal(t, expected, got, why...)
		}
		time.Sleep(pause)
	}
}

// Receive returns the next value from a channel.
func Receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(DefaultTimeout):
		t.Fatal("nothing was received")
	}
	return value
}

// Must returns value, and panics on an error. It is for calls whose failure is not what a test is about.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
