package topology

import (
	"sync"
	"time"
)

// minSampleInterval keeps a rate from being measured over too few messages.
const minSampleInterval = 2 * time.Second

// Rates are messages a second.
type Rates struct {
	Published map[string]float64 `json:"published,omitempty"` // by wire name
	Handled   map[string]float64 `json:"handled,omitempty"`   // by queue
}

// NewRates returns rates of zero.
func NewRates() Rates { return Rates{map[string]float64{}, map[string]float64{}} }

// Add adds other, times factor, to r.
func (r Rates) Add(other Rates, factor float64) {
	for name, rate := range other.Published {
		r.Published[name] += rate * factor
	}
	for queue, rate := range other.Handled {
		r.Handled[queue] += rate * factor
	}
}

// Meter turns a process's totals into rates.
type Meter struct {
	readTotals func() Rates

	mu            sync.Mutex
	sampledAt     time.Time
	totals, rates Rates
}

// NewMeter takes a function that returns the numbers of messages so far.
func NewMeter(readTotals func() Rates) *Meter {
	return &Meter{readTotals: readTotals, sampledAt: time.Now()}
}

// ReadRates returns those since the last sample. The caller must not change them.
func (m *Meter) ReadRates() Rates {
	m.mu.Lock()
	defer m.mu.Unlock()
	if elapsed := time.Since(m.sampledAt); elapsed >= minSampleInterval {
		totals := m.readTotals()
		m.rates = NewRates()
		m.rates.Add(totals, 1/elapsed.Seconds())
		m.rates.Add(m.totals, -1/elapsed.Seconds())
		m.sampledAt, m.totals = time.Now(), totals
	}
	return m.rates
}
