package brokerurl_test

import (
	"fmt"
	"log"
	"log/slog"

	"github.com/millbus/millbus/transport/brokerurl"
)

func Example() {
	for _, url := range []string{"amqp://localhost", "local:queues.db"} {
		client, err := brokerurl.New(url).Open("shop", slog.Default()) // bus.New does this
		check(err)
		fmt.Println(client.Scheme(), client.Close())
	}
	// Output:
	// rabbitmq <nil>
	// local <nil>
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
