package rabbitmq_test

import (
	"fmt"
	"log"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/transport/rabbitmq"
)

type OrderPlaced struct{ Item string }

func (OrderPlaced) MessageType() string { return "Shop.OrderPlaced" }

func ExampleDefinitions() {
	b, err := bus.NewWithoutDB(rabbitmq.New("amqp://localhost", rabbitmq.VerifyOnly()), bus.Config{Service: "shop"})
	check(err)
	bus.Route[OrderPlaced](b, "orders")
	topology, err := b.Topology()
	check(err)
	definitions, err := rabbitmq.Definitions(topology, "/")
	check(err)
	fmt.Printf("%s", definitions)
	// Output:
	// {
	//   "bindings": [],
	//   "exchanges": [
	//     {
	//       "arguments": {},
	//       "auto_delete": false,
	//       "durable": true,
	//       "name": "orders",
	//       "type": "fanout",
	//       "vhost": "/"
	//     }
	//   ],
	//   "queues": []
	// }
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
