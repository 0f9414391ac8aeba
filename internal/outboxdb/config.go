package outboxdb

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/millbus/millbus/outbox"
)

const maxBatchSize = 10_000

// ValidateConfig returns the errors in the settings.
func ValidateConfig(c outbox.RelayConfig) error {
	var errs []error
	if c.BatchSize < 0 || c.BatchSize > maxBatchSize {
		errs = append(errs, fmt.Errorf("Relay.BatchSize is %d, and must be from 1 to %d", c.BatchSize, maxBatchSize))
	}
	if c.PollInterval < 0 || c.Lease < 0 {
		errs = append(errs, fmt.Errorf("Relay.PollInterval is %v and Relay.Lease is %v, and neither may be negative", c.PollInterval, c.Lease))
	}
	return errors.Join(errs...)
}

func applyDefaults(c outbox.RelayConfig) outbox.RelayConfig {
	c.BatchSize = cmp.Or(c.BatchSize, 1000)
	c.PollInterval = cmp.Or(c.PollInterval, time.Second)
	c.Lease = cmp.Or(c.Lease, 10*time.Second)
	return c
}
