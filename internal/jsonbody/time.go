package jsonbody

import (
	"cmp"
	"encoding/json/jsontext"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var (
	// Year-first times. The groups are year, month, day, hour, minute, second, fraction and offset. A zone's
	// name may follow the offset, as Java and Go write it.
	extendedTimePattern = regexp.MustCompile(`^(\d{4})[-/](\d\d)[-/](\d\d)(?:[T ](\d\d?):(\d\d)(?::(\d\d)(?:[.,:](\d+))?)?` + offsetPattern + `)?$`)
	basicTimePattern    = regexp.MustCompile(`^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)(?:[.,](\d+))?` + offsetPattern + `$`)
	// .NET's DataContractJsonSerializer writes Unix milliseconds, and an offset that does not change them.
	dotNetTimePattern = regexp.MustCompile(`^/DATE\((-?\d{1,15})(?:[+-]\d{4})?\)/$`)
	mailTimeLayouts   = []string{"Mon, 2 Jan 2006 15:04:05 GMT", "Mon, 2 Jan 2006 15:04:05 -0700"}

	errTimeFormat = Errorf("expected a time such as 2006-01-02T15:04:05Z, got another format or a date that does not exist")
)

const offsetPattern = `(?: ?(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)(?:\[[\w/+-]+\]| [A-Z]{3,5})?)?`

// NormalizeTime rewrites a time as RFC 3339.
func NormalizeTime(value jsontext.Value, zone TimeZone) (jsontext.Value, error) {
	if value.Kind() != '"' {
		return nil, Errorf("expected a time as a string such as 2006-01-02T15:04:05Z")
	}
	text := Unquote(value)
	if _, err := time.Parse(time.RFC3339, text); err == nil {
		return Quote(strings.Replace(text, ",", ".", 1)), nil
	}
	parsed, err := ParseTime(text, zone)
	if err != nil {
		return nil, err
	}
	if _, offset := parsed.Zone(); offset%60 != 0 { // RFC 3339 has no seconds in an offset
		parsed = parsed.UTC()
	}
	return Quote(parsed.Format(time.RFC3339Nano)), nil
}

// ParseTime reads the spellings of a time that identify one instant. Its error does not quote text.
func ParseTime(text string, zone TimeZone) (time.Time, error) {
	text = strings.ToUpper(strings.TrimSpace(text))
	for _, pattern := range []*regexp.Regexp{extendedTimePattern, basicTimePattern} {
		if groups := pattern.FindStringSubmatch(text); groups != nil {
			return parseTimeGroups(groups[1:], zone)
		}
	}
	if groups := dotNetTimePattern.FindStringSubmatch(text); groups != nil {
		milliseconds, _ := strconv.ParseInt(groups[1], 10, 64) // 15 digits fit
		return time.UnixMilli(milliseconds).UTC(), nil
	}
	for _, layout := range mailTimeLayouts {
		if parsed, err := time.Parse(layout, text); err == nil {
			return parsed, nil
		}
	}
	return time.Time{}, errTimeFormat
}

func parseTimeGroups(groups []string, zone TimeZone) (time.Time, error) {
	const layout = "2006-01-02T15:04:05"
	wallClock := strings.Join(groups[:3], "-") + "T" + cmp.Or(groups[3], "00") + ":" + cmp.Or(groups[4], "00") + ":" +
		cmp.Or(groups[5], "00") + "." + cmp.Or(groups[6], "0")
	offset := strings.ReplaceAll(groups[7], ":", "")
	switch {
	case !strings.ContainsAny(offset, "+-"):
		offset = "Z"
	case len(offset) == len("+01"):
		offset += "00"
	}
	parsed, err := time.Parse(layout+"Z0700", wallClock+offset)
	switch {
	case err != nil:
		return time.Time{}, errTimeFormat
	case groups[7] != "", parsed.IsZero(): // .NET writes an unset DateTime without an offset
		return parsed, nil
	case zone.Location == nil && groups[3] == "": // a date, such as .NET's DateOnly
		return parsed, nil
	case zone.Location == nil:
		return time.Time{}, Errorf("the time has no UTC offset; send one, or give the sender's zone with %s", zone.Setting)
	}
	return resolveWallClock(parsed, zone.Location)
}

// resolveWallClock returns the one instant at which clocks in location show wallClock, which is given as UTC.
func resolveWallClock(wallClock time.Time, location *time.Location) (time.Time, error) {
	var resolved time.Time
	for _, shift := range []time.Duration{-24 * time.Hour, 24 * time.Hour} { // the offsets around a transition
		_, offset := wallClock.Add(shift).In(location).Zone()
		candidate := wallClock.Add(-time.Duration(offset) * time.Second).In(location)
		if _, actualOffset := candidate.Zone(); actualOffset != offset {
			continue
		}
		if !resolved.IsZero() && !resolved.Equal(candidate) {
			return time.Time{}, Errorf("the time has no UTC offset, and occurs twice in zone %s", location)
		}
		resolved = candidate
	}
	if resolved.IsZero() {
		return time.Time{}, Errorf("the time has no UTC offset, and does not occur in zone %s", location)
	}
	return resolved, nil
}
