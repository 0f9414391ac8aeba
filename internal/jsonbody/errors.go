package jsonbody

import (
	"encoding/json/jsontext"
	"errors"
	"fmt"
)

// maxPathBytes bounds the path in an error, which a recursive type could make 10,000 segments long.
const maxPathBytes = 200

// Error is a decode error whose text has no value from the body.
type Error struct {
	Path   string // such as ".lines[2].quantity"; "" for the whole body
	Reason string
	// Cause may quote the body, so it is not in the text, and Unwrap does not return it: dead letters print
	// the chain of wrapped errors. errors.Is and errors.As still find it.
	Cause error

	pathTruncated bool
}

// Errorf returns an [*Error] for the whole body.
func Errorf(format string, args ...any) error { return &Error{Reason: fmt.Sprintf(format, args...)} }

func (e *Error) Error() string {
	switch {
	case e.Path == "":
		return e.Reason
	case e.pathTruncated:
		return "field $…" + e.Path + ": " + e.Reason
	}
	return "field $" + e.Path + ": " + e.Reason
}

// Is reports whether Cause matches target.
func (e *Error) Is(target error) bool { return errors.Is(e.Cause, target) }

// As finds target in Cause.
func (e *Error) As(target any) bool { return errors.As(e.Cause, target) }

// prependPath adds the segment of the enclosing value. It accepts a nil e.
func (e *Error) prependPath(segment string) *Error {
	switch {
	case e == nil:
	case len(e.Path) > maxPathBytes:
		e.pathTruncated = true
	default:
		e.Path = segment + e.Path
	}
	return e
}

// mapKeySegment replaces a map's key in a path, because a key is a value from the body.
const mapKeySegment = "[*]"

func newTypeError(schema *Schema, actual jsontext.Kind, cause error) *Error {
	kindNames := map[jsontext.Kind]string{
		'n': "null", 't': "a boolean", 'f': "a boolean", '"': "a string", '0': "a number", '{': "an object", '[': "an array",
	}
	if safe, ok := errors.AsType[*Error](cause); ok {
		return &Error{Path: safe.Path, Reason: safe.Reason, Cause: cause}
	}
	return &Error{Reason: fmt.Sprintf("expected %s, got %s that does not convert to it", schema.TypeName, kindNames[actual]), Cause: cause}
}

// newSyntaxError keeps the position of a jsontext error, whose text quotes the body.
func newSyntaxError(schema *Schema, err error) *Error {
	syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err)
	if !ok {
		return &Error{Reason: "invalid JSON", Cause: err}
	}
	reason := fmt.Sprintf("invalid JSON at byte offset %d", syntaxErr.ByteOffset)
	switch syntaxErr.Err.Error() { // jsontext exports neither error
	case "invalid UTF-8":
		reason = fmt.Sprintf("invalid UTF-8 at byte offset %d; the content type must give any other charset", syntaxErr.ByteOffset)
	case "exceeded max depth":
		reason = "JSON is nested deeper than 10,000 levels"
	}
	return &Error{Path: formatPath(schema, syntaxErr.JSONPointer), Reason: reason, Cause: err}
}

// formatPath returns the part of pointer that schema describes.
func formatPath(schema *Schema, pointer jsontext.Pointer) (path string) {
	for token := range pointer.Tokens() {
		field, _, _ := schema.findField(token)
		switch {
		case len(path) > maxPathBytes:
			return path
		case field != nil:
			path, schema = path+"."+field.Name, field.Schema
		case schema.Element != nil: // even for a List, token is a key if the body has an object there
			path, schema = path+mapKeySegment, schema.Element
		default:
			return path
		}
	}
	return path
}
