package check

import (
	"database/sql"
	"errors"
	"maps"
	"strings"
)

type set map[string]bool

// subtract returns the elements of s that are not in other.
func (s set) subtract(other set) set {
	difference := maps.Clone(s)
	maps.DeleteFunc(difference, func(element string, _ bool) bool { return other[element] })
	return difference
}

// Snapshot is a database's state at a failover. It names an event by its key, and an echo by its id.
type Snapshot struct {
	sent      set
	effectIDs set
	consumed  set // handled, or stored by a listener, so the broker may have had its ack
	pending   set // in the outbox, and not as a dead letter
}

// TakeSnapshot reads a database that nothing writes to.
func TakeSnapshot(db *sql.DB) (Snapshot, error) {
	s := Snapshot{set{}, set{}, set{}, set{}}
	sent, sentErr := load(db, "SELECT k, '' FROM sent")
	effects, effectsErr := load(db, "SELECT id, k FROM effects")
	echoes, echoesErr := load(db, "SELECT id, k FROM echoes")
	for key := range sent {
		s.sent[key] = true
	}
	for id, keys := range effects {
		s.effectIDs[id], s.consumed[keys[0]] = true, true
	}
	for id := range echoes {
		s.consumed[id] = true
	}
	return s, errors.Join(sentErr, effectsErr, echoesErr, s.addMessages(db, "millbus_inbox"), s.addMessages(db, "millbus_outbox"))
}

func (s Snapshot) addMessages(db *sql.DB, table string) error {
	rows, err := db.Query("SELECT message_id, headers, body FROM " + table + " WHERE body IS NOT NULL")
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		var name, headers string
		var body []byte
		if err := rows.Scan(&name, &headers, &body); err != nil {
			return err
		}
		if !strings.Contains(headers, "Test.Echo") {
			name, err = parseKey(body)
		}
		if err != nil {
			return err
		}
		if table == "millbus_inbox" || strings.Contains(headers, "exception-type") {
			s.consumed[name] = true
		} else {
			s.pending[name] = true
		}
	}
	return rows.Err()
}

// Unreplicated is what old primaries committed and their promoted replicas never received. The zero value is nothing.
type Unreplicated struct {
	sent          set // these events may take effect though they were never committed
	effectIDs     set // these echoes may take effect though their cause did not
	consumed      set // these messages may run again, after later ones of their key
	unrecoverable set // those of consumed that the replica could not send again, which may be lost
}

// Add records one failover, and returns how many commits of events, effects and messages it undid.
func (u *Unreplicated) Add(oldPrimary, replica Snapshot) (undoneCount int) {
	if u.sent == nil {
		*u = Unreplicated{set{}, set{}, set{}, set{}}
	}
	sent, consumed := oldPrimary.sent.subtract(replica.sent), oldPrimary.consumed.subtract(replica.consumed)
	maps.Copy(u.sent, sent)
	maps.Copy(u.effectIDs, oldPrimary.effectIDs.subtract(replica.effectIDs))
	maps.Copy(u.consumed, consumed)
	maps.Copy(u.unrecoverable, consumed.subtract(replica.pending))
	return len(sent) + len(consumed)
}
