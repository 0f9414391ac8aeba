package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/jmoiron/sqlx"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/dburl"
)

// app holds the global flags, and the servers that they name.
type app struct {
	in          io.Reader
	out, errOut io.Writer

	databaseURL, brokerURL, service, queue, tablePrefix, schema string
	json                                                        bool

	argsParsed bool // the command line was understood
	closers    []io.Closer
}

func (a *app) addFlags(root *cobra.Command) {
	flags := root.PersistentFlags()
	flags.StringVar(&a.databaseURL, "db", "", "the database: postgres://…, mysql://…, sqlite:PATH, or a driver's DSN")
	flags.StringVar(&a.brokerURL, "broker", "", "the broker: amqp://…, amqps://…, local:PATH, a database's URL, or db for queues in --db")
	flags.StringVar(&a.service, "service", "", "only this one of the services on the database")
	flags.StringVar(&a.queue, "queue", "", "a listener's queue, which needs --db, or a dead-letter queue")
	flags.StringVar(&a.tablePrefix, "table-prefix", "millbus_", "the prefix of Millbus's tables")
	flags.StringVar(&a.schema, "schema", "", "the schema that holds them")
	flags.BoolVar(&a.json, "json", false, "print JSON")
}

// readEnvironment fills in global flags only now, so that help never shows a password as a default.
func readEnvironment(root *cobra.Command) (err error) {
	root.PersistentFlags().VisitAll(func(flag *pflag.Flag) {
		name := "MILLBUS_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		value := os.Getenv(name)
		switch {
		case value == "" || flag.Changed:
		case !slices.Contains(addressFlags, "--"+flag.Name) && passwordPattern.MatchString(value):
			err = fmt.Errorf("%s contains a password; set it as MILLBUS_DB or MILLBUS_BROKER", name)
		default:
			if setErr := flag.Value.Set(value); setErr != nil {
				err = fmt.Errorf("%s is not a %s", name, flag.Value.Type())
			}
		}
	})
	return err
}

func (a *app) logger() *slog.Logger { return slog.New(slog.NewTextHandler(a.errOut, nil)) }

func (a *app) close() (err error) {
	for _, closer := range slices.Backward(a.closers) {
		err = errors.Join(err, closer.Close())
	}
	return err
}

func (a *app) storeOptions() []store.Option {
	return []store.Option{store.TablePrefix(a.tablePrefix), store.InSchema(a.schema), store.CheckSchemaOnly()}
}

func (a *app) openStore() (*store.Store[*sqlx.Tx], error) {
	if a.databaseURL == "" {
		return nil, usageError("name the database with --db or MILLBUS_DB")
	}
	return a.openStoreAt(a.databaseURL)
}

func (a *app) openStoreAt(url string) (*store.Store[*sqlx.Tx], error) {
	db, err := dburl.Open(url)
	if err != nil {
		return nil, err
	}
	a.closers = append(a.closers, db)
	s := dburl.Store(db, a.storeOptions()...)
	return s, sqldb.Unwrap(s).Validate()
}

// checkFiles keeps a mistyped path from becoming a new, empty file.
func checkFiles(databaseURL, brokerURL string) error {
	var paths []string
	// An address with a password is a MySQL DSN whose user is named like the scheme.
	for _, address := range []string{databaseURL, brokerURL} {
		if match := sqliteAddressPattern.FindStringSubmatch(address); match != nil && !passwordPattern.MatchString(address) {
			paths = append(paths, match[1])
		}
	}
	if path, isLocal := strings.CutPrefix(brokerURL, "local:"); isLocal {
		paths = append(paths, strings.TrimPrefix(path, "//"))
	}
	for _, path := range paths {
		if _, err := os.Stat(path); err != nil {
			return err
		}
	}
	return nil
}

// sqliteAddressPattern captures the path, without parameters.
var sqliteAddressPattern = regexp.MustCompile(`^(?:sqlite|file):(?://)?([^?]*)`)

func (a *app) services(ctx context.Context) ([]*admin.Service, error) {
	servers, err := a.openServers(ctx)
	if err != nil {
		return nil, err
	}
	return a.findServices(ctx, servers, a.queue)
}

func (a *app) openServers(ctx context.Context) (servers admin.Servers, err error) {
	if a.databaseURL == "" && (a.brokerURL == "" || a.queue == "") {
		return servers, usageError("name a database with --db, or a dead-letter queue with --broker and --queue")
	}
	if err := checkFiles(a.databaseURL, a.brokerURL); err != nil {
		return servers, err
	}
	servers.Log = a.logger()
	if servers.Broker, err = a.openBroker(ctx); err != nil || a.databaseURL == "" {
		return servers, err
	}
	s, err := a.openStore()
	if err == nil {
		servers.DB = s.DB
	}
	return servers, err
}

// findServices returns those on the database that --service and queue leave. A queue that none of them
// has is taken for a dead-letter queue on the broker.
func (a *app) findServices(ctx context.Context, servers admin.Servers, queue string) (services []*admin.Service, err error) {
	if servers.DB != nil {
		if services, err = a.discover(ctx, servers); err != nil {
			return nil, err
		}
	}
	if queue == "" {
		return services, nil
	}
	services = slices.DeleteFunc(services, func(s *admin.Service) bool {
		s.Listeners = slices.DeleteFunc(s.Listeners, func(l *admin.Listener) bool { return l.Queue != queue && l.DeadLetterQueue != queue })
		return len(s.Listeners) == 0
	})
	switch {
	case len(services) > 0:
		return services, nil
	case a.brokerURL == "" || servers.Broker == nil:
		return nil, fmt.Errorf("no listener on this database has the queue %q", queue)
	}
	return []*admin.Service{admin.New(servers, "broker", admin.ListenerInfo{Queue: queue, DeadLetterQueue: queue})}, nil
}

func (a *app) discover(ctx context.Context, servers admin.Servers) ([]*admin.Service, error) {
	services, err := admin.Discover(ctx, servers)
	if err != nil || a.service == "" {
		return services, err
	}
	services = slices.DeleteFunc(services, func(s *admin.Service) bool { return s.Name != a.service })
	if len(services) == 0 {
		return nil, fmt.Errorf("no service named %q has started on this database", a.service)
	}
	return services, nil
}

// findStoredServices is for a command that needs only the database. An empty queue selects every listener.
func (a *app) findStoredServices(ctx context.Context, queue string) ([]*admin.Service, error) {
	if err := checkFiles(a.databaseURL, ""); err != nil {
		return nil, err
	}
	s, err := a.openStore()
	if err != nil {
		return nil, err
	}
	return a.findServices(ctx, admin.Servers{DB: s.DB, Log: a.logger()}, queue)
}

// withOutbox returns the one service that a command on an outbox is for.
func (a *app) withOutbox(ctx context.Context) (*admin.Service, error) {
	services, err := a.findStoredServices(ctx, "")
	if err != nil {
		return nil, err
	}
	return requireSingle(services, "--service", func(s *admin.Service) string { return s.Name })
}

// listener returns the one listener that a command on dead letters is for.
func (a *app) listener(ctx context.Context) (*admin.Listener, error) {
	services, err := a.services(ctx)
	if err != nil {
		return nil, err
	}
	listeners := slices.CompactFunc(collectListeners(services), func(a, b *admin.Listener) bool {
		return a.DeadLetterQueue != "" && a.DeadLetterQueue == b.DeadLetterQueue
	})
	return requireSingle(listeners, "--queue", func(l *admin.Listener) string { return l.Queue })
}

func collectListeners(services []*admin.Service) (listeners []*admin.Listener) {
	for _, s := range services {
		listeners = append(listeners, s.Listeners...)
	}
	return listeners
}

func requireSingle[T any](candidates []T, flag string, name func(T) string) (one T, err error) {
	switch len(candidates) {
	case 0:
		return one, fmt.Errorf("nothing that %s could name has started on this database", flag)
	case 1:
		return candidates[0], nil
	}
	var names []string
	for _, candidate := range candidates {
		names = append(names, name(candidate))
	}
	return one, usageError("choose with %s: %s", flag, strings.Join(names, ", "))
}
