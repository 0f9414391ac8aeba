// Package foreign reads the messages of other frameworks and of plain clients, and writes CloudEvents. On arrival a
// message gains the id and the headers that Millbus uses, and keeps its body, which is unwrapped only to be decoded.
package foreign

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/transform"
)

// Reader reads one listener's messages.
type Reader struct {
	Codecs       contracts.Codecs
	Transforms   transform.Chain
	MaxBodyBytes int
	// The rest may be zero.
	DefaultType string
	Map         func(contracts.Envelope) (contracts.Envelope, error)
	// IsKnown reports whether the listener handles or ignores a wire name.
	IsKnown func(string) bool
}

// IsFromMillbus reports whether a message has Millbus's own envelope.
func IsFromMillbus(e contracts.Envelope) bool {
	return e.Headers[contracts.HeaderSentAt] != "" && e.Headers[contracts.HeaderWolverineVersion] == ""
}

// Identify sets the id, the type and the other headers of a message that has just arrived. It gives the same result for a
// replay. After an error the message must be dead-lettered.
func (r *Reader) Identify(e *contracts.Envelope) (err error) {
	if r.Map == nil && e.Headers[contracts.HeaderSentAt] != "" && r.IsKnown(e.Type()) {
		return nil
	}
	if e.Headers == nil {
		e.Headers = contracts.Headers{}
	}
	copyCompression(e.Headers)
	var mappedID string
	if r.Map != nil {
		if mappedID, err = r.applyMap(e); err != nil {
			return err
		}
	}
	if e.Headers[contracts.HeaderEnvelope] != mapped {
		r.applyConventions(e)
	}
	e.ID = cmp.Or(mappedID, e.ID)
	if names := parseDotNetTypes(e.Type()); !r.IsKnown(e.Type()) && len(names) == 1 && r.IsKnown(names[0]) { // EasyNetQ
		e.Headers[contracts.HeaderType] = names[0]
	}
	setIfAbsent(e.Headers, contracts.HeaderType, cmp.Or(e.Type(), r.DefaultType))
	return nil
}

// copyCompression reads the header of Kombu and Celery, in which gzip means zlib's format.
func copyCompression(headers contracts.Headers) {
	if slices.Contains([]string{"application/x-gzip", "gzip", "zlib"}, headers["compression"]) && slices.Contains([]string{"utf-8", "binary"}, headers[contracts.HeaderContentEncoding]) {
		headers[contracts.HeaderContentEncoding] += ", deflate"
	}
}

func (r *Reader) applyConventions(e *contracts.Envelope) {
	hasEnvelopeType := hasEnvelopeContentType(*e)
	if !hasEnvelopeType && r.applyFirst(conventions, e.Headers, e) {
		return
	}
	if !hasEnvelopeType && e.Type() != "" && e.Headers[contracts.HeaderEnvelope] == "" && !mayBeEnvelope(e.Body) {
		return
	}
	// Nothing here may wait for a key service, and a body that cannot be read fails again when it is decoded.
	if body, err := transform.Chain(nil).Decode(context.Background(), *e, r.MaxBodyBytes); err == nil && len(body) <= r.MaxBodyBytes {
		r.applyFirst(bodyConventions, readAttributes(body), e)
	}
}

func hasEnvelopeContentType(e contracts.Envelope) bool {
	contentType := strings.ToLower(e.Headers[contracts.HeaderContentType])
	return strings.HasPrefix(contentType, cloudEventContentType) || strings.HasPrefix(contentType, "application/vnd.masstransit+json")
}

// mayBeEnvelope avoids parsing most bodies of typed messages.
func mayBeEnvelope(body []byte) bool {
	return bytes.Contains(body, []byte(`"specversion"`)) || bytes.Contains(body, []byte(`"urn:message:`))
}

// applyFirst reports whether a convention matches values, which are e's headers or its body's members.
func (r *Reader) applyFirst(candidates []convention, values map[string]string, e *contracts.Envelope) bool {
	for _, c := range candidates {
		value := values[c.typeName]
		if _, hasMarker := values[c.marker]; value == "" || c.marker != "" && !hasMarker {
			continue
		}
		names := []string{value}
		if c.parseTypes != nil {
			names = c.parseTypes(value)
		}
		knownIndex := slices.IndexFunc(names, r.IsKnown)
		if len(names) == 0 || c.isAmbiguous && r.isPlain(*e, names, knownIndex >= 0) {
			continue
		}
		// The type property decides, unless it is unknown. Brighter puts a content type there.
		if own := e.Type(); own == "" || !r.IsKnown(own) && (knownIndex >= 0 || c.isCloudEvent) {
			e.Headers[contracts.HeaderType] = names[max(knownIndex, 0)]
		}
		c.copyIdentity(values, e)
		return true
	}
	return false
}

// isPlain reports whether something else gives the message's type, so that an ambiguous name is only data.
func (r *Reader) isPlain(e contracts.Envelope, names []string, isKnown bool) bool {
	if e.Type() != "" {
		return e.Headers[contracts.HeaderEnvelope] == "" || !slices.Contains(names, e.Type())
	}
	return r.DefaultType != "" && !isKnown
}

func (c convention) copyIdentity(values map[string]string, e *contracts.Envelope) {
	get := func(name string) string {
		if name == "" {
			return ""
		}
		return values[name]
	}
	// Client libraries and requeues give the property a new value, so the framework's own id comes first.
	if id := get(c.id); id != "" {
		e.ID = id
		setIfAbsent(e.Headers, contracts.HeaderIDScope, shortenScope(get(c.idScope)))
	}
	setIfAbsent(e.Headers, contracts.HeaderCorrelationID, get(c.correlationID))
	setIfAbsent(e.Headers, contracts.HeaderEnvelope, c.envelope)
	if c.isCloudEvent {
		copyCloudEventAttributes(values, strings.TrimSuffix(c.typeName, "type"), c.envelope != "", e.Headers)
	}
}

// shortenScope keeps a scope within what a dead letter never truncates.
func shortenScope(scope string) string { return contracts.Envelope{ID: scope}.ShortenID() }

func setIfAbsent(headers contracts.Headers, key, value string) {
	if value != "" && headers[key] == "" {
		headers[key] = value
	}
}
