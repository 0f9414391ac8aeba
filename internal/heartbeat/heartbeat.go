// Package heartbeat records which replicas run a service's listeners, which types they handle, and whose circuit
// breakers are open.
package heartbeat

import (
	"context"
	"encoding/json"
	"sync"
	"time"

	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/topology"
	"github.com/millbus/millbus/internal/wake"
)

const (
	renewalInterval = 8 * time.Second
	// Lifetime is how long a replica that crashed still counts as running.
	Lifetime = 3 * renewalInterval
	// typeRetention is how long after its last replica a type still counts as handled.
	typeRetention = time.Hour
	// stopTimeout bounds what an unavailable database adds to a shutdown.
	stopTimeout = time.Second
)

// Listener is one of a replica's listeners.
type Listener struct {
	Queue string
	Types []string
	Gate  *flow.Gate
}

// Replica is the heartbeat of one process.
type Replica struct {
	// Topology and Meter are nil for a replica with no route and no listener, such as a relay.
	Topology *topology.Service
	Meter    *topology.Meter

	db             *sqldb.DB
	service        string
	id             int64
	listeners      []Listener
	breakerChanged wake.Signal
	stored         sync.Mutex
	storedBreakers map[string]*flow.OpenBreaker
}

// NewReplica does no I/O.
func NewReplica(db *sqldb.DB, service string, listeners ...Listener) *Replica {
	r := &Replica{db: db, service: service, id: rows.NewLeaseToken(), listeners: listeners, breakerChanged: wake.New(), storedBreakers: map[string]*flow.OpenBreaker{}}
	for _, l := range listeners {
		l.Gate.Observe(func(previous, current flow.State) {
			if previous.Breaker != current.Breaker {
				r.breakerChanged.Set()
			}
		})
	}
	return r
}

// Run renews the heartbeat until ctx ends, and then expires it.
func (r *Replica) Run(ctx context.Context) {
	for r.breakerChanged.Wait(ctx, renewalInterval) {
		_ = r.Renew(sqldb.WithBackground(ctx, sqldb.Polling)) // the poller reports outages, and a heartbeat expires by itself
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
	defer cancel()
	_, _ = r.setLifetime(ctx, 0)
}

func (r *Replica) setLifetime(ctx context.Context, lifetime time.Duration) (rowCount int64, err error) {
	var rates []byte
	if r.Meter != nil {
		rates, _ = json.Marshal(r.Meter.ReadRates()) // they are finite
	}
	return r.db.Exec(ctx, r.db.SQL("UPDATE {heartbeats} SET expires_at = {now} + ?, rates = CASE WHEN listener = '' THEN ? ELSE rates END WHERE service = ? AND replica = ?"),
		lifetime.Microseconds(), rates, r.service, r.id)
}

// Renew inserts the rows if they are missing: at a start, after a failover, or once another replica has pruned them.
func (r *Replica) Renew(ctx context.Context) error {
	r.stored.Lock()
	defer r.stored.Unlock()
	rowCount, err := r.setLifetime(ctx, Lifetime)
	if err == nil && int(rowCount) <= len(r.listeners) {
		clear(r.storedBreakers)
		err = r.insertRows(ctx)
	}
	if err != nil {
		return err
	}
	return r.storeBreakers(ctx)
}

func (r *Replica) insertRows(ctx context.Context) error {
	values, queues := []any{"", []byte("[]")}, []any{""} // the first row stands for the service itself
	for _, l := range r.listeners {
		types, err := json.Marshal(l.Types)
		if err != nil {
			return err
		}
		values, queues = append(values, l.Queue, types), append(queues, l.Queue)
	}
	source := r.db.BuildValues(sqldb.Statement{Query: "?, ?, {now} + ?", Args: []any{r.service, r.id, Lifetime.Microseconds()}}, 2, values)
	_, err := r.db.Exec(ctx, r.db.SQL("{insert_ignore} {heartbeats} (service, replica, expires_at, listener, types) "+source.Query+" {on_conflict_do_nothing}"), source.Args...)
	if err == nil && r.Topology != nil {
		err = r.storeTopology(ctx)
	}
	if err != nil {
		return err
	}
	// The expired rows of any other listener stay, as the evidence that it has stopped.
	_, err = r.db.Exec(ctx, r.db.SQL("DELETE FROM {heartbeats} WHERE service = ? AND expires_at <= {now} - ? AND listener IN ("+sqldb.Repeat("?", len(queues))+")"),
		append([]any{r.service, typeRetention.Microseconds()}, queues...)...)
	return err
}

func (r *Replica) storeBreakers(ctx context.Context) error {
	for _, l := range r.listeners {
		breaker := l.Gate.GetState().Breaker
		if stored, isKnown := r.storedBreakers[l.Queue]; !l.Gate.HasBreaker() || isKnown && stored == breaker {
			continue
		}
		encoded, err := json.Marshal(breaker)
		if err == nil {
			_, err = r.db.Exec(ctx, r.db.SQL("UPDATE {heartbeats} SET breaker = ? WHERE service = ? AND listener = ? AND replica = ?"), encoded, r.service, l.Queue, r.id)
		}
		if err != nil {
			return err
		}
		r.storedBreakers[l.Queue] = breaker
	}
	return nil
}

// ReadOpenBreakers returns those of a service's running replicas, by listener.
func ReadOpenBreakers(ctx context.Context, db *sqldb.DB, service string) (map[string][]flow.OpenBreaker, error) {
	breakers := map[string][]flow.OpenBreaker{}
	return breakers, db.Read(ctx, func(row sqldb.Row) error {
		var listener string
		var encoded []byte
		var breaker *flow.OpenBreaker
		err := row.Scan(&listener, &encoded)
		if err == nil {
			err = json.Unmarshal(encoded, &breaker)
		}
		if breaker != nil {
			breakers[listener] = append(breakers[listener], *breaker)
		}
		return err
	}, db.SQL("SELECT listener, breaker FROM {heartbeats} WHERE service = ? AND expires_at > {now} AND breaker IS NOT NULL ORDER BY listener, replica"), service)
}

// CountReplicas returns the number of running replicas of each of a service's listeners that has ever had a heartbeat.
func CountReplicas(ctx context.Context, db *sqldb.DB, service string) (map[string]int, error) {
	counts := map[string]int{}
	return counts, db.Read(ctx, func(row sqldb.Row) error {
		var listener string
		var count int
		err := row.Scan(&listener, &count)
		counts[listener] = count
		return err
	}, db.SQL("SELECT listener, COUNT(CASE WHEN expires_at > {now} THEN 1 END) FROM {heartbeats} WHERE service = ? GROUP BY listener"), service)
}
