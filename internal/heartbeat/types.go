package heartbeat

import (
	"context"
	"encoding/json"
	"sync"
	"time"

	"github.com/millbus/millbus/internal/flow"
	"github.com/millbus/millbus/internal/sqldb"
)

// HandledTypes reads which types any replica of one listener has handled within the last hour.
type HandledTypes struct {
	Listener flow.Listener

	mu     sync.Mutex
	readAt time.Time
	types  map[string]bool
}

// Read returns, for each type, whether a running replica handles it, as of notBefore or later. Callers that wait for
// one query share the next.
func (h *HandledTypes) Read(ctx context.Context, notBefore time.Time) (map[string]bool, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.readAt.After(notBefore) {
		return h.types, nil
	}
	db, startTime, types := h.Listener.DB, time.Now(), map[string]bool{}
	err := db.Read(ctx, func(row sqldb.Row) error {
		var encoded []byte
		var names []string
		var isRunning bool
		err := row.Scan(&encoded, &isRunning)
		if err == nil {
			err = json.Unmarshal(encoded, &names)
		}
		for _, name := range names {
			types[name] = types[name] || isRunning
		}
		return err
	}, db.SQL("SELECT types, expires_at > {now} FROM {heartbeats} WHERE service = ? AND listener = ? AND expires_at > {now} - ? AND types IS NOT NULL"),
		h.Listener.Service, h.Listener.Name, typeRetention.Microseconds())
	if err != nil {
		return nil, err
	}
	h.readAt, h.types = startTime, types
	return types, nil
}
