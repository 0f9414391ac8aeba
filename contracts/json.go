package contracts

import (
	"bytes"
	"encoding/json"
	"encoding/json/jsontext"
	jsonv2 "encoding/json/v2"
	"reflect"
	"time"

	"github.com/millbus/millbus/internal/jsonbody"
)

// JSON is the default codec. It writes what encoding/json writes. It reads field names in any letter case,
// with or without underscores and dashes, and numbers and times in any exact, unambiguous spelling. It skips
// unknown fields, but refuses an object that has no others.
//
// It supports every type, so list it last in [Codecs].
type JSON struct {
	// TimeZone is the zone of received times that have no UTC offset. The default, nil, refuses them.
	TimeZone *time.Location
}

var errNotAMessage = BadBody("an empty body or null is not a message")

// singlePassOptions decode a canonical body in one pass, and fail wherever the result could differ from that
// of the normalized body.
var singlePassOptions = jsonv2.JoinOptions(
	json.DefaultOptionsV1(),
	json.MatchCaseSensitiveDelimiter(false),
	json.ReportErrorsWithLegacySemantics(false),
	jsontext.AllowDuplicateNames(false),
	jsontext.AllowInvalidUTF8(false),
)

// ContentType implements [Codec].
func (JSON) ContentType() string { return "application/json" }

// Suits implements [Codec].
func (JSON) Suits(any) bool { return true }

// Encode implements [Codec].
func (JSON) Encode(msg any) ([]byte, error) {
	body, err := json.Marshal(msg)
	if err == nil && isEmptyOrNull(body) {
		return nil, errNotAMessage
	}
	return body, err
}

// Decode implements [Codec]. Its error names the field and the expected type, and has no value from the body.
func (j JSON) Decode(body []byte, msg any) error {
	pointer := reflect.ValueOf(msg)
	if pointer.Kind() != reflect.Pointer || pointer.IsNil() {
		return &json.InvalidUnmarshalError{Type: reflect.TypeOf(msg)}
	}
	body, err := jsonbody.ConvertToUTF8(body, "")
	if err != nil {
		return err
	}
	if isEmptyOrNull(body) {
		return errNotAMessage
	}
	target := pointer.Elem()
	schema := getSchema(target.Type())
	if err := schema.RejectEnvelope(body); err != nil {
		return err
	}
	if target.IsZero() { // otherwise a failed pass could not be undone
		err := jsonv2.Unmarshal(body, msg, singlePassOptions)
		switch {
		case err == nil && target.IsZero():
			return schema.RequireKnownField(body)
		case err == nil:
			return nil
		case IsRetryable(err):
			return redactError(err)
		}
		target.SetZero()
	}
	zone := jsonbody.TimeZone{Location: j.TimeZone, Setting: "contracts.JSON{TimeZone: …} in Config.Codecs"}
	if err := schema.Decode(body, zone, func(normalized []byte) error { return json.Unmarshal(normalized, msg) }); err != nil {
		return err
	}
	return schema.RequireKnownField(body)
}

func isEmptyOrNull(body []byte) bool {
	body = bytes.TrimSpace(body)
	return len(body) == 0 || string(body) == "null"
}
