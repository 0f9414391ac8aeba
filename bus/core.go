package bus

import (
	"errors"
	"fmt"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/foreign"
	"github.com/millbus/millbus/internal/heartbeat"
	"github.com/millbus/millbus/internal/reply"
	"github.com/millbus/millbus/internal/telemetry"
	"github.com/millbus/millbus/internal/testhook"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/topology"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/transport"
)

// Any is a [*Bus] or a [*Direct].
type Any interface{ getCore() *core }

// core is what the two kinds of bus have in common.
type core struct {
	config    Config
	client    transport.Client
	telemetry *telemetry.Telemetry
	testHooks testhook.Kit // nil outside bustest
	clock     wake.Clock
	replies   *reply.Receiver
	storage   *storage // nil without a database

	// Registrations are collected until the first Start or Publish, which builds from all of them.
	registrationLock sync.Mutex
	built            bool
	build            func() error
	registrationErrs []error
	names            contracts.TypeRegistry
	declaredRoutes   []declaredRoute
	routes           map[reflect.Type]*route
	upcasters        []executor.Upcaster
	buildSteps       []func()
	sagaNames        []string
	consumers        []*Consumer
	admin            *admin.Service

	lifecycleLock sync.Mutex // serializes Start and Stop
	state         atomic.Int32
	tasks         *tasks // set before the state becomes stateRunning
}

func (c *core) getCore() *core { return c }

func newCore(t transport.Transport, config Config, storeErr error) (*core, error) {
	c := &core{config: config.withDefaults(), clock: wake.SystemClock{}, routes: map[reflect.Type]*route{}}
	transportErr := errors.New("the transport is nil")
	if t != nil {
		c.client, transportErr = t.Open(config.Service, c.config.Logger)
	}
	if kit, ok := c.client.(testhook.Kit); ok {
		c.testHooks, c.clock = kit, kit
	}
	err := errors.Join(c.config.validate(), storeErr, transportErr)
	if err == nil {
		c.telemetry, err = telemetry.New(telemetry.Config{
			Service: config.Service, Broker: c.client.Scheme(), Log: c.config.Logger,
			Propagator: c.config.Propagator, Tracers: c.config.TracerProvider, Meters: c.config.MeterProvider,
		})
	}
	if err != nil {
		return nil, fmt.Errorf("millbus: %w", err)
	}
	c.replies = reply.NewReceiver(c.client, c.telemetry)
	c.build = sync.OnceValue(c.buildRegistrations)
	return c, nil
}

// register runs one of the user's registrations, and keeps its error for Start.
func (c *core) register(callSite string, add func() error) {
	c.registrationLock.Lock()
	defer c.registrationLock.Unlock()
	if c.built {
		panic("millbus: " + callSite + ": register names, routes, listeners and handlers before Start, Admin and the first Publish")
	}
	c.addError(callSite, add())
}

func (c *core) addError(callSite string, err error) {
	if err != nil {
		c.registrationErrs = append(c.registrationErrs, fmt.Errorf("%s: %w", callSite, err))
	}
}

// addBuildStep has step run once the names and the routes are known. It needs the registration lock.
func (c *core) addBuildStep(callSite string, step func() error) {
	c.buildSteps = append(c.buildSteps, func() { c.addError(callSite, step()) })
}

// buildRegistrations resolves wire names last, so that the order of registrations does not matter.
func (c *core) buildRegistrations() error {
	c.registrationLock.Lock()
	defer c.registrationLock.Unlock()
	c.built = true
	for _, r := range c.declaredRoutes {
		c.addError(r.callSite, c.addRoute(r))
	}
	for _, step := range c.buildSteps {
		step()
	}
	var listeners []admin.ListenerInfo
	for _, consumer := range c.consumers {
		consumer.build()
		listeners = append(listeners, consumer.getListenerInfo())
	}
	c.addError("Config.Transforms", c.config.Transforms.Validate(c.names.ListNames))
	c.admin = admin.New(c.getAdminBackends(), c.config.Service, listeners...)
	var replicaListeners []heartbeat.Listener
	for i, consumer := range c.consumers {
		c.admin.Listeners[i].SetLocalControl(consumer.getControl(), consumer.gate)
		replicaListeners = append(replicaListeners, heartbeat.Listener{Queue: consumer.config.Queue, Types: consumer.registry.ListNames(), Gate: consumer.gate})
	}
	if c.storage != nil {
		c.storage.replica = heartbeat.NewReplica(c.storage.db, c.config.Service, replicaListeners...)
	}
	if len(c.registrationErrs) == 0 && len(c.routes)+len(c.consumers) > 0 {
		c.shareTopology()
	}
	return errors.Join(c.registrationErrs...)
}

func (c *core) shareTopology() {
	described, meter := c.describe(), topology.NewMeter(c.readTotals)
	c.admin.SetLocalTopology(described, meter)
	if c.storage != nil {
		c.storage.replica.Topology, c.storage.replica.Meter = described, meter
	}
}

// Admin returns the service as operators' tools see it, such as the dashboard. Like Start, it ends the
// registrations.
func (c *core) Admin() *admin.Service {
	_ = c.build() // Start reports the errors
	return c.admin
}

func (c *core) getAdminBackends() admin.Servers {
	backends := admin.Servers{Broker: c.client, Log: c.config.Logger}
	if c.storage != nil {
		backends.DB = (*store.DB)(c.storage.db)
	}
	return backends
}

func (c *core) newReader() *foreign.Reader {
	return &foreign.Reader{Codecs: c.config.Codecs, Transforms: c.config.Transforms, MaxBodyBytes: c.config.MaxBodyBytes}
}

// getCallSite returns the file and line from which its caller was called.
func getCallSite() string { return text.GetCallSite(2) }
