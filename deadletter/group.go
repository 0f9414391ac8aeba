package deadletter

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/millbus/millbus/internal/text"
)

// Group is the letters of one type whose errors differ only in numbers, ids and quoted values. Status and
// error codes separate groups.
type Group struct {
	ID        string    `json:"id"` // for [Selection.Group]
	Type      string    `json:"type"`
	ErrorType string    `json:"error_type"`
	Error     string    `json:"error"` // with "…" for what varies
	Count     int       `json:"count"`
	Latest    time.Time `json:"latest"`
}

func (l Letter) group() *Group {
	g := &Group{Type: text.Name(l.Type()), ErrorType: l.ErrorType, Error: normalizeError(text.Truncate(l.Error, maxErrorBytes))}
	g.ID = fmt.Sprintf("%.6x", sha256.Sum256(fmt.Appendf(nil, "%q%q%q", g.Type, g.ErrorType, g.Error)))
	return g
}

const maxGroupErrorBytes = 200

// normalizeError returns the first line of errorText with its variable tokens masked, and then any codes that
// are on later lines or were truncated.
func normalizeError(errorText string) string {
	var masked strings.Builder
	var codes []string
	end := 0
	for _, span := range variableTokenPattern.FindAllStringIndex(errorText, -1) {
		before, token, after := errorText[max(span[0]-32, 0):span[0]], errorText[span[0]:span[1]], errorText[span[1]:]
		masked.WriteString(errorText[end:span[0]])
		end = span[1]
		switch {
		case isCode(before, token, after):
			masked.WriteString(token)
			codes = append(codes, token)
		case token[0] == '"' && strings.HasPrefix(after, ":") && codeLabelPattern.MatchString(token+":"): // a code's JSON key
			masked.WriteString(token)
		default:
			masked.WriteString("…")
		}
	}
	masked.WriteString(errorText[end:])
	firstLine, _, _ := strings.Cut(masked.String(), "\n")
	normalized := text.Truncate(firstLine, maxGroupErrorBytes)
	for _, code := range codes {
		if !strings.Contains(normalized, code) {
			normalized += " [" + code + "]"
		}
	}
	return normalized
}

// A doubtful token counts as a code: a split group costs one more action, but a merged one discards too much.
var (
	variableTokenPattern = regexp.MustCompile(`"[^"\n]*"|\B'[^'\n]*'\B|[\w.+-]+@[\w.-]+|[\w.-]*\d[\w-]*`)

	// codeLabelPattern matches the text before any code, as in "SQLSTATE 23505", "Error 1062" and `"code": "declined"`.
	codeLabelPattern = regexp.MustCompile(`(?i)((code|status|sqlstate|errno)"?\s*[:=#(]?\s*|\berr(or)?( #?|=|":\s*))$`)
	codePattern      = regexp.MustCompile(`^(-?\w{1,10}|"[A-Za-z_.-]{1,40}"|"\w{1,10}")$`)
	// parenthesizedCodePattern matches a SQLSTATE or a SQLite result code, which drivers write with no label.
	parenthesizedCodePattern = regexp.MustCompile(`^(\d{1,4}|[0-9A-Z]{5})$`)
	vendorCodePattern        = regexp.MustCompile(`^((ORA|PLS|TNS)-\d{5}|E\d{4,5})$`)
	// httpStatusLabelPattern matches the text before an HTTP status, which unlike that before an id is no noun.
	httpStatusLabelPattern = regexp.MustCompile(`(?i)(^|[:=,>-] |[(\[=\n]|(ed|said|got|gave|sent|with|was|returns|http(/[\d.]+)?|response|gateway|server|upstream|api) )$`)
)

func isCode(before, token, after string) bool {
	isParenthesized := strings.HasSuffix(before, "(") && strings.HasPrefix(after, ")")
	return codePattern.MatchString(token) && codeLabelPattern.MatchString(before) ||
		isParenthesized && parenthesizedCodePattern.MatchString(token) ||
		vendorCodePattern.MatchString(token) ||
		isHTTPStatus(before, token, after)
}

func isHTTPStatus(before, token, after string) bool {
	status, err := strconv.Atoi(token)
	if err != nil || status < 300 || status > 599 {
		return false
	}
	// The phrase is case-sensitive, so that "order 404 not found" has no status.
	phrase := http.StatusText(status)
	return phrase != "" && strings.HasPrefix(after, " "+phrase) || httpStatusLabelPattern.MatchString(before)
}
