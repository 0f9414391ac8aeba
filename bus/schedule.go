package bus

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"
	"uuid"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/outboxdb"
	"github.com/millbus/millbus/internal/schedule"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// Schedule describes a message that is published at recurring times.
type Schedule struct {
	// Name identifies the schedule within its service, across replicas and deploys.
	Name string
	// Cron has five fields, or six with the second first, or is a descriptor such as "@daily" or "@every 90s".
	Cron string
	// Location is the time zone of Cron. Default UTC.
	Location *time.Location
	// Missed says what is sent after downtime. Default [SendLatest].
	Missed Missed
}

// Missed says which occurrences are sent if they are more than 10 s late.
type Missed = schedule.Missed

const (
	// SendLatest sends only the latest.
	SendLatest = schedule.SendLatest
	// SendAll sends each, oldest first.
	SendAll = schedule.SendAll
	// SendNone waits for the next occurrence.
	SendNone = schedule.SendNone
)

// Schedule publishes the result of build at each occurrence, once over all replicas. The message needs a route. It may
// be [Messages], and so several or none. build should be quick, and may be called more than once for an occurrence.
func (b *Bus[Tx]) Schedule[T any](s Schedule, build func(dueAt time.Time) T) {
	callSite := getCallSite()
	b.register(callSite, func() error {
		if contract := reflect.TypeFor[T](); contract.Kind() != reflect.Interface && contract != reflect.TypeFor[Messages]() {
			b.addBuildStep(callSite, func() error {
				_, err := b.findRoute(*new(T))
				return err
			})
		}
		return errors.Join(errorUnless(build != nil, "the schedule's function is nil"), b.addSchedule(s, func(dueAt time.Time) any { return build(dueAt) }))
	})
}

func (c *core) addSchedule(s Schedule, build func(time.Time) any) error {
	storage := c.storage
	if storage.schedules == nil {
		storage.schedules = &schedule.Runner{
			Table: schedule.Table{DB: storage.db, Service: c.config.Service}, Telemetry: c.telemetry, NotifyCommitted: storage.relay.NotifyCommitted,
		}
		storage.tasks = append(storage.tasks, storage.schedules.Run)
	}
	expression, err := schedule.Parse(s.Cron, cmp.Or(s.Location, time.UTC))
	if err != nil {
		err = fmt.Errorf("Schedule.Cron is %.255q: %w", s.Cron, err)
	}
	isDuplicate := slices.ContainsFunc(storage.schedules.Declarations, func(d *schedule.Declaration) bool { return d.Name == s.Name })
	storage.schedules.Declarations = append(storage.schedules.Declarations, &schedule.Declaration{
		Name: s.Name, Expression: expression, Missed: s.Missed,
		Publish: func(ctx context.Context, tx sqldb.Querier, dueAt time.Time) error {
			return executor.CallWithRecover(func() error { return c.publishOccurrence(ctx, tx, s.Name, dueAt, build(dueAt)) })
		},
	})
	return errors.Join(
		cmp.Or(err, contracts.ValidateName("Schedule.Cron", s.Cron)), contracts.ValidateName("Schedule.Name", s.Name),
		errorUnless(!isDuplicate, fmt.Sprintf("the bus already has a schedule named %q", s.Name)),
		errorUnless(s.Missed >= SendLatest && s.Missed <= SendNone, fmt.Sprintf("Schedule.Missed cannot be %d", s.Missed)),
	)
}

// publishOccurrence derives a single message's id from its occurrence, so that one which a failover repeats is a duplicate.
func (c *core) publishOccurrence(ctx context.Context, tx sqldb.Querier, name string, dueAt time.Time, msg any) error {
	var options []PublishOption
	if _, isMany := msg.(Messages); !isMany {
		sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %d", c.config.Service, name, dueAt.UnixMicro()))
		id := uuid.UUID(sum[:16])
		id[6], id[8] = id[6]&0x0f|0x80, id[8]&0x3f|0x80 // version 8, for a custom layout
		options = append(options, WithID(id.String()))
	}
	return c.publish(ctx, msg, options, func(messages []transport.Outgoing, due outboxdb.Schedule) error {
		return c.storage.write(ctx, tx, messages, due)
	})
}
