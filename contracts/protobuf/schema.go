package protobuf

import (
	"encoding/json/jsontext"
	"fmt"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/millbus/millbus/internal/jsonbody"
)

var getSchema = jsonbody.CacheSchemas(func(message protoreflect.MessageDescriptor) *jsonbody.Schema {
	return schemaBuilder{}.buildMessageSchema(message)
})

// customJSONFiles declare the well-known types whose JSON is not an object of their fields.
var customJSONFiles = []string{
	"google/protobuf/any.proto", "google/protobuf/duration.proto", "google/protobuf/field_mask.proto",
	"google/protobuf/struct.proto", "google/protobuf/timestamp.proto", wrappersFile,
}

const wrappersFile = "google/protobuf/wrappers.proto"

// partialJSON decodes a fragment of a body, which lacks the other required fields.
var partialJSON = protojson.UnmarshalOptions{DiscardUnknown: true, AllowPartial: true}

// schemaBuilder holds the schemas begun so far, which ends the recursion of a recursive message.
type schemaBuilder map[protoreflect.FullName]*jsonbody.Schema

func (b schemaBuilder) buildMessageSchema(message protoreflect.MessageDescriptor) *jsonbody.Schema {
	if schema := b[message.FullName()]; schema != nil {
		return schema
	}
	schema := &jsonbody.Schema{TypeName: string(message.FullName())}
	b[message.FullName()] = schema
	fields := message.Fields()
	if file := message.ParentFile().Path(); slices.Contains(customJSONFiles, file) {
		schema.Validate = func(value jsontext.Value) error {
			if value.Kind() == 'n' {
				return nil
			}
			return partialJSON.Unmarshal(value, dynamicpb.NewMessage(message))
		}
		if message.FullName() == "google.protobuf.Timestamp" {
			schema.Normalize = jsonbody.NormalizeTime
		} else if file == wrappersFile {
			schema.Normalize = b.buildValueSchema(fields.Get(0)).Normalize
		}
		return schema
	}
	schema.Kind, schema.AcceptsAnyField = jsonbody.Object, fields.Len() == 0 || message.ExtensionRanges().Len() > 0
	for i := range fields.Len() {
		field := fields.Get(i)
		schema.Fields = append(schema.Fields, jsonbody.Field{Name: field.JSONName(), Alias: field.TextName(), Schema: b.buildFieldSchema(field)})
	}
	return schema
}

func (b schemaBuilder) buildFieldSchema(field protoreflect.FieldDescriptor) *jsonbody.Schema {
	switch {
	case field.IsMap():
		element := b.buildValueSchema(field.MapValue())
		return &jsonbody.Schema{
			Kind: jsonbody.Map, TypeName: fmt.Sprintf("map<%v, %s>", field.MapKey().Kind(), element.TypeName), Element: element,
		}
	case field.IsList():
		element := b.buildValueSchema(field)
		return &jsonbody.Schema{Kind: jsonbody.List, TypeName: "repeated " + element.TypeName, Element: element}
	}
	return b.buildValueSchema(field)
}

// buildValueSchema returns the schema of one value of field.
func (b schemaBuilder) buildValueSchema(field protoreflect.FieldDescriptor) *jsonbody.Schema {
	if field.Message() != nil {
		return b.buildMessageSchema(field.Message())
	}
	schema := &jsonbody.Schema{TypeName: field.Kind().String(), Validate: func(value jsontext.Value) error {
		format := "{%s:%s}"
		if field.IsList() {
			format = "{%s:[%s]}"
		}
		return partialJSON.Unmarshal(fmt.Appendf(nil, format, jsonbody.Quote(field.JSONName()), value), dynamicpb.NewMessage(field.ContainingMessage()))
	}}
	switch field.Kind() {
	case protoreflect.StringKind, protoreflect.BytesKind:
	case protoreflect.BoolKind:
		schema.Normalize = jsonbody.NormalizeBool
	case protoreflect.EnumKind:
		schema.TypeName = string(field.Enum().FullName())
		schema.Normalize = func(value jsontext.Value, zone jsonbody.TimeZone) (jsontext.Value, error) {
			return jsonbody.NormalizeNumber(normalizeEnumName(field.Enum(), value), zone)
		}
	default: // protojson itself reads 2.0 and 1e3 as integers
		schema.Normalize = jsonbody.NormalizeNumber
	}
	return schema
}

// normalizeEnumName rewrites "Paid", as C# names it, to PAID or STATUS_PAID if exactly one value matches.
func normalizeEnumName(enum protoreflect.EnumDescriptor, value jsontext.Value) jsontext.Value {
	name, values := jsonbody.Unquote(value), enum.Values()
	if value.Kind() != '"' || values.ByName(protoreflect.Name(name)) != nil {
		return value
	}
	var matches []string
	for i := range values.Len() {
		candidate := string(values.Get(i).Name())
		if jsonbody.EqualNames(name, candidate) || jsonbody.EqualNames(string(enum.Name())+name, candidate) {
			matches = append(matches, candidate)
		}
	}
	if len(matches) != 1 {
		return value
	}
	return jsonbody.Quote(matches[0])
}
