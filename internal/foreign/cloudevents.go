package foreign

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/millbus/millbus/contracts"
)

const (
	cloudEventPrefix      = "cloudEvents:"
	cloudEventContentType = "application/cloudevents+json"
	// maxCopiedBytes keeps a structured event's attributes within a dead letter's headers.
	maxCopiedBytes = 16 << 10
)

// extensionHeaders maps CloudEvents' extension attributes to the headers with the same meaning.
var extensionHeaders = map[string]string{
	"correlationid": contracts.HeaderCorrelationID,
	"causationid":   contracts.HeaderCausationID,
	"partitionkey":  contracts.HeaderGroupID,
	"expirytime":    contracts.HeaderDeliverBy,
	"traceparent":   contracts.HeaderTraceParent,
	"tracestate":    contracts.HeaderTraceState,
}

// copyCloudEventAttributes also gives a structured event the headers of a binary one, so that handlers can read its attributes.
func copyCloudEventAttributes(values map[string]string, prefix string, isStructured bool, headers contracts.Headers) {
	for attribute, header := range extensionHeaders {
		if value := values[prefix+attribute]; len(value) <= 2*contracts.MaxNameBytes {
			setIfAbsent(headers, header, value)
		}
	}
	if !isStructured {
		return
	}
	copiedBytes := 0
	for _, name := range slices.Sorted(maps.Keys(values)) {
		size := contracts.HeaderWireSize(cloudEventPrefix+name, values[name])
		if name != "data" && name != "data_base64" && len(name) < contracts.MaxNameBytes/2 && copiedBytes+size <= maxCopiedBytes {
			copiedBytes += size
			setIfAbsent(headers, cloudEventPrefix+name, values[name])
		}
	}
}

func unwrapCloudEvent(members map[string]jsontext.Value) (payload []byte, contentType string, err error) {
	isSet := func(name string) bool { return members[name] != nil && members[name].Kind() != 'n' }
	if isSet("datacontenttype") {
		contentType = getText(members["datacontenttype"])
	}
	data := members["data"]
	switch {
	case isSet("data_base64") && isSet("data"):
		return nil, "", errors.New("has both data and data_base64")
	case isSet("data_base64"):
		if json.Unmarshal(members["data_base64"], &payload) != nil {
			return nil, "", errors.New("has a data_base64 that is not base64")
		}
		return payload, contentType, nil
	case !isSet("data"): // an event may have only attributes
		return []byte("{}"), jsonContentType, nil
	case data.Kind() == '"' && contentType != "" && !isJSON(contentType):
		return []byte(getText(data)), contentType, nil
	}
	return data, cmp.Or(contentType, jsonContentType), nil
}

func isJSON(contentType string) bool {
	mediaType, _, _ := strings.Cut(strings.ToLower(contentType), ";")
	return strings.HasSuffix(mediaType, "/json") || strings.HasSuffix(mediaType, "+json")
}

// listAttributes takes a message that Millbus has built.
func listAttributes(e contracts.Envelope) map[string]string {
	attributes := map[string]string{
		"specversion": "1.0", "id": e.ID, "type": e.Type(), "source": "/" + url.PathEscape(e.Headers[contracts.HeaderSource]), "time": e.Headers[contracts.HeaderSentAt],
	}
	for attribute, header := range extensionHeaders {
		setIfAbsent(attributes, attribute, e.Headers[header])
	}
	for _, name := range []string{"time", "expirytime"} {
		if parsed, err := contracts.ParseTime(attributes[name]); err == nil {
			attributes[name] = parsed.Format(time.RFC3339Nano)
		}
	}
	return attributes
}

// WriteBinaryCloudEvent returns e with CloudEvents' attributes as further headers. It changes e's headers.
func WriteBinaryCloudEvent(e contracts.Envelope) (contracts.Envelope, error) {
	for name, value := range listAttributes(e) {
		e.Headers[cloudEventPrefix+name] = value
	}
	return e, nil
}

// WriteStructuredCloudEvent returns e with its body in CloudEvents' JSON envelope. It changes e's headers.
func WriteStructuredCloudEvent(e contracts.Envelope) (_ contracts.Envelope, err error) {
	contentType := e.Headers[contracts.HeaderContentType]
	event := map[string]any{"datacontenttype": contentType}
	for name, value := range listAttributes(e) {
		event[name] = value
	}
	if isJSON(contentType) && jsontext.Value(e.Body).IsValid() {
		event["data"] = jsontext.Value(e.Body)
	} else {
		event["data_base64"] = e.Body
	}
	e.Headers[contracts.HeaderContentType], e.Headers[contracts.HeaderEnvelope] = cloudEventContentType+"; charset=utf-8", cloudEvents
	if e.Body, err = json.Marshal(event, json.Deterministic(true)); err != nil {
		return e, errors.New("a CloudEvent's id, correlation id and key must be valid UTF-8")
	}
	return e, nil
}
