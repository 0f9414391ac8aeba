package topology

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/millbus/millbus/contracts"
)

type object = map[string]any

// asyncAPI collects the sections of a document.
type asyncAPI struct{ channels, operations, messages, schemas object }

// MarshalAsyncAPI returns the AsyncAPI 3 document of some services, which are given by name. Its version is a hash of the rest.
func MarshalAsyncAPI(services map[string]Service) ([]byte, error) {
	api, names := asyncAPI{object{}, object{}, object{}, object{}}, slices.Sorted(maps.Keys(services))
	for _, name := range names { // first, so that a type's schema is its publisher's
		for _, route := range services[name].Routes {
			api.addRoute(name, services[name], route)
		}
	}
	for _, name := range names {
		for _, listener := range services[name].Listeners {
			api.addListener(name, services[name], listener)
		}
	}
	document := object{
		"asyncapi": "3.0.0", "channels": api.channels, "operations": api.operations,
		"components": object{"messages": api.messages, "schemas": api.schemas},
	}
	content, err := json.Marshal(document)
	if err != nil {
		return nil, err
	}
	document["info"] = object{"title": cmp.Or(strings.Join(names, ", "), "No services"), "version": fmt.Sprintf("%.6x", sha256.Sum256(content))}
	return json.MarshalIndent(document, "", "  ")
}

var invalidKeyPattern = regexp.MustCompile(`[^\w.-]`)

// formatKey returns a key that needs no escaping in a reference, and that differs for different names.
func formatKey(parts ...string) string {
	name := strings.Join(parts, ".")
	if !invalidKeyPattern.MatchString(name) {
		return name
	}
	return fmt.Sprintf("%s-%.4x", invalidKeyPattern.ReplaceAllString(name, "_"), sha256.Sum256([]byte(name)))
}

func newReference(path ...string) object { return object{"$ref": "#/" + strings.Join(path, "/")} }

func (a asyncAPI) addRoute(serviceName string, service Service, route Route) {
	if route.Queue != "" {
		a.addOperation(serviceName, service, "send", a.addQueue(route.Queue, service), route.Type)
	} else {
		a.addOperation(serviceName, service, "send", a.addExchange(route.Binding, service), route.Type)
	}
}

func (a asyncAPI) addListener(serviceName string, service Service, listener Listener) {
	key := a.addQueue(listener.Queue, service)
	var sources []string
	for _, binding := range listener.Bindings {
		a.addExchange(Binding{Exchange: binding.Exchange, Kind: binding.Kind}, service)
		sources = append(sources, strings.TrimSpace(binding.Exchange+" "+binding.Key))
	}
	if len(sources) > 0 {
		channel := a.channels[key].(object)
		channel["description"], channel["x-bindings"] = "Bound to "+strings.Join(sources, ", "), listener.Bindings
	}
	for _, messageType := range listener.Types {
		a.addOperation(serviceName, service, "receive", key, messageType)
	}
}

func (a asyncAPI) addExchange(to Binding, service Service) (key string) {
	key = formatKey("exchange", to.Exchange)
	if to.Key != "" {
		key = formatKey("exchange", to.Exchange, "key", to.Key)
	}
	a.addChannel(key, cmp.Or(to.Key, to.Exchange), service, object{
		"is": "routingKey", "exchange": object{"name": to.Exchange, "type": cmp.Or(to.Kind, "fanout"), "durable": true, "autoDelete": false},
	})
	return key
}

func (a asyncAPI) addQueue(name string, service Service) (key string) {
	key = formatKey("queue", name)
	a.addChannel(key, name, service, object{"is": "queue", "queue": object{"name": name, "durable": true, "exclusive": false, "autoDelete": false}})
	return key
}

func (a asyncAPI) addChannel(key, address string, service Service, amqpBinding object) {
	if a.channels[key] != nil {
		return
	}
	channel := object{"address": address, "messages": object{}}
	if service.Transport == "rabbitmq" {
		channel["bindings"] = object{"amqp": amqpBinding}
	}
	a.channels[key] = channel
}

// addOperation adds a type to the service's one operation on a channel.
func (a asyncAPI) addOperation(serviceName string, service Service, action, channelKey, messageType string) {
	messageKey, key := a.addMessage(messageType, service.Contracts[messageType]), formatKey(serviceName, action, channelKey)
	a.channels[channelKey].(object)["messages"].(object)[messageKey] = newReference("components", "messages", messageKey)
	operation, exists := a.operations[key].(object)
	if !exists {
		operation = object{"action": action, "channel": newReference("channels", channelKey), "tags": []object{{"name": serviceName}}, "messages": []object{}}
		a.operations[key] = operation
	}
	operation["messages"] = append(operation["messages"].([]object), newReference("channels", channelKey, "messages", messageKey))
}

func (a asyncAPI) addMessage(messageType string, contract contracts.Description) (key string) {
	key = formatKey(messageType)
	if a.messages[key] != nil {
		return key
	}
	message := object{"name": messageType, "contentType": contract.ContentType}
	if contract.Schema != nil {
		message["payload"] = resolveReferences(contract.Schema, messageType)
	}
	for name, definition := range contract.Definitions {
		a.schemas[formatKey(messageType, name)] = resolveReferences(definition, messageType)
	}
	a.messages[key] = message
	return key
}

// resolveReferences returns a copy of a schema whose references point into the document.
func resolveReferences(schema any, messageType string) any {
	switch schema := schema.(type) {
	case object:
		if name, isReference := schema["$ref"].(string); isReference {
			return newReference("components", "schemas", formatKey(messageType, name))
		}
		resolved := make(object, len(schema))
		for key, value := range schema {
			resolved[key] = resolveReferences(value, messageType)
		}
		return resolved
	case []any:
		resolved := make([]any, len(schema))
		for i, value := range schema {
			resolved[i] = resolveReferences(value, messageType)
		}
		return resolved
	}
	return schema
}
