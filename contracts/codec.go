package contracts

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/millbus/millbus/internal/gotype"
	"github.com/millbus/millbus/internal/jsonbody"
)

// Codec encodes a contract as a body, and decodes it.
type Codec interface {
	// ContentType returns the media type that Encode writes.
	ContentType() string
	// Suits reports whether the codec supports the contract that msg points to.
	Suits(msg any) bool
	Encode(msg any) ([]byte, error)
	// Decode fills the value that msg points to. An error dead-letters the message, unless it is [Retryable].
	// Since an error may quote the body, only its type is logged, unless it is [Retryable] or [BadBody].
	Decode(body []byte, msg any) error
}

// Codecs are tried in order. [JSON] is the implicit last one.
type Codecs []Codec

// Encode returns a message's body and its content type, from the first codec that supports it.
func (c Codecs) Encode(msg any) (body []byte, contentType string, err error) {
	msg = gotype.Pointer(msg)
	codec := c.selectDefault(msg)
	body, err = codec.Encode(msg)
	return body, codec.ContentType(), err
}

// Decode fills the value that msg points to, with the codec for contentType. Its error has no value from the
// body, unless a codec put one in a [Retryable] or [BadBody] error.
func (c Codecs) Decode(body []byte, contentType string, msg any) error {
	codec := c.selectDecoder(body, contentType, msg)
	if codec == nil {
		return fmt.Errorf("no codec in Config.Codecs decodes content type %.100q into %v", contentType, formatContractType(msg))
	}
	var err error
	if parseFormat(codec.ContentType()) == jsonFormat {
		body, err = jsonbody.ConvertToUTF8(body, parseCharset(contentType))
	}
	if err == nil {
		err = codec.Decode(body, msg)
	}
	if err == nil {
		return nil
	}
	return fmt.Errorf("the body does not decode as %s into %v: %w", codec.ContentType(), formatContractType(msg), redactError(err))
}

// DecodesEnvelope reports whether another framework's envelope is decoded whole: because a codec is listed for its
// content type, or because the contract that msg points to has a field for member, which identifies that envelope.
func (c Codecs) DecodesEnvelope(contentType, member string, msg any) bool {
	format := parseFormat(contentType)
	hasCodec := slices.ContainsFunc(c, func(codec Codec) bool { return parseFormat(codec.ContentType()) == format && codec.Suits(msg) })
	return hasCodec && format != jsonFormat || getSchema(reflect.TypeOf(msg)).HasField(member)
}

func formatContractType(msg any) string { return fmt.Sprintf("%T", msg)[len("*"):] }

func (c Codecs) selectDefault(msg any) Codec {
	if index := slices.IndexFunc(c, func(codec Codec) bool { return codec.Suits(msg) }); index >= 0 {
		return c[index]
	}
	return JSON{}
}

// selectDecoder returns nil if no codec has contentType.
func (c Codecs) selectDecoder(body []byte, contentType string, msg any) Codec {
	format := parseFormat(contentType)
	for _, codec := range c {
		if parseFormat(codec.ContentType()) == format && codec.Suits(msg) {
			return codec
		}
	}
	if format == jsonFormat {
		return JSON{}
	}
	if !isGenericFormat(format) {
		return nil
	}
	// Watermill's marshalers set no content type, for JSON and for binary formats alike.
	codec := c.selectDefault(msg)
	if parseFormat(codec.ContentType()) != jsonFormat && isJSONObject(body, parseCharset(contentType)) {
		return c.selectDecoder(body, JSON{}.ContentType(), msg)
	}
	return codec
}

func isJSONObject(body []byte, charset string) bool {
	body, err := jsonbody.ConvertToUTF8(body, charset)
	return err == nil && bytes.HasPrefix(bytes.TrimSpace(body), []byte("{")) && json.Valid(body)
}

// Retryable marks an error of [Codec.Decode] or of an UnmarshalJSON method as transient, such as a timeout of a
// key service. The listener's retry rules then apply to it. Its text is logged. Retryable(nil) is nil.
func Retryable(err error) error {
	if err == nil {
		return nil
	}
	return &retryableError{err}
}

// IsRetryable reports whether err is, or wraps, a result of [Retryable].
func IsRetryable(err error) bool {
	_, ok := errors.AsType[*retryableError](err)
	return ok
}

type retryableError struct{ error }

func (e *retryableError) Unwrap() error { return e.error }

// BadBody returns an error for [Codec.Decode] or an UnmarshalJSON method whose reason appears in logs and in
// the dead letter. The reason must not quote the body.
func BadBody(reason string) error { return &jsonbody.Error{Reason: reason} }

// redactError returns the part of a codec's error that is safe to log.
func redactError(err error) error {
	if retryable, ok := errors.AsType[*retryableError](err); ok {
		return retryable
	}
	if safe, ok := errors.AsType[*jsonbody.Error](err); ok {
		return safe
	}
	reason := fmt.Sprintf("the codec returned a %T, whose text may quote the body; return contracts.BadBody to give a reason", err)
	return &jsonbody.Error{Reason: reason, Cause: err}
}
