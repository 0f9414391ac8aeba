package foreign

import (
	"encoding/json"
	"strings"
)

// convention is where one framework puts a message's identity. Each name is a header, or with an envelope a member of the body.
type convention struct {
	typeName, id, correlationID string
	// idScope is what the id is unique within.
	idScope string
	// marker must be present too, if it is set.
	marker string
	// envelope is the format that wraps the payload, if any.
	envelope string
	// parseTypes splits a value into wire names, the preferred one first. Default: the value itself.
	parseTypes func(string) []string
	// isAmbiguous is set if a plain client could write the same names with another meaning.
	isAmbiguous bool
	// isCloudEvent is set if the attributes' names are typeName without its "type".
	isCloudEvent bool
}

func newCloudEventConvention(prefix, envelope string) convention {
	return convention{
		typeName: prefix + "type", id: prefix + "id", correlationID: prefix + "correlationid", idScope: prefix + "source", marker: prefix + "specversion",
		envelope: envelope, isCloudEvent: true,
	}
}

// conventions are tried in order. The manual's table of producers has the same rows.
var conventions = []convention{
	newCloudEventConvention(cloudEventPrefix, ""),
	newCloudEventConvention("cloudEvents_", ""), // Brighter
	newCloudEventConvention("ce-", ""),          // Spring Cloud Function
	newCloudEventConvention("ce_", ""),
	newCloudEventConvention("", ""), // Knative
	{typeName: "__TypeId__"},        // Spring AMQP
	{typeName: "json__TypeId__"},    // Spring Integration
	{typeName: "axon-message-type", id: "axon-message-id", correlationID: "axon-metadata-traceId"},
	{typeName: "MT-MessageType", id: "MessageId", correlationID: "CorrelationId", parseTypes: parseURNs},
	{typeName: "NServiceBus.EnclosedMessageTypes", id: "NServiceBus.MessageId", correlationID: "NServiceBus.CorrelationId", parseTypes: parseDotNetTypes},
	{typeName: "rbs2-msg-type", id: "rbs2-msg-id", correlationID: "rbs2-corr-id", parseTypes: parseDotNetTypes}, // Rebus
	{typeName: "cap-msg-name", id: "cap-msg-id", correlationID: "cap-corr-id"},
	{typeName: "task", id: "id", idScope: "retries", marker: "lang", envelope: celery}, // a retry keeps its task's id
	{typeName: "type", isAmbiguous: true}, // Symfony
}

// bodyConventions are tried on a JSON object.
var bodyConventions = []convention{
	newCloudEventConvention("", cloudEvents),
	{typeName: "messageType", id: "messageId", correlationID: "correlationId", marker: "message", envelope: massTransit, parseTypes: parseURNs},
	{typeName: "actor_name", id: "message_id", marker: "kwargs", envelope: dramatiq},
	{typeName: "displayName", id: "uuid", marker: "job", envelope: laravel, isAmbiguous: true},
	{typeName: "pattern", id: "id", marker: "data", envelope: nestJS, isAmbiguous: true},
}

// parseURNs reads MassTransit's "urn:message:Shop.Events:OrderPlaced" as "Shop.Events.OrderPlaced", and as it is.
func parseURNs(value string) (names []string) {
	urns := strings.Split(value, ";")
	if strings.HasPrefix(value, "[") && json.Unmarshal([]byte(value), &urns) != nil {
		return nil
	}
	for _, urn := range urns {
		if name, isURN := strings.CutPrefix(urn, "urn:message:"); isURN {
			names = append(names, strings.ReplaceAll(name, ":", "."), urn)
		}
	}
	return names
}

// parseDotNetTypes reads "Shop.OrderPlaced, Shop, Version=1.0.0.0;Shop.IEvent, Shop" without the assemblies.
func parseDotNetTypes(value string) (names []string) {
	for name := range strings.SplitSeq(value, ";") {
		depth := 0 // a generic type's arguments have commas too
		end := strings.IndexFunc(name+",", func(r rune) bool {
			switch r {
			case '[':
				depth++
			case ']':
				depth--
			}
			return r == ',' && depth == 0
		})
		if end > 0 {
			names = append(names, strings.TrimSpace(name[:end]))
		}
	}
	return names
}
