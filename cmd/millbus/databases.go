package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/transport"
)

// otherDatabases are those of --other-db, for the commands that look across services.
type otherDatabases struct{ urls []string }

func (o *otherDatabases) addFlag(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().StringArrayVar(&o.urls, "other-db", nil, "a database of further services; may be repeated")
	return cmd
}

// open returns a function that finds the services on them.
func (o *otherDatabases) open(a *app, broker transport.Client) (find func(context.Context) ([]*admin.Service, error), err error) {
	var all []admin.Servers
	for _, url := range o.urls {
		if err := checkFiles(url, ""); err != nil {
			return nil, err
		}
		s, err := a.openStoreAt(url)
		if err != nil {
			return nil, err
		}
		all = append(all, admin.Servers{DB: s.DB, Broker: broker, Log: a.logger()})
	}
	return func(ctx context.Context) (services []*admin.Service, _ error) {
		for i, servers := range all {
			found, err := admin.Discover(ctx, servers)
			if err != nil {
				return nil, fmt.Errorf("--other-db number %d: %w", i+1, err)
			}
			services = append(services, found...)
		}
		return services, nil
	}, nil
}

// findAllServices returns those on --db and on the other databases. It needs no broker.
func (o *otherDatabases) findAllServices(ctx context.Context, a *app) ([]*admin.Service, error) {
	services, err := a.findStoredServices(ctx, "")
	if err != nil {
		return nil, err
	}
	find, err := o.open(a, nil)
	if err != nil {
		return nil, err
	}
	others, err := find(ctx)
	return mergeServices(services, others), err
}

// mergeServices drops a name's later services, as when one database is given twice.
func mergeServices(services, others []*admin.Service) []*admin.Service {
	for _, other := range others {
		if !slices.ContainsFunc(services, func(s *admin.Service) bool { return s.Name == other.Name }) {
			services = append(services, other)
		}
	}
	return services
}
