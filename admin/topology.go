package admin

import (
	"context"
	"fmt"

	"github.com/millbus/millbus/internal/heartbeat"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/topology"
)

// Topology is what some services publish and handle.
type Topology struct {
	Services []ServiceTopology `json:"services"`
	// Gaps says which services are left out, and why.
	Gaps []string `json:"gaps,omitempty"`
}

// ServiceTopology has a service's Routes, Listeners and Contracts. Its Rates are the messages a second that its
// replicas published and handled between their last two heartbeats.
type ServiceTopology struct {
	Name string `json:"service"`
	topology.Service
	Rates topology.Rates `json:"rates"`
}

// SetLocalTopology is for the bus that the service describes.
func (s *Service) SetLocalTopology(described *topology.Service, meter *topology.Meter) {
	s.localTopology, s.localMeter = described, meter
}

// ReadTopology returns the topology of each service as it last ran.
func ReadTopology(ctx context.Context, services ...*Service) Topology {
	t := Topology{Services: []ServiceTopology{}}
	for _, s := range services {
		described, rates, err := s.readTopology(ctx)
		switch {
		case err != nil:
			t.Gaps = append(t.Gaps, fmt.Sprintf("cannot read the topology of %s: %s", s.Name, text.FormatError(err)))
		case described == nil:
			t.Gaps = append(t.Gaps, s.Name+" has not recorded any route or listener")
		default:
			t.Services = append(t.Services, ServiceTopology{s.Name, *described, rates})
		}
	}
	return t
}

func (s *Service) readTopology(ctx context.Context) (described *topology.Service, rates topology.Rates, err error) {
	described = s.localTopology
	switch {
	case s.db == nil && described == nil:
		return nil, rates, nil
	case s.db == nil:
		return described, s.localMeter.ReadRates(), nil
	case described == nil:
		if described, err = heartbeat.ReadTopology(ctx, s.db, s.Name); err != nil {
			return nil, rates, err
		}
	}
	rates, err = heartbeat.ReadRates(ctx, s.db, s.Name)
	return described, rates, err
}

// MarshalAsyncAPI returns an AsyncAPI 3 document, with a channel for each exchange and queue and a JSON Schema for each contract.
func (t Topology) MarshalAsyncAPI() ([]byte, error) {
	services := map[string]topology.Service{}
	for _, s := range t.Services {
		services[s.Name] = s.Service
	}
	return topology.MarshalAsyncAPI(services)
}
