package foreign

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/text/encoding/htmlindex"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/jsonbody"
	"github.com/millbus/millbus/transform"
)

// The values of [contracts.HeaderEnvelope].
const (
	cloudEvents = "cloudevents"
	massTransit = "masstransit"
	celery      = "celery"
	dramatiq    = "dramatiq"
	laravel     = "laravel"
	nestJS      = "nestjs"
	// mapped means that the listener's function gives the payload.
	mapped = "mapped"
)

// envelopeFormats has, for each format that is a JSON object, the member that identifies it and the one with the payload.
var envelopeFormats = map[string]struct{ marker, payload string }{
	cloudEvents: {"specversion", "data"},
	massTransit: {"messageType", "message"},
	dramatiq:    {"actor_name", "kwargs"},
	laravel:     {"job", "data"},
	nestJS:      {"pattern", "data"},
}

const (
	// maxMemberCount bounds an envelope's own members, and maxAttributeBytes the text that is read of one.
	maxMemberCount    = 256
	maxAttributeBytes = 64 << 10
)

// readMembers returns nil unless body is a JSON object. It refuses duplicate names, which readers resolve differently.
func readMembers(body []byte) map[string]jsontext.Value {
	body, err := jsonbody.ConvertToUTF8(body, "")
	decoder := jsontext.NewDecoder(bytes.NewBuffer(body), jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))
	if start, startErr := decoder.ReadToken(); err != nil || startErr != nil || start.Kind() != '{' {
		return nil
	}
	members := map[string]jsontext.Value{}
	for decoder.PeekKind() != '}' {
		token, err := decoder.ReadToken()
		if err != nil {
			return nil
		}
		name := token.String()
		value, err := decoder.ReadValue()
		if _, isDuplicate := members[name]; err != nil || isDuplicate || len(members) == maxMemberCount {
			return nil
		}
		end := int(decoder.InputOffset())
		members[name] = body[end-len(value) : end]
	}
	if len(bytes.TrimSpace(body[decoder.InputOffset():])) != len("}") {
		return nil
	}
	return members
}

// readAttributes returns a body's members as text. One that is null or very long is empty.
func readAttributes(body []byte) map[string]string {
	attributes := map[string]string{}
	for name, value := range readMembers(body) {
		attributes[name] = ""
		if value.Kind() != 'n' && len(value) <= maxAttributeBytes {
			attributes[name] = getText(value)
		}
	}
	return attributes
}

// getText unquotes a string, and leaves any other value as it is.
func getText(value jsontext.Value) string {
	if value.Kind() == '"' {
		return jsonbody.Unquote(value)
	}
	return string(value)
}

// Open returns e with the body that its transforms, its compression and the listener's function stand for.
func (r *Reader) Open(ctx context.Context, e contracts.Envelope) (_ contracts.Envelope, err error) {
	raw := e
	if r.Map != nil {
		raw = restoreRaw(e) // encryption authenticates the sender's id and type
	}
	if e.Headers[contracts.HeaderEnvelope] == mapped && r.Map != nil {
		result, err := r.callMap(raw)
		if err != nil || result.Body != nil {
			e.Body = result.Body
			return e, cmp.Or(err, e.ValidateBody(r.MaxBodyBytes))
		}
	}
	e.Body, err = r.Transforms.Decode(ctx, raw, r.MaxBodyBytes)
	return e, err
}

// Decode fills the value that msg points to from an envelope that was opened.
func (r *Reader) Decode(e contracts.Envelope, msg any) (err error) {
	body, contentType, codecs := e.Body, addCharset(e), r.Codecs
	format := e.Headers[contracts.HeaderEnvelope]
	if known, isObject := envelopeFormats[format]; isObject && codecs.DecodesEnvelope(contentType, known.marker, msg) {
		codecs = append(slices.Clip(codecs), envelopeCodec{contentType: contentType})
	} else if isObject || format == celery {
		if body, contentType, err = unwrap(format, body); err != nil {
			return fmt.Errorf("the %s envelope %w", format, err)
		}
	}
	if e.Headers[contracts.HeaderWolverineVersion] != "" { // .NET writes a DateTime of no kind without an offset
		codecs = append(slices.Clip(codecs), contracts.JSON{TimeZone: time.UTC})
	}
	return codecs.Decode(body, contentType, msg)
}

// envelopeCodec reads an envelope's own content type as JSON.
type envelopeCodec struct {
	contracts.JSON
	contentType string
}

func (c envelopeCodec) ContentType() string { return c.contentType }

// addCharset returns the content type, with the charset that Spring puts in the content encoding if the body needs one.
func addCharset(e contracts.Envelope) string {
	contentType, encodings := e.Headers[contracts.HeaderContentType], transform.ListEncodings(e)
	if len(encodings) == 0 || strings.Contains(contentType, ";") || utf8.Valid(e.Body) && !bytes.ContainsRune(e.Body, 0) {
		return contentType
	}
	if _, err := htmlindex.Get(encodings[len(encodings)-1]); err != nil {
		return contentType
	}
	return cmp.Or(contentType, "text/plain") + "; charset=" + encodings[len(encodings)-1]
}

var jsonContentType = contracts.JSON{}.ContentType()

// unwrap has no value from the body in its error.
func unwrap(format string, body []byte) (payload []byte, contentType string, err error) {
	if format == celery {
		var parts []jsontext.Value
		if json.Unmarshal(body, &parts) != nil || len(parts) < 2 {
			return nil, "", errors.New("is not a JSON array of args and kwargs")
		}
		return selectArgument(parts[0], parts[1])
	}
	members := readMembers(body)
	switch {
	case members == nil:
		return nil, "", errors.New("is not a valid JSON object")
	case format == cloudEvents:
		return unwrapCloudEvent(members)
	case format == dramatiq:
		return selectArgument(members["args"], members["kwargs"])
	}
	return members[envelopeFormats[format].payload], jsonContentType, nil
}

// selectArgument returns a task's keyword arguments, or its only positional one.
func selectArgument(args, kwargs jsontext.Value) (payload []byte, contentType string, err error) {
	decoder := jsontext.NewDecoder(bytes.NewBuffer(args))
	if start, err := decoder.ReadToken(); err != nil || start.Kind() == '[' && decoder.PeekKind() == ']' {
		return kwargs, jsonContentType, nil
	}
	first, err := decoder.ReadValue()
	if keywords := readMembers(kwargs); err == nil && keywords != nil && len(keywords) == 0 {
		if first = first.Clone(); decoder.PeekKind() == ']' {
			return first, jsonContentType, nil
		}
	}
	return nil, "", errors.New("must have only keyword arguments, or one positional argument")
}
