package outbox

import (
	"context"
	"encoding/json"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/stored"
)

// Backlog describes what the broker has not yet confirmed.
type Backlog struct {
	Pending   int           `json:"pending"` // every such message, the held ones too
	Held      int           `json:"held"`    // see [Outbox.Held]
	Waiting   int           `json:"waiting"` // those behind an earlier message of their key
	OldestAge time.Duration `json:"-"`       // since the oldest was published, or 0 if there is none
}

// MarshalJSON writes the age in seconds.
func (b Backlog) MarshalJSON() ([]byte, error) {
	type plain Backlog
	return json.Marshal(struct {
		plain
		Seconds float64 `json:"oldest_age_seconds"`
	}{plain(b), b.OldestAge.Seconds()})
}

// Backlog counts the messages that wait.
func (o *Outbox) Backlog(ctx context.Context) (Backlog, error) {
	var backlog Backlog
	var micros int64
	err := o.db.Read(ctx, sqldb.Into(&backlog.Pending, &backlog.Held, &backlog.Waiting, &micros),
		o.db.SQL("SELECT COUNT(*), COUNT(CASE WHEN "+stored.IsHeld+" THEN 1 END), COUNT(CASE WHEN "+stored.IsWaiting+" THEN 1 END), "+
			"COALESCE({now} - MIN(created_at), 0) FROM {outbox} WHERE service = ?"), o.service)
	backlog.OldestAge = time.Duration(micros) * time.Microsecond
	return backlog, err
}

// State is a message's state in the outbox.
type State string

const (
	// Due means that the message is waiting for a relay, or being sent.
	Due State = "due"
	// NotTaken means that it is held because no queue took it. The relay sends it once one does.
	NotTaken State = "not-taken"
	// Refused means that it is held because the broker rejected it. It stays until it is retried or discarded.
	Refused State = "refused"
	// Waiting means that an earlier message of its key has yet to be sent.
	Waiting State = "waiting"
	// Scheduled means that it is not due yet.
	Scheduled State = "scheduled"
)

// Message describes a row of the outbox.
type Message struct {
	Seq         int64 // names the row to methods such as [Outbox.Retry]
	ID          string
	Type        string
	Key         string
	Tenant      string
	TimerName   string
	Destination string
	Size        int
	State       State
	Reason      string // why it is held
	Age         time.Duration
	DueIn       time.Duration // if it is scheduled
}

// Pending returns up to limit messages whose Seq is above after, oldest first.
func (o *Outbox) Pending(ctx context.Context, after int64, limit int) ([]Message, error) {
	return o.readPage(ctx, stored.ListOutbox(o.db, o.service, stored.IsAny), after, limit)
}

// Held is [Outbox.Pending] for the messages that the relay holds.
func (o *Outbox) Held(ctx context.Context, after int64, limit int) ([]Message, error) {
	return o.readPage(ctx, stored.ListOutbox(o.db, o.service, stored.IsHeld), after, limit)
}

// Waiting is [Outbox.Pending] for the messages that wait for an earlier one of their key.
func (o *Outbox) Waiting(ctx context.Context, after int64, limit int) ([]Message, error) {
	return o.readPage(ctx, stored.ListOutbox(o.db, o.service, stored.IsWaiting), after, limit)
}

func (o *Outbox) readPage(ctx context.Context, list stored.List, after int64, limit int) (messages []Message, err error) {
	err = list.Read(ctx, stored.Page{After: stored.Cursor{SortKey: after, Seq: after}, Limit: limit}, func(m stored.Message) {
		messages = append(messages, Message{
			Seq: m.Cursor.Seq, ID: m.ID, Type: m.Type(), Key: m.Headers[contracts.HeaderGroupID], Tenant: m.Tenant(), TimerName: m.Headers[contracts.HeaderTimerName],
			Destination: m.Destination, Size: m.Size, State: State(m.State), Reason: m.Reason, Age: m.Age, DueIn: m.DueIn,
		})
	})
	return messages, err
}
