package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/transport"
)

func (a *app) queueCommand() *cobra.Command {
	list := a.command("list", "List the queues, and whether a listener uses each", a.listQueues)
	var yes bool
	remove := a.command("remove", "Delete a queue that has no listener, with its bindings and its messages", func(ctx context.Context) error {
		return a.removeQueue(ctx, yes)
	})
	remove.Flags().BoolVarP(&yes, "yes", "y", false, "delete its messages without asking")
	return group("queue", "List or remove the queues of the transport dbqueue", list, remove)
}

func (a *app) readQueues(ctx context.Context) (transport.QueueManager, []transport.QueueInfo, error) {
	if err := checkFiles(a.databaseURL, a.brokerURL); err != nil {
		return nil, nil, err
	}
	client, err := a.openClient()
	if err != nil {
		return nil, nil, err
	}
	manager, ok := client.(transport.QueueManager)
	if !ok {
		return nil, nil, usageError("this command is for queues in a database; for RabbitMQ, use rabbitmqctl")
	}
	queues, err := manager.ListQueues(ctx)
	return manager, queues, err
}

func (a *app) listQueues(ctx context.Context) error {
	_, queues, err := a.readQueues(ctx)
	list := a.newListing("QUEUE", "MESSAGES", "LISTENER SEEN", "BOUND TO")
	for i := 0; i < len(queues) && err == nil; i++ {
		q, listener := queues[i], "never"
		if !q.ListenedAt.IsZero() {
			listener = ago(q.ListenedAt) + " ago"
		}
		err = list.add(q, q.Name, q.MessageCount, listener, strings.Join(q.Exchanges, ", "))
	}
	return list.end(err)
}

func (a *app) removeQueue(ctx context.Context, yes bool) error {
	if a.queue == "" {
		return usageError("name the queue with --queue")
	}
	manager, queues, err := a.readQueues(ctx)
	if err != nil {
		return err
	}
	index := slices.IndexFunc(queues, func(q transport.QueueInfo) bool { return q.Name == a.queue })
	if index >= 0 && !queues[index].HasListener && queues[index].MessageCount > 0 && !yes {
		messages := text.Count(queues[index].MessageCount, "message")
		if !a.shouldPrompt(yes) {
			return fmt.Errorf("queue %q has %s; add --yes to delete them", a.queue, messages)
		}
		if err := a.prompt(fmt.Sprintf("Really delete %s and its %s?", a.queue, messages)); err != nil {
			return err
		}
	}
	messageCount, err := manager.RemoveQueue(ctx, a.queue)
	if err != nil {
		return err
	}
	return a.result(map[string]int{"messages": messageCount}, "%s was removed, with %s", text.Printable(a.queue, ""), text.Count(messageCount, "message"))
}
