package admin

import (
	"context"
	"errors"

	"github.com/millbus/millbus/internal/sagadb"
)

type (
	// SagaSummary has a saga's Name, and the number of its instances that are Running.
	SagaSummary = sagadb.Summary
	// SagaFilter selects the instances of a Saga by ID, Tenant, whether they are Completed, and how long they have been idle.
	SagaFilter = sagadb.Filter
	// SagaInstance describes an instance: its Status, State, pending Timeouts and Parked messages.
	SagaInstance = sagadb.Instance
)

var errNoDatabase = errors.New("the service has no database")

// ListSagas returns the sagas that have instances, by name.
func (s *Service) ListSagas(ctx context.Context) ([]SagaSummary, error) {
	if s.db == nil {
		return nil, errNoDatabase
	}
	return sagadb.Summarize(ctx, s.db, s.Name)
}

// ListSagaInstances returns the selected instances, oldest first. Without a saga's name, it covers each saga in turn.
func (s *Service) ListSagaInstances(ctx context.Context, filter SagaFilter) (instances []SagaInstance, err error) {
	if s.db == nil {
		return nil, errNoDatabase
	}
	return sagadb.List(ctx, s.db, s.Name, filter)
}
