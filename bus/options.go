package bus

import (
	"cmp"
	"fmt"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/outboxdb"
)

// PublishOption changes the messages of one Publish.
type PublishOption func(*publishOptions) error

type publishOptions struct {
	id            string
	correlationID string
	headers       contracts.Headers
	routingKey    *string
	schedule      outboxdb.Schedule
	isScheduled   bool
}

// WithID sets the message's id, by which an inbox recognizes a duplicate. The default is a new GUID. Wolverine
// replaces an id that is not a GUID.
func WithID(id string) PublishOption {
	return func(p *publishOptions) error {
		p.id = id
		return errorUnless(id != "", "the id given to WithID is empty")
	}
}

// WithCorrelationID sets the correlation id. The default is that of the message being handled, or a new one.
func WithCorrelationID(id string) PublishOption {
	return func(p *publishOptions) error {
		p.correlationID = id
		return nil
	}
}

// WithHeader adds a header. Names that Millbus or the broker use are refused.
func WithHeader(key, value string) PublishOption {
	return func(p *publishOptions) error {
		if key == "" || contracts.IsReserved(key) {
			return fmt.Errorf("the header name %q is empty or reserved", key)
		}
		p.setHeader(key, value)
		return nil
	}
}

func (p *publishOptions) setHeader(key, value string) {
	if p.headers == nil {
		p.headers = contracts.Headers{}
	}
	p.headers[key] = value
}

// WithKey keeps the message in order with the others of its key, on a listener that is [Listener.Ordered].
// The default is what the contract's MessageKey method returns, if it has one. An empty key is none.
func WithKey(key string) PublishOption {
	return func(p *publishOptions) error {
		p.setHeader(contracts.HeaderGroupID, key)
		return nil
	}
}

// WithRoutingKey replaces the key that a route has from [TopicKey] or [DirectKey].
func WithRoutingKey(key string) PublishOption {
	return func(p *publishOptions) error {
		p.routingKey = &key
		return nil
	}
}

// WithDelay keeps the message in the database for that long after Publish. To [Bus.Cancel] it, give it
// [WithTimerName] or [WithID].
func WithDelay(delay time.Duration) PublishOption {
	return func(p *publishOptions) error {
		p.schedule.After, p.schedule.At, p.isScheduled = max(delay, 0), time.Time{}, true
		return nil
	}
}

// WithDueTime is [WithDelay] until a time, by the database's clock.
func WithDueTime(at time.Time) PublishOption {
	return func(p *publishOptions) error {
		p.schedule.After, p.schedule.At, p.isScheduled = 0, at, true
		return validateTime("WithDueTime", at)
	}
}

// WithTimerName names a message that has [WithDelay] or [WithDueTime], and cancels the pending message of that name.
// Each message gets a new id, so the name can be used again after its timer has fired.
func WithTimerName(name string) PublishOption {
	return func(p *publishOptions) error {
		p.schedule.TimerName = name
		p.setHeader(contracts.HeaderTimerName, name)
		return contracts.ValidateName("the name given to WithTimerName", name)
	}
}

// WithDeliverBy has listeners drop the message, and count it as expired, if its attempt would begin after a time.
func WithDeliverBy(deadline time.Time) PublishOption {
	return func(p *publishOptions) error {
		p.setHeader(contracts.HeaderDeliverBy, contracts.FormatTime(deadline))
		return validateTime("WithDeliverBy", deadline)
	}
}

// validateTime catches a time that was never set.
func validateTime(option string, t time.Time) error {
	if year := t.UTC().Year(); year < 1970 || year > 9999 {
		return fmt.Errorf("the time given to %s is in the year %d", option, year)
	}
	return nil
}

func resolveOptions(options []PublishOption) (p publishOptions, err error) {
	for _, option := range options {
		if err := option(&p); err != nil {
			return p, err
		}
	}
	if p.schedule.TimerName == "" {
		return p, nil
	}
	return p, cmp.Or(
		errorUnless(p.isScheduled, "WithTimerName requires WithDelay or WithDueTime"),
		errorUnless(p.id == "", "WithTimerName cannot be combined with WithID, since a timer that reuses an id would be dropped as a duplicate"),
	)
}
