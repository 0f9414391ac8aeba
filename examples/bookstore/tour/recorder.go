package tour

import (
	"database/sql/driver"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// recorder sees what the services' HTTP routes do not show: their log lines, and each attempt of a handler.
type recorder struct {
	failOnce sync.Map // ids whose next run fails

	mu    sync.Mutex
	lines []map[string]any
	runs  map[string][]time.Time // when each run of an id ended
}

func (w *recorder) middleware(next message.HandlerFunc) message.HandlerFunc {
	return func(m *message.Message) ([]*message.Message, error) {
		defer func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			if w.runs == nil {
				w.runs = map[string][]time.Time{}
			}
			w.runs[m.UUID] = append(w.runs[m.UUID], time.Now())
		}()
		if _, fail := w.failOnce.LoadAndDelete(m.UUID); fail {
			return nil, driver.ErrBadConn
		}
		return next(m)
	}
}

func (w *recorder) getAttemptTimes(id string) []time.Time {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.runs[id])
}

// Write takes one line of a JSON log.
func (w *recorder) Write(line []byte) (int, error) {
	var fields map[string]any
	err := json.Unmarshal(line, &fields)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lines = append(w.lines, fields)
	return len(line), err
}

// count returns how often a text was logged for a message.
func (w *recorder) count(text, id string) (n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, line := range w.lines {
		if line["msg"] == text && line["message_id"] == id {
			n++
		}
	}
	return n
}

// last returns a field of the last line with the given text.
func (w *recorder) last(text, field string) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, line := range slices.Backward(w.lines) {
		if line["msg"] == text {
			return fmt.Sprint(line[field])
		}
	}
	return "nothing"
}
