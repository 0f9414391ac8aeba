package saga

import (
	"bytes"
	"encoding/json"
	"errors"
	"strings"

	"github.com/millbus/millbus/retry"
)

var errUnmergeable = retry.Snooze(newerStateDelay, errors.New("the handler moved or replaced a value with fields that this replica does not know; "+
	"if those fields are obsolete, raise saga.Version"))

// mergeUnknown returns after, with the members that stored has and before lacks. before is stored as the state's type
// encodes it, and after is the same once the handler has run. It fails if the handler removed a value with such members
// and added an object, since that may be the same value.
func mergeUnknown(stored, before, after json.RawMessage) (json.RawMessage, error) {
	var m merger
	merged := m.merge(stored, before, after)
	if m.hasRemovedUnknown && m.hasAddedObject {
		return nil, errUnmergeable
	}
	return merged, nil
}

// merger takes only valid JSON, so its decoding and encoding cannot fail.
type merger struct {
	hasRemovedUnknown, hasAddedObject bool
}

func (m *merger) merge(stored, before, after json.RawMessage) json.RawMessage {
	isSameKind := stored[0] == before[0] && before[0] == after[0]
	switch {
	case bytes.Equal(before, after):
		return stored
	case isSameKind && stored[0] == '{':
		return m.mergeObjects(decode[object](stored), decode[object](before), decode[object](after))
	case isSameKind && stored[0] == '[':
		return m.mergeArrays(decode[array](stored), decode[array](before), decode[array](after))
	}
	m.recordRemoval(stored, before)
	m.recordAddition(after)
	return after
}

func (m *merger) mergeObjects(stored, before, after object) json.RawMessage {
	for name, value := range after {
		if stored[name] != nil && before[name] != nil {
			after[name] = m.merge(stored[name], before[name], value)
		} else if !bytes.Equal(before[name], value) {
			m.recordAddition(value)
		}
	}
	for name, value := range stored {
		switch {
		case after[name] != nil:
		case before[name] != nil:
			m.recordRemoval(value, before[name])
		case !hasNameInAnyCase(before, name):
			after[name] = value
		}
	}
	merged, _ := json.Marshal(after)
	return merged
}

// mergeArrays counts a changed element as removed and added, since nothing shows which of the new elements it is.
func (m *merger) mergeArrays(stored, before, after array) json.RawMessage {
	if len(stored) != len(before) {
		m.hasRemovedUnknown, m.hasAddedObject = true, true
		before = nil
	}
	unmatched := map[string]array{} // stored elements, by their known part
	for i, element := range before {
		unmatched[string(element)] = append(unmatched[string(element)], stored[i])
	}
	for i, element := range after {
		if candidates := unmatched[string(element)]; len(candidates) > 0 {
			after[i], unmatched[string(element)] = candidates[0], candidates[1:]
		} else {
			m.recordAddition(element)
		}
	}
	for known, candidates := range unmatched {
		for _, element := range candidates {
			m.recordRemoval(element, json.RawMessage(known))
		}
	}
	merged, _ := json.Marshal(after)
	return merged
}

func (m *merger) recordRemoval(stored, known json.RawMessage) {
	m.hasRemovedUnknown = m.hasRemovedUnknown || hasUnknown(stored, known)
}

func (m *merger) recordAddition(value json.RawMessage) {
	m.hasAddedObject = m.hasAddedObject || value[0] == '{' || value[0] == '[' && bytes.ContainsRune(value, '{')
}

func hasUnknown(stored, known json.RawMessage) bool {
	switch {
	case stored[0] == '{' && known[0] == '{':
		members := decode[object](known)
		for name, value := range decode[object](stored) {
			if members[name] == nil && !hasNameInAnyCase(members, name) || members[name] != nil && hasUnknown(value, members[name]) {
				return true
			}
		}
	case stored[0] == '[' && known[0] == '[':
		elements := decode[array](known)
		for i, element := range decode[array](stored) {
			if i >= len(elements) || hasUnknown(element, elements[i]) {
				return true
			}
		}
	}
	return false
}

func hasNameInAnyCase(members object, name string) bool {
	for other := range members {
		if strings.EqualFold(other, name) {
			return true
		}
	}
	return false
}

type (
	object map[string]json.RawMessage
	array  []json.RawMessage
)

func decode[T object | array](encoded json.RawMessage) (decoded T) {
	_ = json.Unmarshal(encoded, &decoded)
	return decoded
}
