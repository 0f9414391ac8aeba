package testenv

import (
	"bytes"
	"log/slog"
	"strings"
	"sync"
	"testing"
)

// Logs gathers a test's log lines, and shows the last of them if the test fails.
type Logs struct {
	mu   sync.Mutex
	text bytes.Buffer
}

// NewLogs returns an empty log.
func NewLogs(t testing.TB) *Logs {
	logs := &Logs{}
	t.Cleanup(func() {
		if text := logs.String(); t.Failed() {
			t.Log("the log ends:\n" + text[max(len(text)-2000, 0):])
		}
	})
	return logs
}

// Logger returns a logger that writes here.
func (l *Logs) Logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

func (l *Logs) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *Logs) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// Count returns how often text was logged.
func (l *Logs) Count(text string) int { return strings.Count(l.String(), text) }

// WaitForText waits until text is logged.
func (l *Logs) WaitForText(t testing.TB, text string) {
	t.Helper()
	WaitUntilEqual(t, true, func() bool { return l.Count(text) > 0 }, "waiting for %q in the log", text)
}
