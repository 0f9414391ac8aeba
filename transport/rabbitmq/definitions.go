package rabbitmq

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/millbus/millbus/transport"
)

// Definitions returns a bus's topology in a virtual host, as JSON for "rabbitmqctl import_definitions" or
// the management UI. It is what [New] with the same options would declare, for a bus with [VerifyOnly].
// Its queues are classic unless options has [QuorumQueues], since it cannot know the virtual host's default type.
func Definitions(topology transport.Topology, vhost string, options ...Option) ([]byte, error) {
	type object = map[string]any
	s := newSettings("", options)
	exchanges, queues, bindings := map[string]object{}, map[string]object{}, map[string]object{}
	addExchange := func(name string, kind transport.Kind) {
		exchanges[name] = object{"name": name, "vhost": vhost, "type": toExchangeType(kind), "durable": true, "auto_delete": false, "arguments": object{}}
	}
	addQueue := func(queue transport.Queue) {
		if queues[queue.Name] == nil && queue.Name != "" {
			queues[queue.Name] = object{"name": queue.Name, "vhost": vhost, "durable": true, "auto_delete": false, "arguments": s.buildQueueArguments(s.queueType, queue)}
		}
	}
	for _, to := range topology.Destinations {
		if to.Exchange != "" {
			addExchange(to.Exchange, to.Kind)
		}
	}
	for _, queue := range topology.AllQueues() {
		addQueue(queue)
		addQueue(transport.Queue{Name: queue.DeadLetter})
		for _, b := range queue.Bind {
			addExchange(b.Exchange, b.Kind)
			bindings[fmt.Sprintf("%q %q %q", b.Exchange, queue.Name, b.Key)] = object{
				"source": b.Exchange, "vhost": vhost, "destination": queue.Name, "destination_type": "queue", "routing_key": b.Key, "arguments": object{},
			}
		}
	}
	sorted := func(named map[string]object) []object {
		list := []object{}
		for _, name := range slices.Sorted(maps.Keys(named)) {
			list = append(list, named[name])
		}
		return list
	}
	return json.MarshalIndent(object{"exchanges": sorted(exchanges), "queues": sorted(queues), "bindings": sorted(bindings)}, "", "  ")
}
