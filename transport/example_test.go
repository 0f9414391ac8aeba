package transport_test

import (
	"fmt"

	"github.com/millbus/millbus/transport"
)

func ExampleDestination() {
	to := transport.Destination{Exchange: "orders", Routing: transport.Routing{Kind: transport.Topic, Key: "order.placed"}}
	fmt.Println(to)
	// Output: exchange/orders?key=order.placed&kind=topic
}
