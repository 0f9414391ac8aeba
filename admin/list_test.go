package admin_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/outbox"
)

func TestEachPageSelectsAcrossPagesAndStopsAtItsLimit(t *testing.T) {
	messages := make([]outbox.Message, 1200)
	for i := range messages {
		messages[i] = outbox.Message{Seq: int64(i + 1), ID: fmt.Sprint(i), Type: []string{"Even", "Odd"}[i%2], Age: time.Duration(i) * time.Hour}
	}
	for name, c := range map[string]struct {
		selection deadletter.Selection
		expected  [2]int // messages selected, and pages read
	}{
		"all":        {deadletter.Selection{}, [2]int{1200, 3}},
		"type":       {deadletter.Selection{Type: "Odd"}, [2]int{600, 3}},
		"limit":      {deadletter.Selection{Type: "Odd", Limit: 251}, [2]int{251, 2}},
		"scan limit": {deadletter.Selection{Type: "Odd", Within: 10}, [2]int{5, 1}},
		"age":        {deadletter.Selection{NewerThan: 90 * time.Minute}, [2]int{2, 3}},
	} {
		pageCount := 0
		list := func(_ context.Context, after int64, limit int) ([]outbox.Message, error) {
			pageCount++
			return messages[after:min(int(after)+limit, len(messages))], nil
		}
		selectedCount, err := admin.EachPage(t.Context(), list, c.selection, func([]outbox.Message) error { return nil })
		require.NoError(t, err)
		assert.Equal(t, c.expected, [2]int{selectedCount, pageCount}, name)
	}
}

func TestOutboxProblems(t *testing.T) {
	assert.Empty(t, admin.Status{}.OutboxProblems())
	assert.Empty(t, admin.Status{Outbox: &outbox.Backlog{Pending: 5, OldestAge: 30 * time.Second}}.OutboxProblems())
	assert.Len(t, admin.Status{Outbox: &outbox.Backlog{Held: 1, OldestAge: 31 * time.Second}}.OutboxProblems(), 2)
}
