package foreign

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/transform"
)

// headerRaw holds, as a query string, what a listener's function replaced, so that a replay is mapped from the raw message again.
// A name has the prefix "h" for a header that it changed and "a" for one that it added. "id" is the id.
const headerRaw = "millbus-raw"

// applyMap returns the id that the function chose, or "".
func (r *Reader) applyMap(e *contracts.Envelope) (string, error) {
	arrivalID, raw := e.ID, restoreRaw(*e)
	result, err := r.callMap(raw)
	if err != nil {
		result = contracts.Envelope{Headers: contracts.Headers{}}
	}
	if result.Body != nil || err != nil { // Open then calls the function again, also after the message was parked
		result.Headers[contracts.HeaderEnvelope] = mapped
	}
	replaced := url.Values{"id": {raw.ID}}
	*e = contracts.Envelope{ID: cmp.Or(result.ID, raw.ID, arrivalID), Headers: raw.Headers, Body: raw.Body}
	for key, value := range result.Headers {
		switch original, exists := e.Headers[key]; {
		case !exists:
			replaced.Set("a"+key, "")
		case original != value:
			replaced.Set("h"+key, original)
		}
		e.Headers[key] = value
	}
	e.Headers[headerRaw] = replaced.Encode()
	if result.ID == raw.ID {
		return "", err
	}
	return result.ID, err
}

// callMap returns headers, and a nil body if the function left the body as it was. raw's headers stay unchanged.
func (r *Reader) callMap(raw contracts.Envelope) (result contracts.Envelope, err error) {
	body, err := transform.Chain(nil).Decode(context.Background(), raw, r.MaxBodyBytes)
	if err != nil {
		body = raw.Body // it may be encrypted, and Open reports any other cause
	}
	result, err = r.Map(contracts.Envelope{ID: raw.ID, Headers: maps.Clone(raw.Headers), Body: slices.Clone(body)})
	if err != nil {
		return contracts.Envelope{}, fmt.Errorf("Listener.Map: %w", err)
	}
	if result.Headers == nil {
		result.Headers = contracts.Headers{}
	}
	if bytes.Equal(result.Body, body) {
		result.Body = nil
	}
	return result, nil
}

// restoreRaw returns a message as it was before the function, with headers of its own.
func restoreRaw(e contracts.Envelope) contracts.Envelope {
	replaced, _ := url.ParseQuery(e.Headers[headerRaw]) // a sender's malformed value restores less
	e.Headers = maps.Clone(e.Headers)
	delete(e.Headers, headerRaw)
	for name, values := range replaced {
		if key, isChanged := strings.CutPrefix(name, "h"); isChanged {
			e.Headers[key] = values[0]
		} else if key, isAdded := strings.CutPrefix(name, "a"); isAdded {
			delete(e.Headers, key)
		} else if name == "id" {
			e.ID = values[0]
		}
	}
	return e
}
