// Package topology describes what a service publishes and handles, and at which rates, for operators' tools.
package topology

import (
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/transport"
)

// Service is what one replica registered.
type Service struct {
	// Transport is the scheme of its transport, such as "rabbitmq".
	Transport string     `json:"transport"`
	Routes    []Route    `json:"routes,omitempty"`
	Listeners []Listener `json:"listeners,omitempty"`
	// Contracts are by wire name.
	Contracts map[string]contracts.Description `json:"contracts,omitempty"`
}

// Route sends one type to a queue, or else to an exchange.
type Route struct {
	Type  string `json:"type"`
	Queue string `json:"queue,omitempty"`
	Binding
}

// Binding names an exchange, and a key on it. Kind is empty for a fanout exchange.
type Binding struct {
	Exchange string `json:"exchange,omitempty"`
	Kind     string `json:"kind,omitempty"`
	Key      string `json:"key,omitempty"`
}

// Listener is a queue, what feeds it, and the types that have a handler.
type Listener struct {
	Queue    string    `json:"queue"`
	Bindings []Binding `json:"bindings,omitempty"`
	Types    []string  `json:"types"`
}

// NewBinding converts a transport's form.
func NewBinding(exchange string, routing transport.Routing) Binding {
	return Binding{exchange, string(routing.Kind), routing.Key}
}
