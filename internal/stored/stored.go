// Package stored reads the messages that wait in the outbox, the timer table and the inbox, a page at a time.
package stored

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
)

// Message is one row. Its Body is nil unless the page asked for bodies.
type Message struct {
	contracts.Envelope
	// State is an outbox.State, or for the inbox "parked", "running", "awaits-handler" or "waiting".
	State       string
	Reason      string // why it is held or parked
	Destination string // empty in the inbox
	Size        int    // 0 in the inbox
	Age         time.Duration
	DueIn       time.Duration
	Attempts    int
	Behind      int // later messages of its key that wait for it in the inbox
	// Cursor is its position in its list.
	Cursor Cursor
}

// The states of an inbox's rows.
const (
	Parked        = "parked"
	Running       = "running"
	AwaitsHandler = "awaits-handler"
	Waiting       = "waiting"
)

// Cursor is a position in a list. The zero value is before its first row.
type Cursor struct {
	SortKey int64
	Seq     int64  // 0 in the inbox
	RowKey  string // empty outside the inbox
}

// String returns the form that [ParseCursor] reads.
func (c Cursor) String() string { return fmt.Sprintf("%d.%d.%x", c.SortKey, c.Seq, c.RowKey) }

// ParseCursor reads "" as the zero cursor.
func ParseCursor(encoded string) (c Cursor, err error) {
	if encoded == "" {
		return c, nil
	}
	parts := strings.Split(encoded, ".")
	var rowKey []byte
	errs := [3]error{strconv.ErrSyntax}
	if len(parts) == len(errs) {
		c.SortKey, errs[0] = strconv.ParseInt(parts[0], 10, 64)
		c.Seq, errs[1] = strconv.ParseInt(parts[1], 10, 64)
		rowKey, errs[2] = hex.DecodeString(parts[2])
	}
	if cmp.Or(errs[:]...) != nil {
		return c, fmt.Errorf("%.80q is not the position of a page", encoded)
	}
	c.RowKey = string(rowKey)
	return c, nil
}

// List is some of a table's rows, in order.
type List struct {
	db    *sqldb.DB
	table string
	where sqldb.Statement
	// columns are the state, the reason, the destination, the size, the age, the time until due, the attempts and the count behind.
	columns             string
	sortKey, seq        string
	isSortedByRowKeyToo bool
}

// The conditions on the outbox.
const (
	IsAny     = "TRUE"
	IsWaiting = "hold = 'waiting'"
	IsHeld    = "hold <> 'waiting'"
)

// ListOutbox returns a service's pending messages that meet a condition, oldest first.
func ListOutbox(db *sqldb.DB, service, condition string) List {
	return List{
		db: db, table: "{outbox}", where: sqldb.Statement{Query: condition + " AND service = ?", Args: []any{service}}, sortKey: "seq", seq: "seq",
		columns: "COALESCE(hold, 'due'), COALESCE(reason, ''), destination, size, {now} - created_at, 0, 0, 0",
	}
}

// ListScheduled returns a service's scheduled messages, sorted by the column due_at or seq.
func ListScheduled(db *sqldb.DB, service, sortKey string) List {
	return List{
		db: db, table: "{scheduled}", where: sqldb.Statement{Query: "service = ?", Args: []any{service}}, sortKey: sortKey, seq: "seq",
		columns: "'scheduled', '', destination, size, {now} - created_at, due_at - {now}, 0, 0",
	}
}

// ListParked returns a listener's parked messages, those that are due soonest first.
func ListParked(db *sqldb.DB, service, listener string) List {
	return List{
		db: db, table: "{inbox} AS p {index:due}", sortKey: "due_at", seq: "0", isSortedByRowKeyToo: true,
		where: sqldb.Statement{Query: inboxdb.ListenerCondition + " AND due_at IS NOT NULL", Args: []any{service, listener}},
		columns: "CASE WHEN claim <> 0 THEN '" + Running + "' WHEN " + inboxdb.IsTypeParked + " THEN '" + AwaitsHandler + "' ELSE '" + Parked + "' END, reason, '', 0, 0, " +
			"CASE WHEN " + inboxdb.IsTypeParked + " THEN 0 ELSE due_at - {now} END, attempts, " +
			"(SELECT COUNT(*) FROM {inbox} AS b {index:key_hash} WHERE b.line = p.line AND b.place > p.place)",
	}
}

// ListBehindParked returns the messages that wait in a listener's inbox for an earlier one of their key, key by key.
func ListBehindParked(db *sqldb.DB, service, listener string) List {
	return List{
		db: db, table: "{inbox} {index:key_hash}", sortKey: "line", seq: "place",
		where:   sqldb.Statement{Query: inboxdb.ListenerCondition + " AND " + inboxdb.WaitingCondition, Args: []any{service, listener}},
		columns: "'" + Waiting + "', reason, '', 0, 0, 0, attempts, 0",
	}
}

// Narrow returns the list of the one row at a cursor.
func (l List) Narrow(at Cursor) List {
	l.where = l.where.And(sqldb.Statement{Query: l.sortKey + " = ? AND " + l.seq + " = ?", Args: []any{at.SortKey, at.Seq}})
	if l.isSortedByRowKeyToo {
		l.where = l.where.And(sqldb.Statement{Query: "message_key = ?", Args: []any{[]byte(at.RowKey)}})
	}
	return l
}

// Page selects up to Limit rows.
type Page struct {
	After      Cursor
	Limit      int
	WithBodies bool
}

// Read calls visit for each row of a page, while it holds a connection.
func (l List) Read(ctx context.Context, page Page, visit func(Message)) error {
	rowKey, body, tieBreaker, after := "NULL", "NULL", l.seq, any(page.After.Seq)
	if l.isSortedByRowKeyToo {
		rowKey, tieBreaker, after = "message_key", "message_key", []byte(page.After.RowKey)
	}
	if page.WithBodies {
		body = "body"
	}
	where := l.where
	if page.After != (Cursor{}) {
		where = where.And(sqldb.Statement{
			Query: fmt.Sprintf("%s >= ? AND (%[1]s > ? OR %s > ?)", l.sortKey, tieBreaker), Args: []any{page.After.SortKey, page.After.SortKey, after},
		})
	}
	var m Message
	var age, dueIn int64
	var key []byte
	scan := rows.Scanner(&m.State, &m.Reason, &m.Destination, &m.Size, &age, &dueIn, &m.Attempts, &m.Behind, &m.Cursor.SortKey, &m.Cursor.Seq, &key)
	return l.db.Read(ctx, func(row sqldb.Row) (err error) {
		if m.Envelope, err = scan(row); err != nil {
			return err
		}
		rows.RestoreID(&m.Envelope)
		delete(m.Headers, contracts.HeaderRetryState)
		m.Cursor.RowKey, m.Age, m.DueIn = string(key), time.Duration(age)*time.Microsecond, time.Duration(min(dueIn, math.MaxInt64/1000))*time.Microsecond
		if m.Destination == "" {
			m.Age = getTimeSinceSent(m.Envelope)
		}
		visit(m)
		return nil
	}, l.db.SQL(fmt.Sprintf("SELECT %s, %s, %s, %s, message_id, headers, %s FROM %s WHERE %s ORDER BY %[8]s LIMIT ?",
		l.columns, l.sortKey, l.seq, rowKey, body, l.table, where.Query, strings.Join(slices.Compact([]string{l.sortKey, tieBreaker}), ", "))), append(slices.Clip(where.Args), page.Limit)...)
}

// getTimeSinceSent returns 0 if the sender gave no time.
func getTimeSinceSent(e contracts.Envelope) time.Duration {
	sentAt, err := contracts.ParseTime(e.Headers[contracts.HeaderSentAt])
	if err != nil {
		return 0
	}
	return time.Since(sentAt)
}
