package bus

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/foreign"
	"github.com/millbus/millbus/internal/gotype"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/transport"
)

// Name gives a wire name to a type that cannot have a MessageType method, such as generated code.
func Name[T any](b Any, name string) {
	c := b.getCore()
	c.register(getCallSite(), func() error { return c.names.Set(reflect.TypeFor[T](), name) })
}

// Alias lets handlers of T also take messages under a wire name that T once had. If its fields changed too, use [Upcast].
func Alias[T any](b Any, formerName string) {
	c := b.getCore()
	c.register(getCallSite(), func() error { return c.names.Alias(reflect.TypeFor[T](), formerName) })
}

// Route sends messages of type T to an exchange, which is a fanout unless an option gives it a key. A
// type with several routes takes them all.
func Route[T any](b Any, exchange string, options ...RouteOption) {
	b.getCore().declareRoute(declaredRoute{callSite: getCallSite(), contract: reflect.TypeFor[T](), to: transport.Destination{Exchange: exchange}}, options)
}

// RouteToQueue sends messages of type T straight to one queue, as for a command.
func RouteToQueue[T any](b Any, queue string, options ...RouteOption) {
	b.getCore().declareRoute(declaredRoute{callSite: getCallSite(), contract: reflect.TypeFor[T](), to: transport.Destination{Queue: queue}}, options)
}

// RouteOption changes a route.
type RouteOption func(*declaredRoute)

// TopicKey makes the route's exchange a topic exchange, and sends with a routing key such as "order.placed".
func TopicKey(key string) RouteOption {
	return func(r *declaredRoute) { r.to.Routing = transport.Routing{Kind: transport.Topic, Key: key} }
}

// DirectKey makes the route's exchange a direct exchange, and sends with a routing key.
func DirectKey(key string) RouteOption {
	return func(r *declaredRoute) { r.to.Routing = transport.Routing{Kind: transport.Direct, Key: key} }
}

// AllowNoSubscriber drops a message that no queue takes. By default it waits in the outbox until one does.
func AllowNoSubscriber() RouteOption {
	return func(r *declaredRoute) { r.to.AllowNoSubscriber = true }
}

// DeclareQueues declares and binds queues before the first message is sent, so that a subscriber which
// has never run yet misses nothing.
func DeclareQueues(queues ...string) RouteOption {
	return func(r *declaredRoute) { r.to.Declare = append(r.to.Declare, queues...) }
}

// CloudEventsBinary adds CloudEvents' attributes to the headers. The event's source is "/" and the service's name.
func CloudEventsBinary() RouteOption {
	return func(r *declaredRoute) { r.format = foreign.WriteBinaryCloudEvent }
}

// CloudEventsStructured is [CloudEventsBinary] with the attributes and the payload in one JSON body.
func CloudEventsStructured() RouteOption {
	return func(r *declaredRoute) { r.format = foreign.WriteStructuredCloudEvent }
}

// formatFunc rewrites a message for one destination, and may change its headers.
type formatFunc func(contracts.Envelope) (contracts.Envelope, error)

type declaredRoute struct {
	format   formatFunc // nil for Millbus's own envelope
	callSite string
	contract reflect.Type
	to       transport.Destination
}

// route is all that Publish needs to know about a type.
type route struct {
	name           string
	destinations   []transport.Destination
	formats        []formatFunc // one for each destination
	tracer         *telemetry.PublishTracer
	publishedCount atomic.Int64
}

func (c *core) declareRoute(r declaredRoute, options []RouteOption) {
	for _, option := range options {
		option(&r)
	}
	c.register(r.callSite, func() error {
		c.declaredRoutes = append(c.declaredRoutes, r)
		return errors.Join(r.to.Check(), errorUnless(r.to.Queue == "" || r.to.Kind == transport.Fanout, "a route to a queue has no routing key"))
	})
}

func (c *core) addRoute(declared declaredRoute) error {
	name, err := c.names.Of(declared.contract)
	if err != nil {
		return err
	}
	contract, _ := gotype.Base(declared.contract) // Of has checked it
	target := cmp.Or(declared.to.Exchange, declared.to.Queue)
	r := c.routes[contract]
	if r == nil {
		r = &route{name: name, tracer: c.telemetry.NewPublishTracer(target, name)}
		c.routes[contract] = r
	}
	if slices.ContainsFunc(r.destinations, func(to transport.Destination) bool {
		return to.Exchange == declared.to.Exchange && to.Queue == declared.to.Queue && to.Key == declared.to.Key
	}) {
		return fmt.Errorf("%v is already routed to %q", contract, target)
	}
	r.destinations, r.formats = append(r.destinations, declared.to), append(r.formats, declared.format)
	return c.config.Codecs.Validate(contract)
}

func (c *core) findRoute(msg any) (*route, error) {
	contract, err := gotype.Base(reflect.TypeOf(msg))
	if err != nil {
		return nil, err
	}
	if r := c.routes[contract]; r != nil {
		return r, nil
	}
	if contract.Kind() == reflect.Slice {
		return nil, fmt.Errorf("%v has no route; to publish its elements, pass bus.Many(messages)", contract)
	}
	return nil, fmt.Errorf("%v has no route; call bus.Route or bus.RouteToQueue before Start", contract)
}

// getDestinations returns the route's destinations, with routingKey, if it is set, in place of any that they have.
func (r *route) getDestinations(routingKey *string) ([]transport.Destination, error) {
	if routingKey == nil {
		return r.destinations, nil
	}
	destinations, hasKey := slices.Clone(r.destinations), false
	for i := range destinations {
		to := &destinations[i]
		if to.Kind == transport.Fanout {
			continue
		}
		to.Key, hasKey = *routingKey, true
		if err := cmp.Or(to.Check(), errorUnless(len(to.Declare) == 0, "WithRoutingKey does not support a route with DeclareQueues")); err != nil {
			return nil, err
		}
	}
	if !hasKey {
		return nil, errors.New("WithRoutingKey needs a route with TopicKey or DirectKey")
	}
	return destinations, nil
}
