package jsonbody

import (
	"cmp"
	"encoding/json/jsontext"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var (
	// .NET's TimeSpan and TimeOnly. The groups are the sign, days, hours, minutes and seconds.
	timeSpanPattern = regexp.MustCompile(`^(-?)(?:(\d{1,8})\.)?([01]\d|2[0-3]):([0-5]\d):([0-5]\d(?:\.\d{1,9})?)$`)
	// ISO 8601 as Java writes it, without the units whose length varies.
	isoDurationPattern = regexp.MustCompile(`^PT(\d+H)?(\d+M)?(\d+(\.\d+)?S)?$`)
)

// NormalizeDuration rewrites a duration such as "1.02:03:04.5", "PT1M30S" or "1m30s" as nanoseconds.
func NormalizeDuration(value jsontext.Value, zone TimeZone) (jsontext.Value, error) {
	text := strings.TrimSpace(Unquote(value))
	if groups := timeSpanPattern.FindStringSubmatch(text); groups != nil {
		days, _ := strconv.Atoi(cmp.Or(groups[2], "0")) // eight digits fit
		text = fmt.Sprintf("%s%dh%sh%sm%ss", groups[1], 24*days, groups[3], groups[4], groups[5])
	} else if isoDurationPattern.MatchString(text) {
		text = strings.ToLower(text[len("PT"):])
	}
	duration, err := time.ParseDuration(text)
	if err != nil || value.Kind() != '"' {
		return NormalizeInteger(value, zone)
	}
	return strconv.AppendInt(nil, int64(duration), 10), nil
}
