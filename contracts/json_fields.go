package contracts

import (
	"cmp"
	"encoding"
	"encoding/json"
	jsonv2 "encoding/json/v2"
	"reflect"
	"slices"
	"strings"
)

var (
	jsonMethodTypes = []reflect.Type{
		reflect.TypeFor[json.Marshaler](), reflect.TypeFor[jsonv2.MarshalerTo](),
		reflect.TypeFor[json.Unmarshaler](), reflect.TypeFor[jsonv2.UnmarshalerFrom](),
	}
	textMethodTypes = []reflect.Type{
		reflect.TypeFor[encoding.TextMarshaler](), reflect.TypeFor[encoding.TextAppender](), reflect.TypeFor[encoding.TextUnmarshaler](),
	}
	unmarshalerTypes = []reflect.Type{
		reflect.TypeFor[json.Unmarshaler](), reflect.TypeFor[jsonv2.UnmarshalerFrom](), reflect.TypeFor[encoding.TextUnmarshaler](),
	}
	customEncodingTypes = slices.Concat(jsonMethodTypes, textMethodTypes)
)

func implementsAny(t reflect.Type, interfaces []reflect.Type) bool {
	return slices.ContainsFunc(interfaces, reflect.PointerTo(t).Implements)
}

func dereferenceType(t reflect.Type) reflect.Type {
	for t.Kind() == reflect.Pointer && t.Elem() != t {
		t = t.Elem()
	}
	return t
}

// jsonField is a struct field as encoding/json sees it.
type jsonField struct {
	reflect.StructField
	jsonName string
	tagged   bool // whether the tag gives jsonName
	options  []string
	depth    int // of embedding
}

func (f jsonField) hasOption(option string) bool { return slices.Contains(f.options, option) }

// getRank orders fields that share a name. The lowest is encoded.
func (f jsonField) getRank() int {
	if f.tagged {
		return 2 * f.depth
	}
	return 2*f.depth + 1
}

// structLayout is how encoding/json maps a struct to an object.
type structLayout struct {
	fields       []jsonField
	conflicts    []jsonField // dropped, because another field at the same depth has the name
	embedded     []jsonField // the structs whose fields are promoted
	keepsUnknown bool        // a map with the embed option stores unknown members
}

func getStructLayout(t reflect.Type) structLayout {
	var layout structLayout
	var candidates []jsonField
	layout.collectFields([]reflect.Type{t}, &candidates)
	slices.SortStableFunc(candidates, func(a, b jsonField) int { return a.depth - b.depth })
	for i, field := range candidates {
		shadowed, tied := false, false
		for j, other := range candidates {
			if i != j && other.jsonName == field.jsonName {
				shadowed = shadowed || other.getRank() < field.getRank()
				tied = tied || other.getRank() == field.getRank()
			}
		}
		switch {
		case shadowed:
		case tied:
			layout.conflicts = append(layout.conflicts, field)
		default:
			layout.fields = append(layout.fields, field)
		}
	}
	return layout
}

// collectFields appends the fields of the last struct in path, which lists the structs that embed it.
func (l *structLayout) collectFields(path []reflect.Type, candidates *[]jsonField) {
	for structField := range path[len(path)-1].Fields() {
		tag := structField.Tag.Get("json")
		parts := strings.Split(tag, ",")
		field := jsonField{structField, cmp.Or(parts[0], structField.Name), parts[0] != "", parts[1:], len(path)}
		fieldType := dereferenceType(field.Type)
		isStruct := fieldType.Kind() == reflect.Struct
		switch {
		case tag == "-", !field.IsExported() && (!field.Anonymous || !isStruct):
		case isStruct && !field.tagged && (field.Anonymous || field.hasOption("embed")):
			l.embedded = append(l.embedded, field)
			if !slices.Contains(path, fieldType) {
				l.collectFields(append(path, fieldType), candidates)
			}
		case !field.tagged && field.hasOption("embed"):
			l.keepsUnknown = true
		default:
			*candidates = append(*candidates, field)
		}
	}
}

// hasOnlyHiddenState reports whether struct t holds data, and encoding/json sees none of it.
func hasOnlyHiddenState(t reflect.Type) bool {
	layout := getStructLayout(t)
	return len(layout.fields) == 0 && !layout.keepsUnknown && hasUnexportedState(t, nil)
}

func hasUnexportedState(t reflect.Type, outer []reflect.Type) bool {
	// Locks and the bookkeeping of generated Protocol Buffers types are not data.
	_, isProtobuf := reflect.PointerTo(t).MethodByName("ProtoReflect")
	if isProtobuf || t.PkgPath() == "sync" || slices.Contains(outer, t) {
		return false
	}
	for field := range t.Fields() {
		fieldType := dereferenceType(field.Type)
		switch {
		case field.Name == "_", field.Tag.Get("json") == "-", field.Type.Size() == 0, fieldType.PkgPath() == "sync":
		case field.Anonymous && fieldType.Kind() == reflect.Struct:
			if hasUnexportedState(fieldType, append(outer, t)) {
				return true
			}
		case !field.IsExported():
			return true
		}
	}
	return false
}
