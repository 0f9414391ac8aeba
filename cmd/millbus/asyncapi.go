package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/admin"
)

func (a *app) asyncAPICommand() *cobra.Command {
	var others otherDatabases
	return others.addFlag(a.command("asyncapi", "Print the services' exchanges, queues and contracts as an AsyncAPI 3 document", func(ctx context.Context) error {
		services, err := others.findAllServices(ctx, a)
		if err != nil {
			return err
		}
		described := admin.ReadTopology(ctx, services...)
		document, err := described.MarshalAsyncAPI()
		if err != nil {
			return err
		}
		_, err = fmt.Fprintf(a.out, "%s\n", document)
		return cmp.Or(err, joinGaps(described.Gaps))
	}))
}
