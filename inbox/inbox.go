// Package inbox shows the messages that a listener has stored for a later attempt:
//
//	parked, err := listener.Inbox().Parked(ctx, 100)
package inbox

import (
	"context"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/stored"
)

// Inbox is one listener's part of the inbox table.
type Inbox struct {
	db       *sqldb.DB
	service  string
	listener string
}

// New returns the inbox of a service's listener, which is identified by its queue's name. Programs get theirs from a listener.
func New(db *sqldb.DB, service, listener string) *Inbox { return &Inbox{db, service, listener} }

// ParkedMessage describes a message that waits for its next attempt, or is in one under a lease.
type ParkedMessage struct {
	ID       string
	Type     string
	Key      string
	Tenant   string
	Attempts int
	Reason   string
	DueIn    time.Duration
	Behind   int // later messages of its key that wait for it
	// InAttempt is set while a replica has leased the message. DueIn is then the rest of the lease.
	InAttempt bool
	// AwaitsHandler is set if only another replica has a handler for its type. DueIn is then 0.
	AwaitsHandler bool
}

// Parked returns the limit parked messages that are due soonest.
func (in *Inbox) Parked(ctx context.Context, limit int) ([]ParkedMessage, error) {
	var parked []ParkedMessage
	err := stored.ListParked(in.db, in.service, in.listener).Read(ctx, stored.Page{Limit: limit}, func(m stored.Message) {
		parked = append(parked, ParkedMessage{
			ID: m.ID, Type: m.Type(), Key: m.Headers[contracts.HeaderGroupID], Tenant: m.Tenant(), Attempts: m.Attempts, Reason: m.Reason,
			DueIn: m.DueIn, Behind: m.Behind, InAttempt: m.State == stored.Running, AwaitsHandler: m.State == stored.AwaitsHandler,
		})
	})
	return parked, err
}

// Counts are the numbers of messages in an inbox.
type Counts struct {
	Parked  int `json:"parked"`
	Waiting int `json:"waiting"` // messages behind a parked one of their key
}

// Count returns the numbers of parked and waiting messages.
func (in *Inbox) Count(ctx context.Context) (counts Counts, err error) {
	err = in.db.Read(ctx, sqldb.Into(&counts.Parked, &counts.Waiting),
		in.db.SQL("SELECT (SELECT COUNT(*) FROM {inbox} {index:due} WHERE "+inboxdb.ListenerCondition+" AND due_at IS NOT NULL), "+
			"(SELECT COUNT(*) FROM {inbox} {index:key_hash} WHERE "+inboxdb.ListenerCondition+" AND "+inboxdb.WaitingCondition+")"), in.service, in.listener, in.service, in.listener)
	return counts, err
}

// SkipCooldowns makes every message due now that waits out a cooldown or a snooze, and returns how many there were.
func (in *Inbox) SkipCooldowns(ctx context.Context) (int, error) {
	return inboxdb.NewWriter(in.db, in.service, in.listener).SkipCooldowns(ctx)
}
