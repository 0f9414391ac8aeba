package jsonbody

import (
	"bytes"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/htmlindex"
)

var byteOrderMarks = []struct{ prefix, charset string }{
	{"\xEF\xBB\xBF", "utf-8"}, {"\xFF\xFE", "utf-16le"}, {"\xFE\xFF", "utf-16be"},
}

// ConvertToUTF8 returns body in UTF-8, without a byte-order mark. A byte-order mark overrides charset, which
// is a WHATWG label or "". A body that is already UTF-8 is not validated here, since the JSON decoder does that.
func ConvertToUTF8(body []byte, charset string) ([]byte, error) {
	for _, mark := range byteOrderMarks {
		if rest, ok := bytes.CutPrefix(body, []byte(mark.prefix)); ok {
			body, charset = rest, mark.charset
			break
		}
	}
	switch strings.ToLower(charset) {
	case "", "utf-8", "utf8", "us-ascii", "ascii": // WHATWG would read ASCII as windows-1252
		return body, nil
	}
	encoding, err := htmlindex.Get(charset)
	if err != nil {
		return nil, Errorf("charset %.40q is not supported", charset)
	}
	converted, err := encoding.NewDecoder().Bytes(body)
	if err == nil && !bytes.ContainsRune(converted, utf8.RuneError) {
		return converted, nil
	}
	// Decoders replace invalid bytes with U+FFFD. One that the sender wrote encodes to the same bytes.
	encoded, err := encoding.NewEncoder().Bytes(converted)
	if err != nil || !bytes.Equal(encoded, body) {
		return nil, Errorf("the body has bytes that are invalid in charset %.40q", charset)
	}
	return converted, nil
}
