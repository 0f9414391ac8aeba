// Package text makes untrusted text safe to store, to log and to show.
package text

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/millbus/millbus/contracts"
)

const ellipsis = "…"

// MaxErrorBytes bounds an error's text in a log line or a reason column.
const MaxErrorBytes = 1024

// Truncate returns s as valid UTF-8 with no NUL, in at most limit bytes.
func Truncate(s string, limit int) string {
	const replacement = "\uFFFD"
	truncated := len(s) > limit
	s = strings.ReplaceAll(strings.ToValidUTF8(s[:min(len(s), limit)], replacement), "\x00", replacement)
	if !truncated && len(s) <= limit {
		return s
	}
	if limit < len(ellipsis) {
		return ""
	}
	return strings.ToValidUTF8(s[:min(len(s), limit-len(ellipsis))], "") + ellipsis
}

// Name returns an id or a name, truncated to the most that Millbus itself would write.
func Name(s string) string { return Truncate(s, contracts.MaxNameBytes) }

// FormatError returns err's text, truncated for a log line or a reason column.
func FormatError(err error) string {
	if err == nil {
		return ""
	}
	return Truncate(fmt.Sprint(err), MaxErrorBytes) // fmt survives an Error method that panics
}

// Printable escapes what a terminal would act on, or what would hide or reorder the text around it. The
// runes in keep stay as they are.
func Printable(s, keep string) string {
	var out strings.Builder
	for i, r := range s {
		switch {
		case r == utf8.RuneError && !strings.HasPrefix(s[i:], string(utf8.RuneError)):
			fmt.Fprintf(&out, `\x%02x`, s[i])
		case unicode.IsGraphic(r) || strings.ContainsRune(keep, r):
			out.WriteRune(r)
		default:
			out.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return out.String()
}

// Body returns a message's body for people: indented if it is JSON, and printable.
func Body(body []byte) string {
	var indented bytes.Buffer
	// Indenting takes the square of the nesting, so a body with very many brackets stays as it is.
	if bytes.Count(body, []byte("["))+bytes.Count(body, []byte("{")) < 2000 && json.Indent(&indented, body, "", "  ") == nil {
		body = indented.Bytes()
	}
	return Printable(string(body), "\n\t")
}
