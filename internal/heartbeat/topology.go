package heartbeat

import (
	"context"
	"encoding/json"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/topology"
)

const serviceRowCondition = "service = ? AND listener = ''"

func (r *Replica) storeTopology(ctx context.Context) error {
	encoded, err := json.Marshal(r.Topology)
	if err == nil {
		_, err = r.db.Exec(ctx, r.db.SQL("UPDATE {heartbeats} SET topology = ? WHERE "+serviceRowCondition+" AND replica = ?"), encoded, r.service, r.id)
	}
	return err
}

// ReadTopology returns that of the replica with the latest heartbeat, or nil if none has stored one.
func ReadTopology(ctx context.Context, db *sqldb.DB, service string) (described *topology.Service, err error) {
	err = readJSON(ctx, db, "SELECT topology FROM {heartbeats} WHERE "+serviceRowCondition+" AND topology IS NOT NULL ORDER BY expires_at DESC LIMIT 1",
		service, func(stored *topology.Service) { described = stored })
	return described, err
}

// ReadRates returns the sum over a service's running replicas.
func ReadRates(ctx context.Context, db *sqldb.DB, service string) (topology.Rates, error) {
	sum := topology.NewRates()
	return sum, readJSON(ctx, db, "SELECT rates FROM {heartbeats} WHERE "+serviceRowCondition+" AND LENGTH(rates) > 0 AND expires_at > {now}",
		service, func(rates topology.Rates) { sum.Add(rates, 1) })
}

func readJSON[T any](ctx context.Context, db *sqldb.DB, query, service string, visit func(T)) error {
	return db.Read(ctx, func(row sqldb.Row) error {
		var encoded []byte
		var value T
		if err := row.Scan(&encoded); err != nil {
			return err
		}
		err := json.Unmarshal(encoded, &value)
		visit(value)
		return err
	}, db.SQL(query), service)
}
