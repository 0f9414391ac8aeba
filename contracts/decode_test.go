package contracts_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/apipb"
	"google.golang.org/protobuf/types/known/timestamppb"
	"google.golang.org/protobuf/types/known/typepb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/contracts/protobuf"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/foreign"
)

type order struct {
	ID         string            `json:"id"`
	TotalCents int64             `json:"totalCents"`
	Weight     float64           `json:"weight"`
	Paid       bool              `json:"paid"`
	Serial     uint64            `json:"serial,string"`
	PlacedAt   time.Time         `json:"placedAt"`
	Timeout    time.Duration     `json:"timeout"`
	Parent     *order            `json:"parent"`
	Lines      []order           `json:"lines"`
	Stock      map[string]*int8  `json:"stock"`
	ByNumber   map[int]time.Time `json:"byNumber"`
	Card       *card             `json:"card"`
	Extra      any               `json:"extra"`
}

var errKeyService = errors.New("key service timed out")

type card struct{}

func (*card) UnmarshalJSON(data []byte) error {
	switch {
	case strings.Contains(string(data), "panic"):
		panic(string(data))
	case strings.Contains(string(data), "transient"):
		return contracts.Retryable(errKeyService)
	case strings.Contains(string(data), "explained"):
		return contracts.BadBody("the checksum is wrong")
	}
	return fmt.Errorf("invalid card %s", data)
}

// stubCodec supports every type. It returns err, or else sets an order's ID to its content type.
type stubCodec struct {
	contracts.JSON
	contentType string
	err         error
}

func (c stubCodec) ContentType() string { return c.contentType }

func (c stubCodec) Decode(_ []byte, msg any) error {
	msg.(*order).ID = c.contentType
	return c.err
}

func decodeBody[T any](contentType, body string, codecs ...contracts.Codec) (T, error) {
	f := executor.NewInvoker(func(context.Context, any, []T) error { return nil })
	msg, _, err := f.Decode(context.Background(), &foreign.Reader{Codecs: codecs}, contracts.Envelope{Headers: contracts.Headers{contracts.HeaderContentType: contentType}, Body: []byte(body)})
	typed, _ := msg.(T)
	return typed, err
}

// assertBadBody also checks that nothing in the dead letter has the value "s3cret" or "4111".
func assertBadBody(t *testing.T, err error, expected string) {
	t.Helper()
	if !assert.ErrorContains(t, err, expected) {
		return
	}
	failure := deadletter.Describe(err, func(text string) string { return text })
	assert.Equal(t, "millbus.BadBody", failure.ErrorType)
	assert.NotRegexp(t, `s3cret|\b4111`, failure.Error+failure.Stack)
}

func TestBodyOfAnotherTypeIsRefused(t *testing.T) {
	const cloudEvent = `{"specversion":"1.0","id":"s3cret","source":"/a","type":"b","data":{"id":"7"}}`
	const massTransit = `{"id":"s3cret","messageType":["urn:message:Shop:Order"],"message":{"id":"7"}}`
	for _, c := range []struct{ contentType, body, expected string }{
		{"", `{"s3cret":1}`, "none of the contract's fields"},
		{"", `{"a":1,"a":2}`, "none of the contract's fields"},
		{"application/json", cloudEvent, "CloudEvents envelope"},
		{"application/json", massTransit, "MassTransit envelope"},
		{"application/cloudevents+json; charset=utf-8", cloudEvent, "application/cloudevents+json"},
		{"application/vnd.masstransit+json", massTransit, "application/vnd.masstransit+json"},
		{"application/jose+json", `{"id":"7"}`, "application/jose+json"},
		{"application/xml", `{"id":"7"}`, "application/xml"},
	} {
		_, err := decodeBody[order](c.contentType, c.body)
		assertBadBody(t, err, c.expected)
		_, err = decodeBody[*apipb.Method](strings.Replace(c.contentType, "+json", "+json+protobuf", 1), c.body, protobuf.Codecs()...)
		assertBadBody(t, err, c.expected)
	}
	_, err := decodeBody[*apipb.Method]("application/x-protobuf", "\x08\x01", protobuf.Codecs()...)
	assertBadBody(t, err, "field name: expected string")
	_, err = decodeBody[amount]("", `{"cents":1}`)
	assertBadBody(t, err, "no exported fields")

	for _, body := range []string{`{}`, `{"new":1,"id":null}`, `{"total_cents":0}`, `{"id":"specversion","data":1}`} {
		_, err := decodeBody[order]("", body)
		assert.NoError(t, err, body)
	}
	_, err = decodeBody[struct{}]("", cloudEvent)
	assert.NoError(t, err)
	declared, err := decodeBody[struct{ Data order }]("", cloudEvent)
	require.NoError(t, err)
	assert.Equal(t, "7", declared.Data.ID)
}

func TestContentTypeSelectsCodec(t *testing.T) {
	jose := stubCodec{contentType: "application/jose+json"}
	for _, contentType := range []string{"", "text/plain", "application/octet-stream", "Application/JSON; charset=\"UTF-8\"", "text/json", "application/json;"} {
		for _, codecs := range []contracts.Codecs{nil, {jose}} {
			actual, err := decodeBody[order](contentType, `{"id":"7"}`, codecs...)
			require.NoError(t, err)
			assert.Equal(t, "7", actual.ID, contentType)
		}
	}
	for contentType, expected := range map[string]string{
		"application/jose+json": "application/jose+json", "application/vnd.msgpack": "application/x-msgpack", "": "application/jose+json",
	} {
		actual, err := decodeBody[order](contentType, "\x81", jose, stubCodec{contentType: "application/x-msgpack"})
		require.NoError(t, err)
		assert.Equal(t, expected, actual.ID)
	}
}

func TestCharsets(t *testing.T) {
	encodeUTF16 := func(endianness unicode.Endianness, bom unicode.BOMPolicy, text string) string {
		encoded, err := unicode.UTF16(endianness, bom).NewEncoder().String(`{"name":"` + text + `"}`)
		require.NoError(t, err)
		return encoded
	}
	type named struct{ Name string }
	for _, c := range []struct{ contentType, body, expected string }{
		{"application/json; charset=ISO-8859-1", "{\"name\":\"Caf\xe9\"}", "Café"},
		{"text/plain;Charset=\"windows-1252\"", "{\"name\":\"\x805\"}", "€5"},
		{"application/json; charset=Shift_JIS", "{\"name\":\"\x95\x5c\"}", "表"},
		{"application/json; charset=ISO-8859-1", "\uFEFF{\"name\":\"Café\"}", "Café"},
		{"application/json; charset=us-ascii", `{"name":"Café"}`, "Café"},
		{"", encodeUTF16(unicode.LittleEndian, unicode.UseBOM, "Café 😀"), "Café 😀"},
		{"application/json; charset=utf-16", encodeUTF16(unicode.BigEndian, unicode.UseBOM, "\uFFFD"), "\uFFFD"},
		{"application/json; charset=utf-16be", encodeUTF16(unicode.BigEndian, unicode.IgnoreBOM, "Café"), "Café"},
	} {
		actual, err := decodeBody[named](c.contentType, c.body)
		assert.NoError(t, err, c.contentType)
		assert.Equal(t, c.expected, actual.Name)
		method, err := decodeBody[*apipb.Method](c.contentType, c.body, protobuf.Codecs()...)
		assert.NoError(t, err, c.contentType)
		assert.Equal(t, c.expected, method.GetName())
	}
	for _, c := range []struct{ contentType, body, expected string }{
		{"application/json", "{\"name\":\"s3cret\xe9\"}", "field $.Name: invalid UTF-8"},
		{"application/json", `{"name":"s3cret\ud83d"}`, "field $.Name"},
		{"application/json; charset=Shift_JIS", "{\"name\":\"\x81\"}", "invalid in charset"},
		{"", strings.Replace(encodeUTF16(unicode.BigEndian, unicode.UseBOM, "x"), "\x00x", "\xd8\x00", 1), "invalid in charset"},
		{"application/json; charset=utf-7", `{}`, `charset "utf-7" is not supported`},
	} {
		_, err := decodeBody[named](c.contentType, c.body)
		assertBadBody(t, err, c.expected)
	}
}

var equivalentBodies = map[string][]string{
	`{"totalCents":2}`: {
		`{"total_cents":2}`, `{"Total-Cents":2}`, `{"TOTAL_CENTS":"2"}`, `{"totalCents":" +2 "}`, `{"totalCents":2.000}`,
		`{"totalCents":"0.2e1"}`, `{"totalCents":2,"total_cents":3}`, `{"total_cents":{},"TotalCents":2}`, `{"totalCents":1,"totalCents":2}`,
	},
	`{"id":"a","timeout":5}`:                    {`{"id":"a","_id":"b","timeout":"5"}`},
	`{"totalCents":9007199254740993}`:           {`{"totalCents":"9007199254740993"}`},
	`{"weight":1.5,"paid":true}`:                {`{"weight":"1.5","paid":"True"}`},
	`{"serial":"18446744073709551615"}`:         {`{"serial":18446744073709551615}`},
	`{"placedAt":"0001-01-01T00:00:00Z"}`:       {`{"placedAt":"0001-01-01T00:00:00"}`, `{"placedAt":"0001-01-01T00:00:00.0000000"}`},
	`{"placedAt":"2026-03-04T10:30:00.12345Z"}`: {`{"placedAt":"2026-03-04 10:30:00:123450 Z"}`},
	`{"placedAt":"2026-03-04T10:30:00Z"}`: {
		`{"placedAt":"2026-03-04 10:30:00+00:00"}`, `{"placedAt":"2026-03-04 10:30:00 UTC"}`, `{"placedAt":"2026-03-04t10:30z"}`,
		`{"placedAt":"20260304T103000Z"}`, `{"placedAt":"Wed, 04 Mar 2026 10:30:00 GMT"}`, `{"placedAt":"\/Date(1772620200000+0100)\/"}`,
	},
	`{"placedAt":"2026-03-04T10:30:00+01:00"}`: {
		`{"placedAt":"2026-03-04T10:30:00+0100"}`, `{"placedAt":"2026-03-04 10:30:00+01"}`,
		`{"placedAt":"2026-03-04T10:30+01:00[Europe/Paris]"}`, `{"placedAt":"2026-03-04 10:30:00 +0100 CET"}`,
	},
	`{"parent":{"lines":[{},{"totalCents":2,"stock":{"a_b":1,"c":null},"byNumber":{"1":"2026-03-04T10:30:00Z"}}]},"extra":{"a_b":"2"}}`: {
		`{"Parent":{"lines":[{},{"total_cents":"2","stock":{"a_b":"1","c":null},"by_number":{"1":"2026-03-04 10:30Z"}}]},"extra":{"a_b":"2"}}`,
	},
}

func TestEquivalentSpellingsDecodeAlike(t *testing.T) {
	for canonical, bodies := range equivalentBodies {
		var expected order
		require.NoError(t, json.Unmarshal([]byte(canonical), &expected))
		for _, body := range append(bodies, canonical) {
			actual, err := decodeBody[order]("application/json", body)
			assert.NoError(t, err, body)
			assert.Equal(t, encodeBody(t, expected), encodeBody(t, actual), body)
		}
	}
}

func encodeBody(t *testing.T, msg any) string {
	body, _, err := contracts.Codecs{}.Encode(msg)
	require.NoError(t, err)
	return string(body)
}

func TestProtobufJSONSpellings(t *testing.T) {
	expected := &apipb.Api{Name: "a", Syntax: typepb.Syntax_SYNTAX_PROTO3, Methods: []*apipb.Method{{RequestTypeUrl: "b", RequestStreaming: true}}}
	for _, body := range []string{
		`{"Name":"a","Syntax":"Proto3","Methods":[{"RequestTypeUrl":"b","RequestStreaming":"true"}],"New":1}`,
		`{"name":"a","NAME":"z","syntax":"1","methods":[{"request_type_url":"b","REQUEST_STREAMING":true}]}`,
	} {
		actual, err := decodeBody[*apipb.Api]("application/json", body, protobuf.Codecs()...)
		assert.NoError(t, err)
		assert.True(t, proto.Equal(expected, actual), "%s gives %v", body, actual)
	}
	timestamp, err := decodeBody[*timestamppb.Timestamp]("application/json", `"2026-03-04 11:30:00+01"`, protobuf.Codecs()...)
	assert.NoError(t, err)
	assert.EqualValues(t, 1772620200, timestamp.GetSeconds())

	_, err = decodeBody[*timestamppb.Timestamp]("application/json", `"2026-03-04 11:30:00"`, protobuf.Codecs()...)
	assertBadBody(t, err, "protobuf.CodecsWithTimeZone")
	_, err = decodeBody[*wrapperspb.Int32Value]("application/json", `"s3cret"`, protobuf.Codecs()...)
	assertBadBody(t, err, "expected google.protobuf.Int32Value")
	for body, expectedErr := range map[string]string{
		`{"methods":[{},{"RequestStreaming":"s3cret"}]}`: "field $.methods[1].requestStreaming: expected bool",
		`{"name":4111}`:    "field $.name: expected string",
		`{"name":s3cret}`:  "field $.name: invalid JSON",
		`{"methods":4111}`: "field $.methods: expected repeated google.protobuf.Method",
		`{"options":[{"value":{"@type":"s3cret"}}]}`: "field $.options[0].value: expected google.protobuf.Any",
	} {
		_, err := decodeBody[*apipb.Api]("application/json", body, protobuf.Codecs()...)
		assertBadBody(t, err, expectedErr)
	}
}

var invalidBodies = map[string]string{
	`{"placedAt":"2026-03-04T10:30:00.1234567"}`: "field $.placedAt: the time has no UTC offset; send one, or give the sender's zone with contracts.JSON{TimeZone",
	`{"placedAt":"03/04/4111 10:30:00Z"}`:        "field $.placedAt: expected a time",
	`{"placedAt":"4111-02-30 10:30:00Z"}`:        "field $.placedAt: expected a time",
	`{"placedAt":"4111-03-04 10:30:00 CST"}`:     "field $.placedAt: expected a time",
	`{"placedAt":4111}`:                          "field $.placedAt: expected a time",
	`{"lines":[{},{"totalCents":4111.5}]}`:       "field $.lines[1].totalCents: expected int64, got a number",
	`{"totalCents":"1,000"}`:                     "field $.totalCents: expected int64",
	`{"totalCents":"1.000"}`:                     "thousands separator",
	`{"totalCents":"010"}`:                       "field $.totalCents",
	`{"totalCents":""}`:                          "field $.totalCents",
	`{"totalCents":1.2345678901234568e18}`:       "field $.totalCents",
	`{"total_cents":1,"total-cents":2}`:          "several members match",
	`{"weight":"NaN"}`:                           "field $.weight: expected float64",
	`{"serial":"s3cret"}`:                        "field $.serial: expected uint64",
	`{"id":4111}`:                                "field $.id: expected string",
	`{"stock":{"s3cret":4111}}`:                  "field $.stock[*]: expected int8",
	`{"stock":{"s3cret":s3cret}}`:                "field $.stock[*]: invalid JSON at byte offset",
	`{"lines":{"4111":s3cret}}`:                  "field $.lines[*]: invalid JSON",
	`{"byNumber":{"s3cret":null}}`:               "field $.byNumber: expected map[int]time.Time, got a key",
	`{"parent":{"card":"s3cret"}}`:               "field $.parent.card: expected contracts_test.card",
	`{"card":"s3cret explained"}`:                "field $.card: the checksum is wrong",
	`{"card":"s3cret panic"}`:                    "panic: a value of type string",
	`{"parent":["s3cret"]}`:                      "field $.parent: expected contracts_test.order, got an array",
	`"s3cret"`:                                   "expected contracts_test.order, got a string",
	`{"id":"a"} s3cret`:                          "invalid JSON at byte offset 10",
}

func TestDecodeErrorNamesFieldAndNoValue(t *testing.T) {
	for body, expected := range invalidBodies {
		_, err := decodeBody[order]("", body)
		assertBadBody(t, err, expected)
	}
	_, err := decodeBody[order]("", strings.Repeat(`{"parent":`, 9000)+"1"+strings.Repeat("}", 9000))
	assert.Less(t, len(err.Error()), 500)

	cause := errors.New("s3cret")
	_, err = decodeBody[order]("a/b", "", stubCodec{contentType: "a/b", err: cause})
	assertBadBody(t, err, "the codec returned a *errors.errorString")
	assert.ErrorIs(t, err, cause)
}

func TestTimeZoneSetting(t *testing.T) {
	paris, err := time.LoadLocation("Europe/Paris")
	require.NoError(t, err)
	codec := contracts.JSON{TimeZone: paris}
	for text, expected := range map[string]string{
		"2026-03-04T10:30:00.1234567": "2026-03-04T10:30:00.1234567+01:00", "2026-03-29 03:00": "2026-03-29T03:00:00+02:00",
		"2026-07-01": "2026-07-01T00:00:00+02:00", "0001-01-01T00:00:00": "0001-01-01T00:00:00Z",
	} {
		actual, err := decodeBody[order]("", `{"placedAt":"`+text+`"}`, codec)
		assert.NoError(t, err)
		assert.Equal(t, expected, actual.PlacedAt.Format(time.RFC3339Nano))
	}
	for text, expected := range map[string]string{"2026-03-29T02:30:00": "does not occur", "2026-10-25T02:30:00": "occurs twice"} {
		_, err := decodeBody[order]("", `{"placedAt":"`+text+`"}`, codec)
		assertBadBody(t, err, expected)
	}
}

func TestRetryableDecodeError(t *testing.T) {
	_, codecErr := decodeBody[order]("a/b", "", stubCodec{contentType: "a/b", err: contracts.Retryable(errKeyService)})
	_, methodErr := decodeBody[order]("", `{"card":"transient"}`)
	_, normalizedErr := decodeBody[order]("", `{"totalCents":"2","card":"transient"}`)
	for _, err := range []error{codecErr, methodErr, normalizedErr} {
		assert.ErrorIs(t, err, errKeyService)
		assert.ErrorContains(t, err, errKeyService.Error())
		assert.NotErrorAs(t, err, new(*executor.UndeliverableError))
	}
}

func TestDecodeKeepsDefaults(t *testing.T) {
	actual := order{ID: "default"}
	require.NoError(t, contracts.JSON{}.Decode([]byte(`{"total_cents":"2"}`), &actual))
	assert.Equal(t, order{ID: "default", TotalCents: 2}, actual)
}

// FuzzDecode checks that decoding does not panic, and that the single pass and the normalizing path agree.
func FuzzDecode(f *testing.F) {
	for _, bodies := range equivalentBodies {
		for _, body := range bodies {
			f.Add("application/json", body)
		}
	}
	for body := range invalidBodies {
		f.Add("text/plain; charset=latin1", body)
	}
	f.Add("application/json", `{"Name":"a","Syntax":"Proto3","Methods":[{"RequestStreaming":"true"}]}`)
	f.Fuzz(func(t *testing.T, contentType, body string) {
		if strings.Contains(strings.ToLower(strings.ReplaceAll(body, "\x00", "")), "panic") {
			return
		}
		_ = protobuf.Codecs().Decode([]byte(body), contentType, &apipb.Api{})
		type contract struct {
			order
			Prefilled bool `json:"-"` // a non-zero target skips the single pass
		}
		codecs := contracts.Codecs{contracts.JSON{TimeZone: time.UTC}}
		singlePass, normalized := contract{}, contract{Prefilled: true}
		singlePassErr := codecs.Decode([]byte(body), contentType, &singlePass)
		normalizedErr := codecs.Decode([]byte(body), contentType, &normalized)
		require.Equal(t, singlePassErr == nil, normalizedErr == nil, "%v, %v", singlePassErr, normalizedErr)
		if singlePassErr == nil {
			require.Equal(t, singlePass.order, normalized.order)
		}
	})
}

// The normalizing path makes dozens of allocations.
func TestCanonicalJSONIsDecodedOnce(t *testing.T) {
	body := []byte(`{"id":"a7","total_cents":2,"placedAt":"2026-03-04T10:30:00Z","lines":[{"id":"b8","weight":1.5}],"serial":"3","new":{"a":1}}`)
	countAllocations := func(decode func([]byte, any) error) float64 {
		return testing.AllocsPerRun(100, func() { require.NoError(t, decode(body, new(order))) })
	}
	baseline := countAllocations(json.Unmarshal)
	actual := countAllocations(func(body []byte, msg any) error { return contracts.Codecs{}.Decode(body, "application/json", msg) })
	t.Logf("allocations: %v, and %v in encoding/json", actual, baseline)
	assert.Less(t, actual, 2*baseline+5) // under the race detector, sync.Pool drops items at random
}
