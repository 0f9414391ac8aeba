// Package contracttest fails a test when a contract changes in a way that would break the services that
// read it, or the messages that still wait in a queue.
//
//	func TestContracts(t *testing.T) {
//		contracttest.Check(t, "testdata/contracts.json", OrderPlaced{}, OrderPaid{})
//	}
package contracttest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/gotype"
)

const updateVariable = "MILLBUS_UPDATE_CONTRACTS"

// T is the part of [testing.T] that [Check] uses.
type T interface {
	Helper()
	Errorf(format string, args ...any)
	Logf(format string, args ...any)
}

type namedContract struct {
	name     string
	contract any
}

// As gives [Check] a contract under a name: that of bus.Name, or a former one that bus.Alias still reads.
func As(name string, contract any) any { return namedContract{name, contract} }

// snapshot holds each wire name's fields.
type snapshot map[string]schema

// Check compares contracts with the snapshot in a file, which you commit. A new contract or field passes.
// A field that was removed, renamed or retyped fails, and so does a wire name that is gone.
//
// With MILLBUS_UPDATE_CONTRACTS set, it adds new contracts and fields to the file. It never removes or changes
// one; for that, edit the file.
func Check(t T, file string, all ...any) {
	t.Helper()
	update := os.Getenv(updateVariable) != ""
	current, err := buildSnapshot(all)
	baseline := snapshot{}
	if err == nil {
		err = baseline.readFile(file)
	}
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
		if !update {
			err = fmt.Errorf("%s does not exist; run this test once with %s=1, and commit the file", file, updateVariable)
		}
	}
	if err != nil {
		t.Errorf("%v", err)
		return
	}
	for _, name := range slices.Sorted(maps.Keys(baseline)) {
		for _, change := range findBreakingChanges(baseline[name], current[name]) {
			t.Errorf("%s: %s. Once no service and no queue has the old form, remove it from %s.", name, change, file)
		}
	}
	switch added := baseline.addMissing(current); {
	case update:
		if err := baseline.writeFile(file); err != nil {
			t.Errorf("%v", err)
		}
	case len(added) > 0:
		t.Logf("not guarded yet: %s; run this test with %s=1 to add them", strings.Join(added, ", "), updateVariable)
	}
}

func buildSnapshot(all []any) (snapshot, error) {
	var names contracts.TypeRegistry
	current := snapshot{}
	for _, given := range all {
		n, isNamed := given.(namedContract)
		if !isNamed {
			n.contract = given
		}
		contract, err := gotype.Base(reflect.TypeOf(n.contract))
		if err == nil && !isNamed {
			n.name, err = names.Of(contract)
		}
		if err != nil {
			return nil, err
		}
		current[n.name] = buildSchema(contract)
	}
	return current, nil
}

func findBreakingChanges(baseline, current schema) (found []string) {
	if current == nil {
		return []string{"no contract has this wire name now. Put the name back; or read it with bus.Alias, and pass contracttest.As here"}
	}
	var broken []string
	for _, path := range slices.Sorted(maps.Keys(baseline)) {
		currentType, exists := current[path]
		if currentType == baseline[path] || slices.ContainsFunc(broken, func(outer string) bool { return isNestedPath(path, outer) }) {
			continue
		}
		broken = append(broken, path)
		if exists {
			found = append(found, fmt.Sprintf("field %s was %s and is now %s. Keep its type, and add a field for the new one", path, baseline[path], currentType))
		} else {
			found = append(found, fmt.Sprintf("field %s was removed or renamed. Keep it, or its old name in the json tag", path))
		}
	}
	return found
}

// addMissing adds the contracts and fields that only current has, and returns their names.
func (s snapshot) addMissing(current snapshot) (added []string) {
	for name, fields := range current {
		if s[name] == nil {
			s[name], added = fields, append(added, name)
		}
		for path, kind := range fields {
			if _, known := s[name][path]; !known {
				s[name][path], added = kind, append(added, name+" "+path)
			}
		}
	}
	slices.Sort(added)
	return added
}

func (s snapshot) readFile(file string) error {
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	if err := (contracts.JSON{}).Decode(data, &s); err != nil {
		return fmt.Errorf("%s: %w", file, err)
	}
	return nil
}

func (s snapshot) writeFile(file string) error {
	data, _ := json.MarshalIndent(s, "", "  ") // maps of strings always encode
	if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
		return err
	}
	return os.WriteFile(file, append(data, '\n'), 0o644)
}
