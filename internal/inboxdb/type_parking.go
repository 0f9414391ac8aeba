package inboxdb

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/millbus/millbus/internal/rows"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
)

// A message whose type only another replica handles is parked with a due_at that stands for its type, in a range that
// no clock reaches. So it keeps its position in its key, and the due index finds it for the replicas with the handler.

const (
	// firstTypeSlot is in the year 2198. Releases that know no slots take them for times, and can still subtract them.
	firstTypeSlot = 7_200_000_000_000_000
	typeSlotCount = 1 << 48

	// IsTypeParked selects the messages that wait for a replica with their handler.
	IsTypeParked    = "due_at >= 7200000000000000"
	isNotTypeParked = "due_at < 7200000000000000"
)

func getTypeSlot(messageType string) int64 {
	return firstTypeSlot + rows.HashKey(messageType)&(typeSlotCount-1)
}

// getTypeSlot returns -1 unless the message was listed for its type.
func (e DueEntry) getTypeSlot() int64 {
	if e.dueAt < firstTypeSlot {
		return -1
	}
	return e.dueAt
}

func buildTypesCondition(messageTypes []string) string {
	slots := []int64{firstTypeSlot} // a list cannot be empty, and no type has this slot
	for _, messageType := range messageTypes {
		slots = append(slots, getTypeSlot(messageType))
	}
	return "due_at IN (" + sqldb.JoinNumbers(slots) + ")"
}

func (in *Writer) buildOwnTypesCondition() string { return buildTypesCondition(in.Types) }

// ParkForType stores e until a replica that handles its type claims it. It reports false as [Writer.Park] does.
func (in *Writer) ParkForType(ctx context.Context, e *Entry) (bool, error) {
	return in.storeEntry(ctx, e, sqldb.Statement{Query: "?", Args: []any{getTypeSlot(e.Type())}}, 0)
}

// FindUnhandledType returns the type of a parked message that no running replica handles, or "" if there is none.
func (in *Writer) FindUnhandledType(ctx context.Context) (string, error) {
	messageType, _, err := in.findUnhandledType(ctx)
	return messageType, err
}

// findUnhandledType also returns the types that any replica has handled within the last hour.
func (in *Writer) findUnhandledType(ctx context.Context) (messageType string, recentTypes []string, err error) {
	isRunning, err := in.HandledTypes.Read(ctx, time.Now())
	if err != nil {
		return "", nil, err
	}
	recentTypes = slices.Sorted(maps.Keys(isRunning))
	runningTypes := slices.DeleteFunc(slices.Clone(recentTypes), func(messageType string) bool { return !isRunning[messageType] })
	err = in.db.Read(ctx, func(row sqldb.Row) error {
		envelope, err := rows.Scanner()(row)
		messageType = text.Name(envelope.Type())
		return err
	}, in.db.SQL("SELECT message_id, headers, NULL FROM {inbox} {index:due} WHERE "+ListenerCondition+" AND "+IsTypeParked+
		" AND NOT ("+buildTypesCondition(runningTypes)+") ORDER BY due_at LIMIT 1"), in.service, in.listener)
	return messageType, recentTypes, err
}

// FormatUnhandledType returns a sentence about a result of [Writer.FindUnhandledType].
func FormatUnhandledType(queue, messageType string) string {
	return fmt.Sprintf("the listener on %s has parked messages of type %q, which no running replica handles", queue, messageType)
}

// releaseUnhandled is FindUnhandledType, and makes the messages due whose type no replica has handled for an hour.
func (in *Writer) releaseUnhandled(ctx context.Context) (string, error) {
	messageType, recentTypes, err := in.findUnhandledType(ctx)
	if err != nil || messageType == "" {
		return "", err
	}
	releasedCount, err := in.db.Exec(ctx, in.db.SQL("UPDATE {inbox} {index:due} SET due_at = {now} WHERE "+ListenerCondition+" AND "+IsTypeParked+
		" AND NOT ("+buildTypesCondition(recentTypes)+")"), in.service, in.listener)
	if releasedCount > 0 {
		in.NotifyDue()
	}
	return messageType, err
}
