package bus

import (
	"reflect"
	"slices"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/gotype"
	"github.com/millbus/millbus/internal/topology"
	"github.com/millbus/millbus/transport"
)

// Topology returns the exchanges, queues and bindings that the bus needs, as for rabbitmq.Definitions.
// Like Start, it ends the registrations and reports their errors.
func (c *core) Topology() (needed transport.Topology, err error) {
	err = c.build()
	for _, r := range c.declaredRoutes {
		if !slices.ContainsFunc(needed.Destinations, r.to.Equal) {
			needed.Destinations = append(needed.Destinations, r.to)
		}
	}
	for _, consumer := range c.consumers {
		needed.Queues = append(needed.Queues, consumer.config.getQueue())
	}
	return needed, err
}

// describe returns the valid registrations as operators' tools show them.
func (c *core) describe() *topology.Service {
	described := &topology.Service{Transport: c.client.Scheme(), Contracts: map[string]contracts.Description{}}
	addContract := func(t reflect.Type) string {
		contract, _ := gotype.Base(t)
		name, _ := c.names.Of(t)
		described.Contracts[name] = c.config.Codecs.Describe(contract)
		return name
	}
	for _, r := range c.declaredRoutes {
		described.Routes = append(described.Routes, topology.Route{Type: addContract(r.contract), Queue: r.to.Queue, Binding: topology.NewBinding(r.to.Exchange, r.to.Routing)})
	}
	for _, consumer := range c.consumers {
		listener := topology.Listener{Queue: consumer.config.Queue}
		for _, binding := range consumer.config.listBindings() {
			listener.Bindings = append(listener.Bindings, topology.NewBinding(binding.Exchange, binding.Routing))
		}
		for _, r := range consumer.registrations {
			listener.Types = append(listener.Types, addContract(r.Contract()))
		}
		described.Listeners = append(described.Listeners, listener)
	}
	return described
}

func (c *core) readTotals() topology.Rates {
	totals := topology.NewRates()
	for _, r := range c.routes {
		totals.Published[r.name] = float64(r.publishedCount.Load())
	}
	for _, consumer := range c.consumers {
		for _, r := range consumer.registrations {
			totals.Handled[consumer.config.Queue] += float64(r.Metrics.HandledCount.Load())
		}
	}
	return totals
}
