package contracts

import (
	"fmt"
	"reflect"
	"slices"
	"sync"

	"github.com/millbus/millbus/internal/gotype"
)

// Named is a contract that knows its wire name. The name must not depend on the value.
type Named interface {
	MessageType() string
}

// Keyed is a contract whose messages keep their order for each key, such as the id of their entity.
type Keyed interface {
	MessageKey() string
}

// TypeRegistry pairs Go types with wire names, one to one. T and *T are the same contract. The zero value is
// ready to use, also from several goroutines.
type TypeRegistry struct {
	mu     sync.Mutex
	byType map[reflect.Type]string
	byName map[string]reflect.Type
	former map[reflect.Type][]string
}

// Set names a type that has no MessageType method, such as generated code.
func (n *TypeRegistry) Set(t reflect.Type, name string) error {
	t, err := gotype.Base(t)
	if err != nil {
		return err
	}
	if own, ok := ownName(t); ok && own != name {
		return fmt.Errorf("%v cannot be named %q: its MessageType method returns %q", t, name, own)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.pair(t, name)
}

// Alias lets t be read under a name that it once had.
func (n *TypeRegistry) Alias(t reflect.Type, former string) error {
	t, err := gotype.Base(t)
	if err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.reserve(t, former); err != nil {
		return err
	}
	n.former[t] = append(n.former[t], former)
	return nil
}

// All returns the wire name of t, and then its aliases.
func (n *TypeRegistry) All(t reflect.Type) ([]string, error) {
	name, err := n.Of(t)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	all := []string{name}
	for _, former := range n.former[n.byName[name]] {
		if !slices.Contains(all, former) {
			all = append(all, former)
		}
	}
	return all, nil
}

// ListNames is [TypeRegistry.All] for the type that has a name or an alias, and nil if none has been seen to.
func (n *TypeRegistry) ListNames(name string) []string {
	n.mu.Lock()
	t := n.byName[name]
	n.mu.Unlock()
	if t == nil {
		return nil
	}
	all, _ := n.All(t) // nil for an alias of a type with no name
	return all
}

// Of returns the wire name of t.
func (n *TypeRegistry) Of(t reflect.Type) (string, error) {
	t, err := gotype.Base(t)
	if err != nil {
		return "", err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if name, ok := n.byType[t]; ok {
		return name, nil
	}
	name, ok := ownName(t)
	if !ok {
		return "", fmt.Errorf("%v has no wire name: give it a MessageType method, or call bus.Name", t)
	}
	return name, n.pair(t, name)
}

func (n *TypeRegistry) pair(t reflect.Type, name string) error {
	if other, ok := n.byType[t]; ok && other != name {
		return fmt.Errorf("%v is named both %q and %q", t, other, name)
	}
	err := n.reserve(t, name)
	if err == nil {
		n.byType[t] = name
	}
	return err
}

func (n *TypeRegistry) reserve(t reflect.Type, name string) error {
	if err := ValidateName(fmt.Sprintf("the wire name of %v", t), name); err != nil {
		return err
	}
	if other, ok := n.byName[name]; ok && other != t {
		return fmt.Errorf("%v and %v share the wire name %q (an embedded struct passes on its MessageType)", other, t, name)
	}
	if n.byName == nil {
		n.byType, n.byName, n.former = map[reflect.Type]string{}, map[string]reflect.Type{}, map[reflect.Type][]string{}
	}
	n.byName[name] = t
	return nil
}

func ownName(t reflect.Type) (name string, ok bool) {
	// A method promoted from an embedded pointer panics on the zero value; such a type has no name.
	defer func() { _ = recover() }()
	if named, is := reflect.New(t).Interface().(Named); is {
		return named.MessageType(), true
	}
	return "", false
}
