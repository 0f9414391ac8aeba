package contracttest

import (
	"cmp"
	"encoding"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
)

// schema maps a path such as "$.lines[].isbn" to what the wire holds there. It names no Go type that a
// rename could change, and a pointer is the same as its value.
type schema map[string]string

func buildSchema(contract reflect.Type) schema {
	s := schema{}
	s.addType("$", contract, nil)
	return s
}

func isNestedPath(path, outer string) bool {
	rest, ok := strings.CutPrefix(path, outer)
	return ok && strings.IndexAny(rest, ".[{") == 0
}

func (s schema) addType(path string, t reflect.Type, outer []reflect.Type) {
	t = dereferenceType(t)
	switch value := reflect.New(t).Interface(); {
	case hasType[json.Marshaler](value):
		s[path] = "written by " + t.Name()
	case hasType[encoding.TextMarshaler](value):
		s[path] = "text written by " + t.Name()
	case hasType[*json.Number](value):
		s[path] = "number"
	case slices.Contains(outer, t):
		s[path] = "recursive"
	case t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Uint8:
		s[path] = "bytes"
	case t.Kind() == reflect.Slice, t.Kind() == reflect.Array:
		s[path] = "list"
		s.addType(path+"[]", t.Elem(), append(outer, t))
	case t.Kind() == reflect.Map:
		s[path] = "map by " + t.Key().Kind().String()
		s.addType(path+"{}", t.Elem(), append(outer, t))
	case t.Kind() == reflect.Struct:
		s[path] = "object"
		s.addFields(path, t, append(outer, t))
	case t.Kind() == reflect.Int:
		s[path] = reflect.Int64.String()
	default:
		s[path] = t.Kind().String()
	}
}

// addFields follows encoding/json: an embedded struct's fields are promoted, unless an outer one has the name.
func (s schema) addFields(path string, t reflect.Type, outer []reflect.Type) {
	var embedded []reflect.Type
	for field := range t.Fields() {
		tag := field.Tag.Get("json")
		name, options, _ := strings.Cut(tag, ",")
		inner, at := dereferenceType(field.Type), path+"."+cmp.Or(name, field.Name)
		embedsStruct := field.Anonymous && inner.Kind() == reflect.Struct
		switch {
		case tag == "-":
		case embedsStruct && name == "":
			embedded = append(embedded, inner)
		case (field.IsExported() || embedsStruct) && s[at] == "":
			s.addType(at, inner, outer)
			if slices.Contains(strings.Split(options, ","), "string") {
				s[at] += " in quotes"
			}
			if wire := strings.Split(field.Tag.Get("protobuf"), ","); len(wire) > 1 {
				s[at] += " as " + wire[0] + " field " + wire[1]
			}
		}
	}
	for _, inner := range embedded {
		if !slices.Contains(outer, inner) {
			s.addFields(path, inner, append(outer, inner))
		}
	}
}

func dereferenceType(t reflect.Type) reflect.Type {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t
}

func hasType[T any](value any) bool {
	_, ok := value.(T)
	return ok
}
