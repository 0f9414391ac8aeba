package contracts_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
)

func ExampleFormatTime() {
	istanbul := time.FixedZone("", 3*60*60)
	fmt.Println(contracts.FormatTime(time.Date(2026, 11, 14, 17, 16, 59, 123456000, istanbul)))
	// Output: 2026-11-14 14:16:59:123456 Z
}

func TestTimesAsProducersWriteThem(t *testing.T) {
	expected := time.Date(2026, 11, 14, 14, 16, 59, 123456000, time.UTC)
	for _, text := range []string{
		"2026-11-14 14:16:59:123456 Z", "2026-11-14T14:16:59.123456Z", "2026-11-14T14:16:59.1234560+00:00",
		"2026-11-14T17:16:59.123456+03:00", "2026-11-14T17:16:59.123456+0300", "2026-11-14 06:16:59.123456-08",
		"2026-11-14 17:16:59:123456 +03:00", " 2026-11-14t14:16:59,123456z\n", "2026-11-14T14:16:59.123456",
	} {
		got, err := contracts.ParseTime(text)
		require.NoError(t, err)
		assert.Equal(t, expected, got, text)
	}
	for _, text := range []string{"", "yesterday", "14/11/2026 14:16:59 Z", "2026-13-14T14:16:59Z", strings.Repeat("9", 1<<20)} {
		_, err := contracts.ParseTime(text)
		require.ErrorContains(t, err, "neither ISO 8601")
		assert.Less(t, len(err.Error()), 200)
	}
}

func FuzzParseTime(f *testing.F) {
	f.Add("2026-11-14 14:16:59:123456 Z")
	f.Add("2026-11-14T17:16:59+03:00")
	f.Fuzz(func(t *testing.T, text string) {
		parsed, err := contracts.ParseTime(text)
		if err != nil || parsed.Year() < 0 || parsed.Year() > 9999 {
			return
		}
		again, err := contracts.ParseTime(contracts.FormatTime(parsed))
		require.NoError(t, err)
		require.Equal(t, parsed.Truncate(time.Microsecond), again)
	})
}

type amount struct{ cents int }

func (a *amount) MarshalJSON() ([]byte, error) { return fmt.Appendf(nil, "%d", a.cents), nil }

func TestAValueAndItsPointerEncodeAlike(t *testing.T) {
	for _, msg := range []any{amount{7}, &amount{7}} {
		body, _, err := contracts.Codecs{}.Encode(msg)
		require.NoError(t, err)
		assert.Equal(t, "7", string(body))
	}
}

func TestCorrelationIDFallsBackToTheCausesID(t *testing.T) {
	for expected, cause := range map[string]contracts.Cause{"order-7": {ID: "1", CorrelationID: "order-7"}, "not a GUID": {ID: "not a GUID"}} {
		e, err := contracts.Codecs{}.NewEnvelope(struct{}{}, contracts.Metadata{Cause: cause})
		require.NoError(t, err)
		assert.Equal(t, expected, e.Headers[contracts.HeaderCorrelationID])
	}
}
