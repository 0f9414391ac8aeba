package outboxdb

import (
	"context"
	"fmt"
	"slices"

	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/transport"
)

// Subqueries for the admin package, in which the table o has the column service. Programs need none.
const (
	SelectOwners          = "SELECT DISTINCT service, '' FROM {outbox} UNION SELECT DISTINCT service, '' FROM {scheduled}"
	CountPendingOfOwner   = "SELECT COUNT(*) FROM {outbox} WHERE service = o.service"
	CountScheduledOfOwner = "SELECT COUNT(*) FROM {scheduled} WHERE service = o.service"
)

// moveBatchSize keeps a statement for each row within a transaction's timeout on a slow network.
const moveBatchSize = 100

var messageTables = []string{"{outbox}", "{scheduled}"}

// Move transfers every pending and scheduled message to another service. Rows keep their seq, and so their order.
func Move(ctx context.Context, from, to *Table) error {
	for _, table := range messageTables {
		err := from.forEachBatch(ctx, table, sqldb.Statement{Query: "TRUE"}, func(ctx context.Context, tx sqldb.Querier, seqs []int64) error {
			return from.moveRows(ctx, tx, table, seqs, to)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// moveRows hashes each ordering key again, because the hash includes the service.
func (o *Table) moveRows(ctx context.Context, tx sqldb.Querier, table string, seqs []int64, to *Table) error {
	seqsByKeyHash := map[any][]int64{}
	var seq, oldKeyHash int64
	scan := rows.Scanner(&seq, &oldKeyHash)
	inList, args := o.db.Dialect().InList(seqs)
	err := tx.Query(ctx, func(row sqldb.Row) error {
		envelope, err := scan(row)
		writer := Writer{to.db, to.service, oldKeyHash != o.hashUnscopedKey(envelope)}
		keyHash := writer.hashKey(envelope)
		seqsByKeyHash[keyHash] = append(seqsByKeyHash[keyHash], seq)
		return err
	}, o.db.SQL("SELECT seq, COALESCE(line, 0), message_id, headers, NULL FROM "+table+" {index:primary} WHERE seq "+inList), args...)
	if err != nil {
		return err
	}
	for keyHash, keySeqs := range seqsByKeyHash {
		err := o.updateRows(ctx, tx, "UPDATE "+table+" {index:primary} SET service = ?, line = ? WHERE service = ? AND seq ", keySeqs, to.service, keyHash, o.service)
		if err != nil {
			return err
		}
	}
	return nil
}

// CountAddressed counts the pending and scheduled messages that [Readdress] would change.
func CountAddressed(ctx context.Context, o *Table, queue string) (messageCount int, err error) {
	for _, table := range messageTables {
		counts, err := o.countByDestination(ctx, table, queue)
		if err != nil {
			return 0, err
		}
		for _, count := range counts {
			messageCount += count
		}
	}
	return messageCount, nil
}

// Readdress replaces oldQueue with newQueue in the destination of each pending and scheduled message.
func Readdress(ctx context.Context, o *Table, oldQueue, newQueue string) error {
	for _, table := range slices.Backward(messageTables) { // a relay moves rows from the second table to the first
		counts, err := o.countByDestination(ctx, table, oldQueue)
		if err != nil {
			return err
		}
		for destination := range counts {
			renamed, _ := renameQueue(destination, oldQueue, newQueue)
			condition := sqldb.Statement{Query: "destination = ?", Args: []any{destination}}
			err := o.forEachBatch(ctx, table, condition, func(ctx context.Context, tx sqldb.Querier, seqs []int64) error {
				return o.updateRows(ctx, tx, "UPDATE "+table+" {index:primary} SET destination = ? WHERE destination = ? AND seq ", seqs, renamed, destination)
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// countByDestination covers the destinations that name queue.
func (o *Table) countByDestination(ctx context.Context, table, queue string) (map[string]int, error) {
	counts := map[string]int{}
	return counts, o.db.Read(ctx, func(row sqldb.Row) error {
		var destination string
		var count int
		err := row.Scan(&destination, &count)
		if _, found := renameQueue(destination, queue, queue); found {
			counts[destination] = count
		}
		return err
	}, o.db.SQL("SELECT destination, COUNT(*) FROM "+table+" WHERE service = ? GROUP BY destination"), o.service)
}

func renameQueue(destination, oldQueue, newQueue string) (renamed string, found bool) {
	to, _ := transport.ParseDestination(destination) // an invalid one names no queue
	if to.Queue == oldQueue {
		to.Queue, found = newQueue, true
	}
	for i, queue := range to.Declare {
		if queue == oldQueue {
			to.Declare[i], found = newQueue, true
		}
	}
	return to.String(), found
}

// forEachBatch calls change, in a transaction for each call, on the service's rows that meet condition, oldest first.
func (o *Table) forEachBatch(ctx context.Context, table string, condition sqldb.Statement, change func(context.Context, sqldb.Querier, []int64) error) error {
	query := fmt.Sprintf("SELECT seq FROM %s {index:primary} WHERE seq > ? AND service = ? AND %s ORDER BY seq LIMIT %d", table, condition.Query, moveBatchSize)
	for after := int64(0); ; {
		var seqs []int64
		err := o.db.TransactWithIndexHints(ctx, func(ctx context.Context, tx sqldb.Querier) error {
			err := tx.Query(ctx, sqldb.Column(&seqs), o.db.SQL(query), append([]any{after, o.service}, condition.Args...)...)
			if err != nil || len(seqs) == 0 {
				return err
			}
			return change(ctx, tx, seqs)
		})
		if err != nil || len(seqs) == 0 {
			return err
		}
		after = seqs[len(seqs)-1]
	}
}
