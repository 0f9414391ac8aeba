package jsonbody

import (
	"encoding/json/jsontext"
	"math/big"
	"regexp"
	"strings"
)

// The patterns bound the digits and the exponent, so that big.Rat does bounded work.
var (
	numberPattern  = regexp.MustCompile(`^-?(0|[1-9]\d{0,63})(\.\d{1,64})?([eE][+-]?\d{1,3})?$`)
	integerPattern = regexp.MustCompile(`^-?\d+$`)
	// "1.000" is 1 or 1,000, depending on the sender's locale.
	thousandsPattern = regexp.MustCompile(`^-?[1-9]\d{0,2}\.000$`)
)

// float64Bits is the width of the integers that a float64 holds exactly.
const float64Bits = 53

// NormalizeNumber unquotes a number. It returns any other value unchanged, for the decoder to refuse.
func NormalizeNumber(value jsontext.Value, _ TimeZone) (jsontext.Value, error) {
	if value.Kind() != '"' {
		return value, nil
	}
	text := strings.TrimSpace(Unquote(value))
	if !strings.HasPrefix(text, "+-") {
		text = strings.TrimPrefix(text, "+")
	}
	if !numberPattern.MatchString(text) {
		return value, nil
	}
	return jsontext.Value(text), nil
}

// NormalizeInteger is [NormalizeNumber], and also rewrites an exact integer such as 2.0 or 1e3.
func NormalizeInteger(value jsontext.Value, zone TimeZone) (jsontext.Value, error) {
	number, _ := NormalizeNumber(value, zone)
	if integerPattern.Match(number) || !numberPattern.Match(number) {
		return number, nil
	}
	if value.Kind() == '"' && thousandsPattern.Match(number) {
		return nil, Errorf("expected an integer, got a string whose point may be a thousands separator")
	}
	exact, _ := new(big.Rat).SetString(string(number))
	if !exact.IsInt() || exact.Num().BitLen() > float64Bits { // the sender's float may have rounded a wider one
		return value, nil
	}
	return jsontext.Value(exact.Num().String()), nil
}

// NormalizeBool unquotes "true" and "false", in any letter case.
func NormalizeBool(value jsontext.Value, _ TimeZone) (jsontext.Value, error) {
	if text := strings.ToLower(strings.TrimSpace(Unquote(value))); text == "true" || text == "false" {
		return jsontext.Value(text), nil
	}
	return value, nil
}
