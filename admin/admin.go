// Package admin is what operators' tools see of a service: its statistics, its held messages, and its
// listeners' parked messages and dead letters. The command line and the dashboard are thin over it.
//
// A running bus describes itself with its Admin method, and [Discover] finds services from outside.
package admin

import (
	"context"
	"log/slog"

	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/inbox"
	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/statcache"
	"github.com/millbus/millbus/internal/topology"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/transport"
)

// Service is one service's tables and queues.
type Service struct {
	Name      string
	Outbox    *outbox.Outbox // nil without a database
	Listeners []*Listener

	db          *sqldb.DB
	log         *slog.Logger
	cachedStats serviceStats
	// These are set for a bus of this process.
	localTopology *topology.Service
	localMeter    *topology.Meter
}

// Listener is one of a service's listeners.
type Listener struct {
	ListenerInfo
	Inbox       *inbox.Inbox // nil without a database
	DeadLetters *deadletter.Queue

	db          *sqldb.DB
	service     string
	log         *slog.Logger
	control     flow.Control // nil if the listener is out of reach
	gate        *flow.Gate   // set for a listener of this process that has no database
	cachedStats listenerStats
}

// ListenerInfo names a listener, and says where its dead letters are.
type ListenerInfo struct {
	Queue string `json:"queue"`
	// DeadLetterQueue is empty if they are in the table.
	DeadLetterQueue string `json:"dead_letter_queue"`
}

// Servers are what a service runs on. Either may be nil.
type Servers struct {
	DB     *store.DB
	Broker transport.Client
	// Log gets the id of each message that is replayed, retried or discarded.
	Log *slog.Logger
}

func (s Servers) getDB() *sqldb.DB { return (*sqldb.DB)(s.DB) }

// New returns a service with the given listeners. It does no I/O.
func New(servers Servers, name string, listeners ...ListenerInfo) *Service {
	s := &Service{Name: name, db: servers.getDB(), log: servers.Log}
	if s.db != nil {
		s.Outbox = outbox.New(s.db, name)
	}
	for _, info := range listeners {
		s.Listeners = append(s.Listeners, NewListener(servers, name, info))
	}
	s.cachedStats = newServiceStats(s, servers.Broker)
	return s
}

// NewListener returns one listener of a service. It does no I/O.
func NewListener(servers Servers, service string, info ListenerInfo) *Listener {
	l, log := &Listener{ListenerInfo: info, db: servers.getDB(), service: service}, servers.Log.With("listener", info.Queue)
	l.log = log
	if servers.DB != nil {
		l.Inbox = inbox.New(servers.getDB(), service, info.Queue)
		l.control = (&flow.PauseTable{DB: servers.getDB(), Service: service}).GetControl(info.Queue)
	}
	if info.DeadLetterQueue == "" && servers.DB != nil {
		l.DeadLetters = deadletter.NewTableQueue(deadletter.Table{DB: servers.getDB(), Service: service, Listener: info.Queue}, log)
	} else {
		l.DeadLetters = deadletter.NewBrokerQueue(servers.Broker, info.DeadLetterQueue, log)
	}
	l.cachedStats = newListenerStats(l, servers.Broker)
	if servers.DB != nil {
		l.cachedStats.unhandledType = statcache.New(inboxdb.NewWriter(servers.getDB(), service, info.Queue).FindUnhandledType)
	}
	return l
}

const insertListener = "{insert_ignore} {listeners} (dead_letter_queue, service, listener) VALUES (?, ?, ?) {on_conflict_do_nothing}"

// Register records the service and its listeners in its database. A bus does so as it starts.
// Listeners that it once had stay on record until a [Move], since they may have left messages.
func (s *Service) Register(ctx context.Context) error {
	infos := []ListenerInfo{{}} // stands for the service itself
	for _, l := range s.Listeners {
		infos = append(infos, l.ListenerInfo)
	}
	for _, info := range infos {
		for _, statement := range []string{
			insertListener,
			"UPDATE {listeners} SET dead_letter_queue = ? WHERE service = ? AND listener = ?",
		} {
			if _, err := s.db.Exec(ctx, s.db.SQL(statement), info.DeadLetterQueue, s.Name, info.Queue); err != nil {
				return err
			}
		}
	}
	return nil
}

// Discover returns the services that have started on a database, by name.
func Discover(ctx context.Context, servers Servers) ([]*Service, error) {
	if err := servers.DB.CheckSchema(ctx); err != nil {
		return nil, err
	}
	var services []*Service
	err := servers.getDB().Read(ctx, func(row sqldb.Row) error {
		var name string
		var info ListenerInfo
		if err := row.Scan(&name, &info.Queue, &info.DeadLetterQueue); err != nil {
			return err
		}
		if len(services) == 0 || services[len(services)-1].Name != name {
			services = append(services, New(servers, name))
		}
		if s := services[len(services)-1]; info.Queue != "" {
			s.Listeners = append(s.Listeners, NewListener(servers, name, info))
		}
		return nil
	}, servers.getDB().SQL("SELECT service, listener, dead_letter_queue FROM {listeners} ORDER BY service, listener"))
	return services, err
}
