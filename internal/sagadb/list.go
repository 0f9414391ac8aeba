package sagadb

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

// Summary counts one saga's instances.
type Summary struct {
	Name    string `json:"name"`
	Running int    `json:"running"`
}

// CountRunningOfOwner is a subquery for the admin package, in which the table o has the column service.
const CountRunningOfOwner = "SELECT COUNT(*) FROM {sagas} WHERE service = o.service AND status = 1"

// Summarize returns the sagas of a service that have a row, by name. It reads no completed instance.
func Summarize(ctx context.Context, db *sqldb.DB, service string) (summaries []Summary, err error) {
	names, err := listNames(ctx, db, service)
	for i := 0; i < len(names) && err == nil; i++ {
		summaries = append(summaries, Summary{Name: names[i]})
		err = db.Read(ctx, sqldb.Into(&summaries[i].Running), db.SQL("SELECT COUNT(*) FROM {sagas} WHERE service = ? AND saga = ? AND status = 1"), service, names[i])
	}
	return summaries, err
}

// listNames reads one index entry for each saga.
func listNames(ctx context.Context, db *sqldb.DB, service string) (names []string, err error) {
	for last := ""; ; last = names[len(names)-1] {
		nameCount := len(names)
		err := db.Read(ctx, sqldb.Column(&names), db.SQL("SELECT saga FROM {sagas} WHERE service = ? AND saga > ? ORDER BY saga {limit} 1{end_limit}"), service, last)
		if err != nil || len(names) == nameCount {
			return names, err
		}
	}
}

// Filter selects instances. By default it selects all that are running or not started.
type Filter struct {
	Saga string
	// ID selects the instances with that id, of any status, and adds their state and parked messages.
	ID     string
	Tenant string
	// Completed selects completed instances in place of those that are running or not started.
	Completed bool
	// IdleFor selects instances that have handled no message for at least that long.
	IdleFor time.Duration
	// Limit is 100 by default.
	Limit int
}

// Instance describes a saga instance.
type Instance struct {
	Saga      string    `json:"saga"`
	ID        string    `json:"id"`
	Tenant    string    `json:"tenant,omitempty"`
	Status    Status    `json:"status"`
	CreatedAt time.Time `json:"created_at"`
	UpdatedAt time.Time `json:"updated_at"`
	// Timeouts are those that are pending, by name.
	Timeouts    map[string]Timeout `json:"timeouts,omitempty"`
	ParkedCount int                `json:"parked_count"`
	Version     int                `json:"version"`
	// State and Parked are read only for a filter with an ID. Parked has the first 100, in order.
	State  json.RawMessage `json:"state,omitempty"`
	Parked []ParkedMessage `json:"parked,omitempty"`

	parkedKey int64
}

// ParkedMessage is a message that waits for its instance to start, or for an earlier one.
type ParkedMessage struct {
	ID     string `json:"id"`
	Type   string `json:"type"`
	Reason string `json:"reason"`
}

const defaultLimit = 100

// List returns the selected instances by saga: first those that have not started, and within a status the oldest first.
func List(ctx context.Context, db *sqldb.DB, service string, filter Filter) (instances []Instance, err error) {
	limit := cmp.Or(filter.Limit, defaultLimit)
	if filter.Saga != "" {
		return listSaga(ctx, db, service, filter, limit)
	}
	names, err := listNames(ctx, db, service)
	for i := 0; i < len(names) && err == nil; i++ {
		var more []Instance
		filter.Saga = names[i]
		more, err = listSaga(ctx, db, service, filter, limit-len(instances))
		instances = append(instances, more...)
	}
	return instances, err
}

func listSaga(ctx context.Context, db *sqldb.DB, service string, filter Filter, limit int) (instances []Instance, err error) {
	where := sqldb.Statement{Query: "service = ? AND saga = ? AND (status = 1 OR expires_at > {now})", Args: []any{service, filter.Saga}}
	if filter.Tenant != "" {
		where = where.And(sqldb.Statement{Query: "tenant = ?", Args: []any{[]byte(filter.Tenant)}})
	}
	if filter.IdleFor > 0 {
		where = where.And(sqldb.Statement{Query: "updated_at <= {now} - ?", Args: []any{filter.IdleFor.Microseconds()}})
	}
	if filter.ID != "" {
		return listByID(ctx, db, where, filter.ID, limit)
	}
	statuses := []Status{NotStarted, Running}
	if filter.Completed {
		statuses = []Status{Completed}
	}
	for _, status := range statuses {
		ofStatus := where.And(sqldb.Statement{Query: "status = ? ORDER BY expires_at, created_at", Args: []any{int(status)}})
		more, err := selectInstances(ctx, db, "", "NULL", ofStatus, limit-len(instances))
		if err != nil {
			return nil, err
		}
		instances = append(instances, more...)
	}
	return instances, nil
}

func listByID(ctx context.Context, db *sqldb.DB, where sqldb.Statement, id string, limit int) ([]Instance, error) {
	const hashBytes = 17
	prefix := rows.GetScopedPrefix(id)
	where = where.And(sqldb.Statement{
		Query: "row_key BETWEEN ? AND ? AND saga_id = ? ORDER BY row_key", Args: []any{[]byte(prefix), []byte(prefix + strings.Repeat("\xff", hashBytes)), []byte(id)},
	})
	instances, err := selectInstances(ctx, db, "{index:primary}", "state", where, limit)
	for i := 0; i < len(instances) && err == nil; i++ {
		instance := &instances[i]
		var reason string
		scan := rows.Scanner(&reason)
		err = db.Read(ctx, func(row sqldb.Row) error {
			envelope, err := scan(row)
			instance.Parked = append(instance.Parked, ParkedMessage{envelope.ID, envelope.Type(), reason})
			return err
		}, db.SQL("SELECT reason, message_id, headers, NULL FROM {inbox} {index:key_hash} WHERE line = ? ORDER BY place LIMIT ?"), instance.parkedKey, defaultLimit)
	}
	return instances, err
}

// selectInstances takes a condition that ends in its order.
func selectInstances(ctx context.Context, db *sqldb.DB, index, stateColumn string, where sqldb.Statement, limit int) (instances []Instance, err error) {
	err = db.Read(ctx, func(row sqldb.Row) error {
		var instance Instance
		var id, tenant, encodedProgress, state []byte
		var createdAt, updatedAt int64
		var progress Progress
		err := row.Scan(&instance.Saga, &id, &tenant, &instance.Status, &createdAt, &updatedAt, &instance.Version, &instance.parkedKey, &encodedProgress, &state, &instance.ParkedCount)
		err = cmp.Or(err, decodeProgress(encodedProgress, &progress))
		instance.ID, instance.Tenant, instance.Timeouts, instance.State = string(id), string(tenant), progress.Timeouts, state
		instance.CreatedAt, instance.UpdatedAt = sqldb.ToTime(createdAt), sqldb.ToTime(updatedAt)
		instances = append(instances, instance)
		return err
	}, db.SQL("SELECT saga, saga_id, tenant, status, created_at, updated_at, version, parked_key, progress, "+stateColumn+
		", (SELECT COUNT(*) FROM {inbox} {index:key_hash} WHERE line = parked_key) FROM {sagas} "+index+" WHERE "+where.Query+" LIMIT ?"), append(slices.Clip(where.Args), limit)...)
	return instances, err
}
