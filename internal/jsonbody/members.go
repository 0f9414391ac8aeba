package jsonbody

import (
	"bytes"
	"iter"
)

// envelopeFormats are recognized by their members, since producers also send them as application/json.
var envelopeFormats = []struct {
	name          string
	signature     []byte // a substring of every such body, which avoids parsing other bodies
	markerMember  string
	payloadMember string
}{
	{"CloudEvents", []byte("specversion"), "specversion", "data"},
	{"CloudEvents", []byte("data_base64"), "specversion", "data_base64"},
	{"MassTransit", []byte("urn:message:"), "messageType", "message"},
}

// RejectEnvelope returns an error if body wraps the contract in another framework's envelope, whose "id"
// or "type" would be read as the contract's. A contract that declares the envelope's members accepts it.
func (s *Schema) RejectEnvelope(body []byte) error {
	if s.Kind != Object || s.AcceptsAnyField {
		return nil
	}
	for _, format := range envelopeFormats {
		if !bytes.Contains(body, format.signature) || s.HasField(format.markerMember) || s.HasField(format.payloadMember) {
			continue
		}
		if hasMember(body, format.markerMember) && hasMember(body, format.payloadMember) {
			return Errorf("the body is a %s envelope, but its content type and its headers say that it is not", format.name)
		}
	}
	return nil
}

// RequireKnownField returns an error if body is a non-empty object with none of the schema's fields.
func (s *Schema) RequireKnownField(body []byte) error {
	if s.Kind != Object || s.AcceptsAnyField {
		return nil
	}
	memberCount := 0
	for name := range iterateMemberNames(body) {
		if s.HasField(name) {
			return nil
		}
		memberCount++
	}
	switch {
	case memberCount == 0:
		return nil
	case len(s.Fields) == 0:
		return Errorf("%s has no exported fields and no UnmarshalJSON method", s.TypeName)
	}
	return Errorf("the object has none of the contract's fields, such as %q", s.Fields[0].Name)
}

func hasMember(body []byte, expected string) bool {
	for name := range iterateMemberNames(body) {
		if EqualNames(name, expected) {
			return true
		}
	}
	return false
}

// iterateMemberNames yields the names in a top-level object, up to the first syntax error.
func iterateMemberNames(body []byte) iter.Seq[string] {
	return func(yield func(string) bool) {
		decoder := newDecoder(body)
		start, err := decoder.ReadToken()
		if err != nil || start.Kind() != '{' {
			return
		}
		for hasNext(decoder) {
			name, err := decoder.ReadToken()
			if err != nil || !yield(name.String()) {
				return
			}
			if err := decoder.SkipValue(); err != nil {
				return
			}
		}
	}
}
