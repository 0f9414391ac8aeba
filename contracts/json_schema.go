package contracts

import (
	"encoding/json"
	"encoding/json/jsontext"
	"reflect"
	"time"

	"github.com/millbus/millbus/internal/jsonbody"
)

var getSchema = jsonbody.CacheSchemas(func(t reflect.Type) *jsonbody.Schema { return schemaBuilder{}.buildSchema(t) })

// schemaBuilder holds the schemas begun so far, which ends the recursion of a recursive type.
type schemaBuilder map[reflect.Type]*jsonbody.Schema

func (b schemaBuilder) buildSchema(t reflect.Type) *jsonbody.Schema {
	t = dereferenceType(t)
	if schema := b[t]; schema != nil {
		return schema
	}
	schema := &jsonbody.Schema{TypeName: t.String()}
	b[t] = schema
	switch zero := reflect.Zero(t); {
	case t == reflect.TypeFor[time.Time]():
		schema.Normalize = jsonbody.NormalizeTime
	case t == reflect.TypeFor[time.Duration]():
		schema.Normalize = jsonbody.NormalizeDuration
	case t == reflect.TypeFor[json.Number]():
		schema.Normalize = jsonbody.NormalizeNumber
	case implementsAny(t, unmarshalerTypes):
	case zero.CanInt(), zero.CanUint():
		schema.Normalize = jsonbody.NormalizeInteger
	case zero.CanFloat():
		schema.Normalize = jsonbody.NormalizeNumber
	case t.Kind() == reflect.Bool:
		schema.Normalize = jsonbody.NormalizeBool
	case t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Uint8: // base64
	case t.Kind() == reflect.Slice, t.Kind() == reflect.Array:
		schema.Kind, schema.Element = jsonbody.List, b.buildSchema(t.Elem())
	case t.Kind() == reflect.Map:
		schema.Kind, schema.Element = jsonbody.Map, b.buildSchema(t.Elem())
		schema.ValidateKey = func(key jsontext.Value) error {
			keysOnly := reflect.MapOf(t.Key(), reflect.TypeFor[any]())
			return json.Unmarshal([]byte("{"+string(key)+":null}"), reflect.New(keysOnly).Interface())
		}
	case t.Kind() == reflect.Struct:
		b.addFields(schema, t)
	}
	if schema.Kind == jsonbody.Leaf {
		schema.Validate = func(value jsontext.Value) error {
			return json.Unmarshal(value, reflect.New(reflect.PointerTo(t)).Interface())
		}
	}
	return schema
}

func (b schemaBuilder) addFields(schema *jsonbody.Schema, t reflect.Type) {
	layout := getStructLayout(t)
	schema.Kind = jsonbody.Object
	schema.AcceptsAnyField = layout.keepsUnknown || len(layout.fields) == 0 && !hasOnlyHiddenState(t)
	if t.Name() == "" {
		schema.TypeName = "struct"
	}
	for _, field := range layout.fields {
		fieldSchema := b.buildSchema(field.Type)
		if field.hasOption("string") {
			fieldSchema = buildQuotedSchema(fieldSchema, dereferenceType(field.Type))
		}
		schema.Fields = append(schema.Fields, jsonbody.Field{Name: field.jsonName, ExactOnly: field.hasOption("case:strict"), Schema: fieldSchema})
	}
}

// buildQuotedSchema returns the schema of a field of type t with the "string" option.
func buildQuotedSchema(unquoted *jsonbody.Schema, t reflect.Type) *jsonbody.Schema {
	if unquoted.Kind != jsonbody.Leaf || t.Kind() == reflect.Struct {
		return unquoted // the option has no effect
	}
	wrapper := reflect.StructOf([]reflect.StructField{{Name: "V", Type: t, Tag: `json:",string"`}})
	quoted := &jsonbody.Schema{TypeName: unquoted.TypeName, Validate: func(value jsontext.Value) error {
		return json.Unmarshal([]byte(`{"V":`+string(value)+"}"), reflect.New(wrapper).Interface())
	}}
	if unquoted.Normalize != nil {
		quoted.Normalize = func(value jsontext.Value, zone jsonbody.TimeZone) (jsontext.Value, error) {
			value, err := unquoted.Normalize(value, zone)
			return jsonbody.Quote(jsonbody.Unquote(value)), err
		}
	}
	return quoted
}
