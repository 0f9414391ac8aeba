package main

import (
	"bytes"
	"fmt"
	"net/url"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
)

func TestNoPasswordIsPrinted(t *testing.T) {
	t.Parallel()
	w := testharness.OnStore(t, testenv.SQLite)
	w.Start(w.Service())
	host := testenv.NoServer()
	hostname, port, _ := strings.Cut(host, ":")
	var addresses []string
	for _, password := range []string{"alphabravo", "alpha@bravo", "alpha/bravo", "alpha#bravo", "alpha?bravo", `alpha"bravo`, "alpha%bravo", "alpha bravo"} {
		addresses = append(addresses,
			"postgres://user:"+password+"@"+host+"/name", "mysql://user:"+password+"@"+host+"/name", "amqp://user:"+password+"@"+host,
			"user:"+password+"@tcp("+host+")/name", "postgres://"+host+"/name?password="+url.QueryEscape(password),
			"host="+hostname+" port="+port+" password='"+password+"'")
	}
	for _, address := range addresses {
		for _, args := range [][]string{
			{address}, {"status", address}, {"dlq", address}, {"help", address}, {"completion", address}, {"completion", "bash", address},
			{"status", "-db=" + address}, {"status", "-db", address}, {"status", "--db " + address}, {"status", "--db:" + address}, {"status", "---db=" + address},
			{"status", "--dbb=" + address}, {"status", "--json=" + address}, {"dlq", "discard", "-y" + address}, {"dlq", "list", "--limit", address},
			{"status", "--db", address}, {"migrate", "sql", "--for", address},
			{"status", "--broker", address, "--queue", "q"},
			{"status", "--db", w.DB.URL, "--service", address}, {"status", "--db", w.DB.URL, "--queue", address},
			{"status", "--db", w.DB.URL, "--schema", address}, {"status", "--db", w.DB.URL, "--table-prefix", address},
			{"ui", "--addr", address},
		} {
			var output testenv.Logs
			run(t.Context(), args, nil, &output, &output)
			assert.NotRegexp(t, "alpha|bravo", output.String(), "%q", args)
		}
	}

	// A shell splits a keyword DSN that lacks quotes.
	for _, args := range [][]string{{"status", "--db", "host=" + hostname, "password=alpha", "port=" + port}, {"status", "--db", "password=alpha", "bravo"}} {
		var output bytes.Buffer
		assert.Equal(t, badUsage, run(t.Context(), args, nil, &output, &output))
		assert.NotRegexp(t, "alpha|bravo", output.String(), "%q", args)
	}
}

func TestUsageErrorsNameTheirCause(t *testing.T) {
	t.Parallel()
	for expected, args := range map[string][]string{
		`unknown command "lst"`: {"dlq", "lst"},
		"unknown flag: --dbb":   {"status", "--dbb=sqlite:shop.db"},
		`"-1" for "--limit"`:    {"dlq", "list", "--limit", "-1"},
		"takes no arguments":    {"status", "sqlite:shop.db"},
		"argument 2 contains a password; pass an address with --db or --broker": {"status", "postgres://user:secret@localhost/name"},
	} {
		_, errOut := cli{t: t}.run(badUsage, args...)
		assert.Contains(t, errOut, expected)
	}
}

func TestDriverDSNsAreAccepted(t *testing.T) {
	testharness.EachStoreWithBroker(t, func(t *testing.T, w *testharness.Fixture) {
		w.Start(w.Service())
		parsed := testenv.Must(url.Parse(w.DB.URL))
		password, _ := parsed.User.Password()
		dsns := map[testenv.Store][]string{
			testenv.Postgres: {fmt.Sprintf("host=%s port=%s user=%s password='%s' dbname=%s",
				parsed.Hostname(), parsed.Port(), parsed.User.Username(), password, filepath.Base(parsed.Path))},
			testenv.MySQL:  {fmt.Sprintf("%s@tcp(%s)%s?parseTime=true", parsed.User, parsed.Host, parsed.Path)},
			testenv.SQLite: {w.DB.URL + "?_busy_timeout=5000", "file:" + parsed.Path + "?_busy_timeout=5000", "sqlite://" + parsed.Path},
		}
		for _, dsn := range dsns[w.DB.Store] {
			for _, args := range [][]string{{"status"}, {"migrate", "check"}, {"migrate", "sql"}, {"outbox", "list"}} {
				cli{t, []string{"--db", dsn}}.run(0, args...)
			}
		}
	}, testenv.Engines...)
}

func TestAMistypedPathCreatesNoFile(t *testing.T) {
	t.Parallel()
	missing := filepath.Join(t.TempDir(), "typo.db")
	for _, dsn := range []string{"sqlite:" + missing + "?_busy_timeout=5000", "file:" + missing} {
		cli{t: t}.run(failed, "status", "--db", dsn)
		assert.NoFileExists(t, missing)
	}
}
