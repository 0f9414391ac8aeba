package text

import "strings"

const queueInURI = "://queue/"

// FormatQueueURI returns the address of a queue on a kind of broker, such as rabbitmq://queue/orders.
func FormatQueueURI(scheme, queue string) string { return scheme + queueInURI + queue }

// ParseQueueURI returns an empty queue if uri is not a queue's address.
func ParseQueueURI(uri string) (scheme, queue string) {
	scheme, queue, _ = strings.Cut(uri, queueInURI)
	return scheme, queue
}
