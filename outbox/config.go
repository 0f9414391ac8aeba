package outbox

import (
	"time"
)

// RelayConfig tunes a relay. A zero field means its default.
type RelayConfig struct {
	// Disabled leaves the outbox to another process, or to calls of the bus's RelayOnce.
	Disabled bool
	// BatchSize is the most rows in one claim. Default 1,000.
	BatchSize int
	// PollInterval is how often an idle relay looks for rows that other processes wrote. Default 1 s.
	PollInterval time.Duration
	// Lease is how long a dead relay's rows wait before another takes them. Default 10 s.
	Lease time.Duration
}
