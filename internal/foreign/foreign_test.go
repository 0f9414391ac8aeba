package foreign

import (
	"compress/gzip"
	"compress/zlib"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/transform"
)

type order struct {
	Item string `json:"item"`
	// A payload may have an envelope's member.
	Data string `json:"data"`
}

const (
	payload    = `{"item":"Émma"}`
	cloudEvent = `{"specversion":"1.0","id":"7","source":"/a","type":"Shop.Order","correlationid":"c",`
)

func newReader() *Reader {
	return &Reader{MaxBodyBytes: 1000, IsKnown: func(name string) bool { return name == "Shop.Order" }}
}

func compress[W io.WriteCloser](body string, newWriter func(io.Writer) W) string {
	var compressed strings.Builder
	writer := newWriter(&compressed)
	_, _ = io.WriteString(writer, body)
	_ = writer.Close()
	return compressed.String()
}

// producerCases have the type Shop.Order and the payload. identity is the id, its scope and the correlation id. Each
// arrives with the id "property", and its headers are pairs between bars.
var producerCases = map[string]struct{ headers, body, identity string }{
	"CloudEvents, colon":    {"cloudEvents:specversion=1.0|cloudEvents:type=Shop.Order|cloudEvents:id=7|cloudEvents:source=/a|cloudEvents:correlationid=c", payload, "7 /a c"},
	"Brighter":              {"message-type=application/json|cloudEvents_specversion=1.0|cloudEvents_type=Shop.Order|cloudEvents_id=7|cloudEvents_source=/a", payload, "7 /a "},
	"Spring Cloud Function": {"ce-specversion=1.0|ce-type=Shop.Order|ce-id=7|ce-source=/a", payload, "7 /a "},
	"Knative":               {"specversion=1.0|type=Shop.Order|id=7|source=/a", payload, "7 /a "},
	"structured":            {"content-type=application/cloudevents+json; charset=UTF-8", cloudEvent + `"data":` + payload + "}", "7 /a c"},
	"structured, base64":    {"content-type=application/json", cloudEvent + `"data":null,"data_base64":"eyJpdGVtIjoiw4ltbWEifQ=="}`, "7 /a c"},
	"structured, typed":     {"message-type=Shop.Order", cloudEvent + `"data":` + payload + "}", "7 /a c"},
	"structured, gzip":      {"content-encoding=gzip", compress(cloudEvent+`"data":`+payload+"}", gzip.NewWriter), "7 /a c"},
	"Dapr":                  {"content-type=text/plain", cloudEvent + `"datacontenttype":"text/plain","data":` + strconv.Quote(payload) + "}", "7 /a c"},
	"Spring AMQP":           {"__TypeId__=Shop.Order|content-encoding=UTF-8", payload, "property  "},
	"Spring AMQP, gzip":     {"__TypeId__=Shop.Order|content-encoding=gzip, ISO-8859-1", compress("{\"item\":\"\xc9mma\"}", gzip.NewWriter), "property  "},
	"Axon":                  {"axon-message-type=Shop.Order|axon-message-id=7|axon-metadata-traceId=c", payload, "7  c"},
	"MassTransit":           {"content-type=application/vnd.masstransit+json", `{"messageId":"7","correlationId":null,"messageType":["urn:message:Shop:IEvent","urn:message:Shop:Order"],"message":` + payload + "}", "7  "},
	"MassTransit, raw":      {"MT-MessageType=urn:message:Shop:Order;urn:message:Shop:IEvent|MessageId=7|CorrelationId=c", payload, "7  c"},
	"NServiceBus":           {"message-type=Shop.Rush|NServiceBus.EnclosedMessageTypes=Shop.Rush`1[[A, B]], Shop;Shop.Order, Shop, Version=1.0.0.0|NServiceBus.MessageId=7", "\xef\xbb\xbf" + payload, "7  "},
	"Rebus":                 {"rbs2-msg-type=Shop.Order, Shop|rbs2-msg-id=7|rbs2-corr-id=c|content-encoding=utf-8", payload, "7  c"},
	"EasyNetQ":              {"message-type=Shop.Order, Shop", payload, "property  "},
	"CAP":                   {"cap-msg-name=Shop.Order|cap-msg-id=7|cap-corr-id=c", payload, "7  c"},
	"Symfony":               {"type=Shop.Order", payload, "property  "},
	"Laravel":               {"", `{"uuid":"7","displayName":"Shop.Order","job":"a","data":` + payload + "}", "7  "},
	"Celery, retried":       {"lang=py|task=Shop.Order|id=7|retries=1", "[[], " + payload + ", {}]", "7 1 "},
	"Celery, compressed":    {"lang=py|task=Shop.Order|id=7|content-encoding=utf-8|compression=application/x-gzip", compress("[["+payload+"], {}, null]", zlib.NewWriter), "7  "},
	"Dramatiq":              {"", `{"actor_name":"Shop.Order","args":[],"kwargs":` + payload + `,"message_id":"7"}`, "7  "},
	"NestJS":                {"", `{"pattern":"Shop.Order","data":` + payload + "}", "property  "},
	"a header that is data": {"message-type=Shop.Order|type=urgent|id=8", payload, "property  "},
	"a member that is data": {"message-type=Shop.Order", `{"pattern":"Shop.Order","data":"","item":"Émma","id":"8","note":"urn:message:"}`, "property  "},
	"an unknown encoding":   {"message-type=Shop.Order|content-encoding=application/json", payload, "property  "},
}

func newEnvelope(headers, body string) contracts.Envelope {
	e := contracts.Envelope{ID: "property", Headers: contracts.Headers{}, Body: []byte(body)}
	for pair := range strings.SplitSeq(headers, "|") {
		if key, value, isPair := strings.Cut(pair, "="); isPair {
			e.Headers[key] = value
		}
	}
	return e
}

func read(ctx context.Context, r *Reader, e *contracts.Envelope, msg any) error {
	if err := r.Identify(e); err != nil {
		return err
	}
	opened, err := r.Open(ctx, *e)
	if err != nil {
		return err
	}
	return r.Decode(opened, msg)
}

func TestProducersAreReadOnArrivalAndOnReplay(t *testing.T) {
	for name, c := range producerCases {
		e := newEnvelope(c.headers, c.body)
		for range 2 {
			var msg order
			require.NoError(t, read(t.Context(), newReader(), &e, &msg), name)
			identity := e.ID + " " + e.Headers[contracts.HeaderIDScope] + " " + e.Headers[contracts.HeaderCorrelationID]
			assert.Equal(t, []string{"Shop.Order", "Émma", c.identity, c.body}, []string{e.Type(), msg.Item, identity, string(e.Body)}, name)
		}
	}
}

func TestMalformedEnvelopesNameTheirCause(t *testing.T) {
	for expected, e := range map[string]contracts.Envelope{
		"both data and data_base64":   newEnvelope("", cloudEvent+`"data":{},"data_base64":"s3cret"}`),
		"not base64":                  newEnvelope("", cloudEvent+`"data_base64":"s3cret!"}`),
		"only keyword arguments":      newEnvelope("lang=py|task=Shop.Order", `[["s3cret", 2], {}, {}]`),
		"an empty body or null":       newEnvelope("", `{"messageType":["urn:message:Shop:Order"],"message":null}`),
		"content encoding gzip: gzip": newEnvelope("content-encoding=gzip", "s3cret s3cret"),
		"is encrypted":                newEnvelope("content-encoding=aes256gcm", "s3cret"),
	} {
		err := read(t.Context(), newReader(), &e, &order{})
		require.ErrorContains(t, err, expected)
		assert.NotContains(t, err.Error(), "s3cret")
	}
}

func TestAContractCanDeclareTheEnvelope(t *testing.T) {
	var whole struct {
		SpecVersion string
		Data        order
	}
	require.NoError(t, read(t.Context(), newReader(), new(newEnvelope("content-type=application/cloudevents+json", cloudEvent+`"data":`+payload+"}")), &whole))
	assert.Equal(t, "Émma", whole.Data.Item)
}

func TestDefaultTypeOutranksAnAmbiguousName(t *testing.T) {
	r := newReader()
	r.DefaultType = "Shop.Order"
	e, msg := newEnvelope("type=urgent", `{"pattern":"a","data":"b"}`), order{}
	require.NoError(t, read(t.Context(), r, &e, &msg))
	assert.Equal(t, []string{"Shop.Order", "b"}, []string{e.Type(), msg.Data})
}

func TestDotNetValuesAreReadFromWolverine(t *testing.T) {
	var msg struct {
		Date, Unspecified time.Time
		Span, Long, Java  time.Duration
	}
	const body = `{"date":"2026-11-14","unspecified":"2026-11-14T14:16:59","span":"00:01:30","long":"-2.03:00:00.5000000","java":"PT1M30S"}`
	require.NoError(t, read(t.Context(), newReader(), new(newEnvelope("wolverine-protocol-version=1.0", body)), &msg))
	assert.Equal(t, "{2026-11-14 00:00:00 +0000 UTC 2026-11-14 14:16:59 +0000 UTC 1m30s -51h0m0.5s 1m30s}", fmt.Sprint(msg))
	assert.ErrorContains(t, read(t.Context(), newReader(), new(newEnvelope("", body)), &msg), "$.Unspecified: the time has no UTC offset")
}

// FuzzRead checks that a replay gives the same identity, and that the body stays as it arrived.
func FuzzRead(f *testing.F) {
	for _, c := range producerCases {
		f.Add(c.headers, c.body, false)
	}
	f.Add("millbus-raw=id=1&ha=b", payload, true)
	f.Fuzz(func(t *testing.T, headers, body string, isMapped bool) {
		r, e := newReader(), newEnvelope(headers, body)
		if isMapped {
			r.Map = func(raw contracts.Envelope) (contracts.Envelope, error) {
				return contracts.Envelope{ID: raw.ID + "!", Headers: contracts.Headers{contracts.HeaderType: raw.Type() + "!"}, Body: []byte(payload)}, nil
			}
		}
		_ = read(t.Context(), r, &e, &struct{ Item, Data time.Duration }{})
		first := []string{e.DedupeKey(), e.Type(), body}
		_ = read(t.Context(), r, &e, &order{})
		assert.Equal(t, first, []string{e.DedupeKey(), e.Type(), string(e.Body)})
	})
}

func TestMapMayRenameAnEncryptedMessage(t *testing.T) {
	r := newReader()
	r.Transforms = transform.Chain{transform.Encryption{Keys: transform.StaticKeys{ByID: map[string][]byte{"": make([]byte, 32)}}}}
	r.Map = func(raw contracts.Envelope) (contracts.Envelope, error) {
		raw.ID, raw.Headers[contracts.HeaderType] = "2", "Shop.Order"
		return raw, nil
	}
	e, err := r.Transforms.Encode(t.Context(), contracts.Envelope{ID: "1", Headers: contracts.Headers{contracts.HeaderType: "Old"}, Body: []byte(payload)})
	require.NoError(t, err)
	require.NoError(t, r.Identify(&e))
	e, err = r.Open(t.Context(), e)
	require.NoError(t, err)
	assert.Equal(t, []string{"2", "Shop.Order", payload}, []string{e.ID, e.Type(), string(e.Body)})
}
