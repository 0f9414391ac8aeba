package inboxdb

import (
	"context"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/sqldb"
)

// FindUsedIDs returns the set of the messages' [contracts.Envelope.DedupeKey] values that the inbox has a row for.
func (in *Writer) FindUsedIDs(ctx context.Context, messages []contracts.Envelope) (map[string]bool, error) {
	rowKeys := make([][]byte, len(messages))
	for i, message := range messages {
		rowKeys[i] = []byte(message.DedupeKey())
	}
	isUsed := map[string]bool{}
	return isUsed, in.db.TransactWithIndexHints(ctx, func(ctx context.Context, tx sqldb.Querier) error {
		found, err := in.selectRowKeys(ctx, tx, "TRUE", rowKeys)
		for _, rowKey := range found {
			isUsed[string(rowKey)] = true
		}
		return err
	})
}
