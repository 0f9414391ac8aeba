package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/millbus/millbus/internal/history"
	"github.com/millbus/millbus/internal/text"
)

type (
	// Conversation has the Messages that share a CorrelationID, as a tree. Its Gaps say why events may be missing.
	Conversation = history.Conversation
	// HistoryMessage is one of those messages, with its Events.
	HistoryMessage = history.Message
	// HistoryEvent is a publish, or an attempt with its outcome.
	HistoryEvent = history.Event
)

// ReadConversation merges what the services have recorded of a correlation id. A tenant, unless it is empty, leaves out
// the messages of others. It fails only if no service could be read.
func ReadConversation(ctx context.Context, correlationID, tenant string, services ...*Service) (Conversation, error) {
	conversation := Conversation{CorrelationID: correlationID}
	var records []history.Record
	var errs []error
	services = slices.DeleteFunc(slices.Clone(services), func(s *Service) bool { return s.db == nil })
	for _, s := range services {
		own, hasMore, err := history.Read(ctx, s.db, s.Name, correlationID)
		if err != nil {
			errs = append(errs, fmt.Errorf("cannot read the history of %s: %w", s.Name, err))
			conversation.Gaps = append(conversation.Gaps, text.FormatError(errs[len(errs)-1]))
			continue
		}
		if hasMore {
			conversation.Gaps = append(conversation.Gaps, fmt.Sprintf("only the first %s of %s are shown", text.Count(len(own), "event"), s.Name))
		}
		records = append(records, own...)
	}
	conversation.Messages = history.BuildTree(slices.DeleteFunc(records, func(r history.Record) bool { return tenant != "" && r.Tenant != tenant }))
	if len(errs) < len(services) {
		return conversation, nil
	}
	return conversation, errors.Join(errs...)
}
