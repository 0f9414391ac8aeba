package transport

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/millbus/millbus/contracts"
)

// Destination is all that a sender needs to know to deliver a message: an exchange or a queue.
type Destination struct {
	Exchange string
	Queue    string
	Routing
	// Declare lists queues to declare first, bound to Exchange, with the same key, if there is one.
	Declare []string
	// AllowNoSubscriber counts a message that no queue takes as sent.
	AllowNoSubscriber bool
}

// Kind is the type of an exchange.
type Kind string

// The kinds of exchange.
const (
	Fanout Kind = ""
	Topic  Kind = "topic"
	Direct Kind = "direct"
)

// Routing is an exchange's kind, and a routing key or a binding key on it. A fanout exchange has no keys.
type Routing struct {
	Kind Kind
	Key  string
}

func (r Routing) validate() error {
	switch {
	case r.Kind != Fanout && r.Kind != Topic && r.Kind != Direct:
		return fmt.Errorf("%.40q is not a kind of exchange", r.Kind)
	case r.Key == "":
		return nil
	}
	return contracts.ValidateName("the routing key", r.Key)
}

// Binding feeds a queue from an exchange.
type Binding struct {
	Exchange string
	Routing
}

// Check returns the configuration errors in a binding.
func (b Binding) Check() error {
	return errors.Join(contracts.ValidateName("the name of an exchange to bind", b.Exchange), b.validate())
}

// maxDestinationBytes is what every store can index.
const maxDestinationBytes = 2000

// Check returns the configuration errors in a destination.
func (d Destination) Check() error {
	errs := []error{contracts.ValidateName("the exchange's name", d.Exchange), d.validate()}
	if d.Queue != "" {
		errs[0] = contracts.ValidateName("the queue's name", d.Queue)
	}
	for _, queue := range d.Declare {
		errs = append(errs, contracts.ValidateName("the name of a queue to declare", queue))
	}
	if size := len(d.String()); size > maxDestinationBytes {
		errs = append(errs, fmt.Errorf("the route's names take %d bytes, over the limit of %d", size, maxDestinationBytes))
	}
	return errors.Join(errs...)
}

// Equal reports whether two destinations are the same in every respect.
func (d Destination) Equal(other Destination) bool {
	return d.Exchange == other.Exchange && d.Queue == other.Queue && d.Routing == other.Routing &&
		d.AllowNoSubscriber == other.AllowNoSubscriber && slices.Equal(d.Declare, other.Declare)
}

// String returns the form that is stored in the outbox, such as "exchange/orders?declare=billing".
func (d Destination) String() string {
	address := "exchange/" + url.PathEscape(d.Exchange)
	if d.Queue != "" {
		address = "queue/" + url.PathEscape(d.Queue)
	}
	if len(d.Declare) == 0 && !d.AllowNoSubscriber && d.Kind == Fanout {
		return address
	}
	options := url.Values{"declare": d.Declare}
	if d.Kind != Fanout {
		options["kind"], options["key"] = []string{string(d.Kind)}, []string{d.Key}
	}
	if d.AllowNoSubscriber {
		options.Set("subscriber", "optional")
	}
	return address + "?" + options.Encode()
}

// ParseDestination reverses [Destination.String].
func ParseDestination(text string) (Destination, error) {
	address, query, _ := strings.Cut(text, "?")
	kind, escaped, _ := strings.Cut(address, "/")
	name, nameErr := url.PathUnescape(escaped)
	options, queryErr := url.ParseQuery(query)
	d := Destination{Declare: options["declare"], AllowNoSubscriber: options.Get("subscriber") == "optional"}
	if keyed := Kind(options.Get("kind")); keyed != Fanout {
		d.Routing = Routing{keyed, options.Get("key")}
	}
	switch kind {
	case "exchange":
		d.Exchange = name
	case "queue":
		d.Queue = name
	}
	if err := errors.Join(nameErr, queryErr, d.Check()); err != nil {
		return Destination{}, fmt.Errorf("destination %.80q: %w", text, err)
	}
	return d, nil
}

// Queues returns the queues that a sender must declare first.
func (d Destination) Queues() []Queue {
	queues := make([]Queue, len(d.Declare))
	for i, name := range d.Declare {
		queues[i].Name = name
		if d.Exchange != "" {
			queues[i].Bind = []Binding{{d.Exchange, d.Routing}}
		}
	}
	return queues
}
