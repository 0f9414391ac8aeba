package history

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestBuildTreeKeepsMessagesWhoseIDsFormACycle(t *testing.T) {
	var records []Record
	for _, ids := range [][2]string{{"a", "b"}, {"b", "a"}, {"self", "self"}, {"orphan", "unrecorded"}} {
		records = append(records, Record{Event: Event{MessageID: ids[0], CausationID: ids[1]}})
	}
	var lines []string
	for _, m := range BuildTree(records) {
		lines = append(lines, fmt.Sprint(m.Depth, m.ID))
	}
	assert.Equal(t, []string{"0orphan", "0a", "1b", "0self"}, lines)
}

func TestBuildTreeSeparatesMessagesThatShareAnID(t *testing.T) {
	var records []Record
	for _, fields := range [][2]string{{"A", ""}, {"A", "/one"}, {"A", "/two"}, {"B", "/one"}, {"A", "/one"}} {
		records = append(records, Record{Event: Event{MessageID: "1", Type: fields[0], IDScope: fields[1]}})
	}
	var lines []string
	for _, m := range BuildTree(records) {
		lines = append(lines, fmt.Sprint(m.Type, len(m.Events)))
	}
	assert.Equal(t, []string{"A3", "A1", "B1"}, lines)
}

func TestBuildTreeOrdersSimultaneousMessagesByID(t *testing.T) {
	messages := BuildTree([]Record{{Event: Event{MessageID: "2"}}, {Event: Event{MessageID: "1"}}})
	assert.Equal(t, "1", messages[0].ID)
}
