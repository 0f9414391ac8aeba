// Package jsonbody reads JSON bodies as other producers write them, for the JSON and Protocol Buffers
// codecs. It rewrites character sets, field names, numbers and times to the form that a strict decoder
// accepts, and locates a decode error without quoting the body.
package jsonbody

import (
	"encoding/json/jsontext"
	"strings"
	"sync"
	"time"
)

// Kind is the JSON structure of a type.
type Kind int

// A Leaf is any value that is decoded as a whole, including an object that its type parses itself.
const (
	Leaf Kind = iota
	Object
	List
	Map
)

// Schema describes the JSON that a type accepts. Recursive types give cyclic schemas.
type Schema struct {
	Kind     Kind
	TypeName string  // the expected type, for errors
	Fields   []Field // of an Object
	Element  *Schema // of a List or Map
	// AcceptsAnyField is set for an Object that stores unknown members, or that is empty by design.
	AcceptsAnyField bool
	// Normalize rewrites a Leaf to its canonical spelling. It may be nil.
	Normalize func(value jsontext.Value, zone TimeZone) (jsontext.Value, error)
	// Validate decodes a Leaf by itself, to locate an error. It may be nil.
	Validate func(value jsontext.Value) error
	// ValidateKey decodes the quoted key of a Map by itself, to locate an error. It may be nil.
	ValidateKey func(key jsontext.Value) error
}

// CacheSchemas returns a function that calls build once for each type, or a few times if goroutines race.
func CacheSchemas[Type comparable](build func(Type) *Schema) func(Type) *Schema {
	var cache sync.Map
	return func(t Type) *Schema {
		schema, ok := cache.Load(t)
		if !ok {
			schema, _ = cache.LoadOrStore(t, build(t))
		}
		return schema.(*Schema)
	}
}

// Field is a member of an [Object].
type Field struct {
	Name      string
	Alias     string // a second exact name, or ""
	ExactOnly bool
	Schema    *Schema
}

// TimeZone is the zone of times that have no offset.
type TimeZone struct {
	Location *time.Location // nil refuses such times
	Setting  string         // how a user sets Location, for the error
}

// nameMatch ranks how closely a member's name matches a field's. Greater is closer.
type nameMatch int

const (
	noMatch nameMatch = iota
	matchIgnoringDelimiters
	matchIgnoringCase
	exactMatch
)

var delimiterRemover = strings.NewReplacer("_", "", "-", "")

// EqualNames reports whether a and b differ only in letter case, underscores and dashes.
func EqualNames(a, b string) bool {
	return strings.EqualFold(delimiterRemover.Replace(a), delimiterRemover.Replace(b))
}

func (f *Field) matchName(name string) nameMatch {
	switch {
	case name == f.Name, name == f.Alias && name != "":
		return exactMatch
	case f.ExactOnly:
		return noMatch
	case strings.EqualFold(name, f.Name):
		return matchIgnoringCase
	case EqualNames(name, f.Name), f.Alias != "" && EqualNames(name, f.Alias):
		return matchIgnoringDelimiters
	}
	return noMatch
}

// findField returns the field that matches name most closely, or nil. It is ambiguous if another field
// also differs from name only in delimiters.
func (s *Schema) findField(name string) (field *Field, match nameMatch, ambiguous bool) {
	for i := range s.Fields {
		if s.Fields[i].Name == name {
			return &s.Fields[i], exactMatch, false
		}
	}
	for i := range s.Fields {
		candidate := s.Fields[i].matchName(name)
		if candidate > match {
			field, match, ambiguous = &s.Fields[i], candidate, false
		} else if candidate == match && match == matchIgnoringDelimiters {
			ambiguous = true
		}
	}
	return field, match, ambiguous
}

// HasField reports whether a member of this name would fill a field.
func (s *Schema) HasField(name string) bool {
	field, _, _ := s.findField(name)
	return field != nil
}
