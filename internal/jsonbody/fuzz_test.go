package jsonbody

import (
	"encoding/json/jsontext"
	"math/big"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func FuzzNormalizeTime(f *testing.F) {
	for _, text := range []string{
		"2026-03-04 10:30:00:123 +01", "20260304T103000Z", "/Date(1772620200000+0100)/", "Wed, 4 Mar 2026 10:30:00 GMT",
		"2026-03-04T10:30+01:00[Europe/Paris]", "2026/03/04", "2026-03-04T10:30:00,5Z",
	} {
		f.Add(text)
	}
	zone := TimeZone{Location: time.FixedZone("", 561)}
	f.Fuzz(func(t *testing.T, text string) {
		expected, err := ParseTime(text, zone)
		if year := expected.UTC().Year(); err != nil || year < 1 || year > 9998 {
			return
		}
		normalized, err := NormalizeTime(Quote(text), zone)
		require.NoError(t, err)
		actual, err := time.Parse(time.RFC3339, Unquote(normalized))
		if err == nil { // the decoder refuses an offset of over 24 hours
			require.True(t, expected.Equal(actual), "%s gives %s", text, normalized)
		}
	})
}

func FuzzNormalizeInteger(f *testing.F) {
	for _, text := range []string{"2", " +2.0", "-1e3", "1.000", "25e-1", "9007199254740993", "-0.0"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		normalized, err := NormalizeInteger(Quote(strings.ToValidUTF8(text, "?")), TimeZone{})
		if err != nil || normalized.Kind() != jsontext.KindNumber {
			return
		}
		require.True(t, normalized.IsValid())
		expected, ok := new(big.Rat).SetString(strings.TrimSpace(text))
		require.True(t, ok)
		actual, _ := new(big.Rat).SetString(string(normalized))
		require.Zero(t, expected.Cmp(actual))
	})
}
