package tablequeue

import (
	"strings"

	"github.com/millbus/millbus/transport"
)

// matches reports whether a binding takes a routing key, as it would on RabbitMQ.
func matches(bound transport.Routing, key string) bool {
	if bound.Kind != transport.Topic {
		return bound.Kind == transport.Fanout || bound.Key == key
	}
	given := splitWords(key)
	reached := make([]bool, len(given)+1) // whether the pattern so far can stand for that many words
	reached[0] = true
	for _, word := range splitWords(bound.Key) {
		next := make([]bool, len(reached))
		for n := range next {
			if word == "#" {
				next[n] = reached[n] || n > 0 && next[n-1]
			} else {
				next[n] = n > 0 && reached[n-1] && (word == "*" || word == given[n-1])
			}
		}
		reached = next
	}
	return reached[len(given)]
}

func splitWords(key string) []string {
	if key == "" {
		return nil
	}
	return strings.Split(key, ".")
}
