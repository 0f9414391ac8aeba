package contracts

import (
	"encoding/json"
	"reflect"
	"slices"
	"strconv"
	"time"

	"github.com/millbus/millbus/internal/jsonbody"
)

// Description is what a contract looks like on the wire.
type Description struct {
	ContentType string `json:"content_type"`
	// Schema is a JSON Schema (draft 7), or nil unless the codec is [JSON]. Each "$ref" in it is a key of Definitions.
	Schema      map[string]any            `json:"schema,omitempty"`
	Definitions map[string]map[string]any `json:"definitions,omitempty"`
}

// Describe returns what c writes for a contract, which must not be a pointer.
func (c Codecs) Describe(contract reflect.Type) Description {
	codec := c.selectDefault(reflect.New(contract).Interface())
	description := Description{ContentType: codec.ContentType()}
	if isBuiltInJSON(codec) {
		d := describer{names: map[reflect.Type]string{}, definitions: map[string]map[string]any{}}
		description.Schema, description.Definitions = d.describeInline(contract), d.definitions
	}
	return description
}

// describer defines each named composite type once, which also ends the recursion of a recursive type.
type describer struct {
	names       map[reflect.Type]string
	definitions map[string]map[string]any
}

func (d describer) describe(t reflect.Type) map[string]any {
	if t.Kind() == reflect.Pointer {
		return map[string]any{"anyOf": []any{d.describe(dereferenceType(t)), map[string]any{"type": "null"}}}
	}
	isComposite := slices.Contains([]reflect.Kind{reflect.Struct, reflect.Slice, reflect.Array, reflect.Map}, t.Kind())
	if !isComposite || t.Name() == "" || implementsAny(t, customEncodingTypes) {
		return d.describeInline(t)
	}
	name, isDefined := d.names[t]
	if !isDefined {
		name = t.Name()
		if _, isTaken := d.definitions[name]; isTaken {
			name += strconv.Itoa(len(d.names))
		}
		d.names[t], d.definitions[name] = name, nil
		d.definitions[name] = d.describeInline(t)
	}
	return map[string]any{"$ref": name}
}

func (d describer) describeInline(t reflect.Type) map[string]any {
	switch zero := reflect.Zero(t); {
	case t == reflect.TypeFor[time.Time]():
		return map[string]any{"type": "string", "format": "date-time"}
	case t == reflect.TypeFor[json.Number]():
		return map[string]any{"type": "number"}
	case implementsAny(t, jsonMethodTypes):
		return map[string]any{"description": "Any JSON that " + t.String() + " writes"}
	case implementsAny(t, textMethodTypes), t.Kind() == reflect.String:
		return map[string]any{"type": "string"}
	case zero.CanInt(), zero.CanUint():
		return map[string]any{"type": "integer"}
	case zero.CanFloat():
		return map[string]any{"type": "number"}
	case t.Kind() == reflect.Bool:
		return map[string]any{"type": "boolean"}
	case t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Uint8:
		return map[string]any{"type": []any{"string", "null"}, "contentEncoding": "base64"}
	case t.Kind() == reflect.Slice, t.Kind() == reflect.Array:
		return map[string]any{"type": []any{"array", "null"}, "items": d.describe(t.Elem())}
	case t.Kind() == reflect.Map:
		return map[string]any{"type": []any{"object", "null"}, "additionalProperties": d.describe(t.Elem())}
	case t.Kind() == reflect.Struct:
		return d.describeStruct(t)
	}
	return map[string]any{}
}

// describeStruct requires no field, since a receiver accepts a message that lacks any.
func (d describer) describeStruct(t reflect.Type) map[string]any {
	properties := map[string]any{}
	for _, field := range getStructLayout(t).fields {
		properties[field.jsonName] = d.describe(field.Type)
		if field.hasOption("string") && getSchema(field.Type).Kind == jsonbody.Leaf {
			properties[field.jsonName] = map[string]any{"type": []any{"string", "null"}}
		}
	}
	return map[string]any{"type": "object", "properties": properties}
}
