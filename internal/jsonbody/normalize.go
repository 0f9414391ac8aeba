package jsonbody

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"fmt"
)

// Decode normalizes body and passes it to unmarshal. It is the slow path, for a body that a codec's strict
// decoder refused. Its error is an [*Error].
func (s *Schema) Decode(body []byte, zone TimeZone, unmarshal func(normalized []byte) error) error {
	if err := validateSyntax(body); err != nil {
		return newSyntaxError(s, err)
	}
	n := normalizer{decoder: newDecoder(body), zone: zone, output: make([]byte, 0, len(body))}
	if err := n.copyValue(s); err != nil {
		return err
	}
	cause := unmarshal(n.output)
	if cause == nil {
		return nil
	}
	locator := normalizer{decoder: newDecoder(body), zone: zone, validatesLeaves: true}
	err := locator.copyValue(s)
	if err == nil {
		err = &Error{Reason: fmt.Sprintf("the members do not form a valid %s: a field is duplicated, missing or cannot be set", s.TypeName)}
	}
	err.Cause = cause
	return err
}

var lenientSyntax = jsontext.AllowDuplicateNames(true)

func newDecoder(body []byte) *jsontext.Decoder {
	return jsontext.NewDecoder(bytes.NewBuffer(body), lenientSyntax) // reads a bytes.Buffer without copying
}

func validateSyntax(body []byte) error {
	decoder := newDecoder(body)
	_, err := decoder.ReadValue()
	if err == nil && len(bytes.Trim(body[decoder.InputOffset():], " \t\r\n")) > 0 {
		return &jsontext.SyntacticError{ByteOffset: decoder.InputOffset(), Err: Errorf("data after the top-level value")}
	}
	return err
}

// normalizer copies JSON whose syntax is valid, so its decoder returns no errors. Each method consumes one
// whole value, also when it returns an error.
type normalizer struct {
	decoder         *jsontext.Decoder
	zone            TimeZone
	validatesLeaves bool
	output          []byte
}

func (n *normalizer) copyValue(schema *Schema) *Error {
	kind := n.decoder.PeekKind()
	switch {
	case schema.Kind == Object && kind == '{':
		return n.copyObject(schema)
	case schema.Kind == Map && kind == '{', schema.Kind == List && kind == '[':
		return n.copyCollection(schema)
	}
	value := n.readValue()
	var err error
	if schema.Normalize != nil && kind != 'n' {
		var normalized jsontext.Value
		normalized, err = schema.Normalize(value, n.zone)
		if err == nil {
			value = normalized
		}
	}
	n.output = append(n.output, value...)
	if err == nil && n.validatesLeaves && schema.Validate != nil {
		err = schema.Validate(value)
	}
	if err != nil || n.validatesLeaves && schema.Kind != Leaf && kind != 'n' {
		return newTypeError(schema, kind, err)
	}
	return nil
}

func (n *normalizer) copyCollection(schema *Schema) (firstErr *Error) {
	n.copyDelimiter()
	for index := 0; n.hasNext(); index++ {
		n.appendComma(index)
		if schema.Kind == Map {
			firstErr = cmp.Or(firstErr, n.copyMapKey(schema))
		}
		if firstErr != nil {
			n.output = append(n.output, n.readValue()...)
			continue
		}
		firstErr = n.copyValue(schema.Element)
		if firstErr != nil && schema.Kind == Map {
			firstErr = firstErr.prependPath(mapKeySegment)
		} else if firstErr != nil {
			firstErr = firstErr.prependPath(fmt.Sprintf("[%d]", index))
		}
	}
	n.copyDelimiter()
	return firstErr
}

func (n *normalizer) copyMapKey(schema *Schema) *Error {
	key := n.readValue()
	n.output = append(append(n.output, key...), ':')
	if !n.validatesLeaves || schema.ValidateKey == nil {
		return nil
	}
	if err := schema.ValidateKey(key); err != nil {
		return &Error{Reason: "expected " + schema.TypeName + ", got a key that does not convert"}
	}
	return nil
}

// member is an object's member that matches a field.
type member struct {
	field              *Field
	match              nameMatch
	nameStart, nameEnd int // of the quoted name in normalizer.output
	err                *Error
}

func (n *normalizer) copyObject(schema *Schema) *Error {
	var members []member
	n.copyDelimiter()
	for index := 0; n.hasNext(); index++ {
		n.appendComma(index)
		quotedName := n.readValue()
		field, match, ambiguous := schema.findField(Unquote(quotedName))
		if field == nil {
			n.output = append(append(n.output, quotedName...), ':')
			n.output = append(n.output, n.readValue()...)
			continue
		}
		m := member{field: field, match: match, nameStart: len(n.output)}
		n.output = append(n.output, Quote(field.Name)...)
		m.nameEnd = len(n.output)
		n.output = append(n.output, ':')
		m.err = n.copyValue(field.Schema)
		if ambiguous {
			m.err = &Error{Reason: "a member's name matches both this field and another; use the exact name"}
		}
		members = append(members, m)
	}
	n.copyDelimiter()
	return n.resolveMembers(members)
}

// resolveMembers keeps the closest match for each field, so that "_id" does not overwrite "id". It returns
// the first error of the members that it keeps.
func (n *normalizer) resolveMembers(members []member) (firstErr *Error) {
	closest := map[*Field]nameMatch{}
	for _, m := range members {
		closest[m.field] = max(closest[m.field], m.match)
	}
	seen := map[*Field]bool{}
	for _, m := range members {
		if m.match < closest[m.field] {
			// A blank name makes the member unknown, and moves no output.
			for i := m.nameStart + 1; i < m.nameEnd-1; i++ {
				n.output[i] = ' '
			}
			continue
		}
		if seen[m.field] && m.match == matchIgnoringDelimiters {
			m.err = &Error{Reason: "several members match this field; use the exact name"}
		}
		seen[m.field] = true
		firstErr = cmp.Or(firstErr, m.err.prependPath("."+m.field.Name))
	}
	return firstErr
}

func (n *normalizer) hasNext() bool { return hasNext(n.decoder) }

func hasNext(decoder *jsontext.Decoder) bool {
	kind := decoder.PeekKind()
	return kind != '}' && kind != ']' && kind != 0
}

func (n *normalizer) readValue() jsontext.Value {
	value, _ := n.decoder.ReadValue()
	return value
}

func (n *normalizer) copyDelimiter() {
	token, _ := n.decoder.ReadToken()
	n.output = append(n.output, byte(token.Kind()))
}

func (n *normalizer) appendComma(index int) {
	if index > 0 {
		n.output = append(n.output, ',')
	}
}

// Quote returns text, which must be valid UTF-8, as a JSON string.
func Quote(text string) jsontext.Value {
	quoted, _ := jsontext.AppendQuote(nil, text)
	return quoted
}

// Unquote returns the text of a valid JSON string, or any other value as it is written.
func Unquote(value jsontext.Value) string {
	if value.Kind() != '"' {
		return string(value)
	}
	text, _ := jsontext.AppendUnquote(nil, value)
	return string(text)
}
