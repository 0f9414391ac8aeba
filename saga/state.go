package saga

import (
	"encoding/json"
	jsonv2 "encoding/json/v2"
	"fmt"
	"reflect"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/sagadb"
	"github.com/millbus/millbus/retry"
)

// newerStateDelay is how soon a message for a newer replica's instance is tried again, perhaps by that replica.
const newerStateDelay = 2 * time.Second

// validateStateType refuses a type that would lose data between two handlers.
func validateStateType(t reflect.Type) error {
	if t.Kind() != reflect.Struct {
		return fmt.Errorf("the saga's state %v must be a struct", t)
	}
	hasOwnEncoding := reflect.PointerTo(t).Implements(reflect.TypeFor[json.Marshaler]())
	for field := range t.Fields() {
		if !hasOwnEncoding && !field.IsExported() && !field.Anonymous && field.Tag.Get("json") != "-" {
			return fmt.Errorf("field %s of the saga's state %v would not be stored; export it, or tag it `json:\"-\"`", field.Name, t)
		}
	}
	return contracts.Codecs{}.Validate(t)
}

// decodeState fills the value that state points to. encode returns its JSON, with any fields that its type does not have.
func (s settings) decodeState(row *sagadb.Row, state any) (encode func() ([]byte, error), err error) {
	encode = func() ([]byte, error) { return json.Marshal(state) }
	if row.Status == sagadb.NotStarted {
		return encode, nil
	}
	if row.Version > s.version {
		return nil, retry.Snooze(newerStateDelay, fmt.Errorf("the instance's state has version %d, and this replica has version %d", row.Version, s.version))
	}
	stored := row.State
	for version := row.Version; version < s.version; version++ {
		if stored, err = s.upgrade(version, stored); err != nil {
			return nil, fmt.Errorf("upgrade the saga's state from version %d: %w", version, err)
		}
		if !json.Valid(stored) {
			return nil, fmt.Errorf("the function of saga.Version returned invalid JSON for version %d", version)
		}
	}
	if jsonv2.Unmarshal(stored, state, json.DefaultOptionsV1(), jsonv2.RejectUnknownMembers(true)) == nil {
		return encode, nil
	}
	reflect.ValueOf(state).Elem().SetZero()
	if err := json.Unmarshal(stored, state); err != nil {
		return nil, fmt.Errorf("the stored state does not fit its type; raise saga.Version and convert it: %w", err)
	}
	if row.Version < s.version {
		return encode, nil // this replica defines the version, so the other fields are obsolete
	}
	before, err := json.Marshal(state)
	return func() ([]byte, error) {
		after, err := json.Marshal(state)
		if err != nil {
			return nil, err
		}
		return mergeUnknown(stored, before, after)
	}, err
}
