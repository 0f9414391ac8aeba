package deadletter

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"math"
	"strings"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/transform"
)

// Selection picks dead letters. A letter must meet every condition that is set.
type Selection struct {
	// All must be set to replay or discard without a condition.
	All bool
	IDs []string
	// Fingerprints, unless it is nil, selects at most one letter for each element. An action on the result of
	// [Queue.Fingerprints] therefore changes no letter that arrived later.
	Fingerprints []Fingerprint
	// Type is a wire name.
	Type          string
	Tenant        string
	CorrelationID string
	// Error is text to find in the error's type or message, in any letter case.
	Error string
	// Body is text to find in the body, in any letter case.
	Body string
	// RedactBody, if set, rewrites a body before it is searched, so that a search cannot reveal what it hides.
	RedactBody func(messageType string, body []byte) []byte
	// Transforms, if set, decrypt a body before it is searched. One that is only compressed needs none.
	Transforms transform.Chain
	// OnEncryptedBody, if set, is called for each body that a search skips because Transforms cannot decrypt it.
	OnEncryptedBody func()
	// Group is the ID of a [Group].
	Group string
	// OlderThan and NewerThan bound the time since the failure.
	OlderThan, NewerThan time.Duration
	// Limit stops at this many letters.
	Limit int
	// Within looks only at this many letters, from the oldest on.
	Within int
	// ConfirmCompensated lets a replay include letters whose hook has committed. Their handler would otherwise repeat
	// work that the hook has already compensated for, such as charging an order that it cancelled.
	ConfirmCompensated bool
}

// ErrNoSelection is returned by a replay or a discard whose selection has no condition and lacks All.
var ErrNoSelection = errors.New("nothing is selected: give a condition, or select all")

// ErrCompensated is in the error of a replay that left letters because it lacked [Selection.ConfirmCompensated].
var ErrCompensated = errors.New("its dead-letter hook has committed, so its replay must be confirmed")

// HasCriteria reports whether the selection has a condition, or All.
func (s Selection) HasCriteria() bool {
	return s.All || len(s.IDs) > 0 || s.Fingerprints != nil || s.Type != "" || s.Tenant != "" || s.CorrelationID != "" ||
		s.Error != "" || s.Body != "" || s.Group != "" || s.OlderThan > 0 || s.NewerThan > 0
}

// getOnlyID returns "" unless a traversal needs only the letters with one id.
func (s Selection) getOnlyID() string {
	if len(s.IDs) != 1 || s.Within > 0 {
		return ""
	}
	return s.IDs[0]
}

func orNoLimit(limit int) int {
	if limit > 0 {
		return limit
	}
	return math.MaxInt
}

// Selector applies a [Selection], with its limits, to the letters of one traversal.
type Selector struct {
	selection Selection
	ids       map[string]bool
	unmatched map[Fingerprint]int
	errorText string
	bodyText  []byte
	startTime time.Time
	// These count down to the selection's limits.
	selectableCount, scannableCount int
}

// NewSelector starts a traversal.
func NewSelector(selection Selection) *Selector {
	s := &Selector{
		selection: selection, ids: map[string]bool{}, unmatched: map[Fingerprint]int{}, startTime: time.Now(),
		errorText: strings.ToLower(selection.Error), bodyText: bytes.ToLower([]byte(selection.Body)),
		selectableCount: orNoLimit(selection.Limit), scannableCount: orNoLimit(selection.Within),
	}
	for _, id := range selection.IDs {
		s.ids[id] = true
	}
	for _, fingerprint := range selection.Fingerprints {
		s.unmatched[fingerprint]++
	}
	if selection.Fingerprints != nil {
		s.selectableCount = min(s.selectableCount, len(selection.Fingerprints))
	}
	return s
}

// IsDone reports whether a limit has been reached, so that no later letter is selected.
func (s *Selector) IsDone() bool { return s.selectableCount == 0 || s.scannableCount == 0 }

// Select reports whether the traversal's next letter is selected.
func (s *Selector) Select(l Letter) bool {
	if s.IsDone() {
		return false
	}
	s.scannableCount--
	if !s.meetsConditions(l) {
		return false
	}
	if s.selection.Fingerprints != nil {
		fingerprint := l.Fingerprint()
		if s.unmatched[fingerprint] == 0 {
			return false
		}
		s.unmatched[fingerprint]--
	}
	s.selectableCount--
	return true
}

func (s *Selector) meetsConditions(l Letter) bool {
	selection, isDated, age := &s.selection, !l.FailedAt.IsZero(), s.startTime.Sub(l.FailedAt)
	return (len(s.ids) == 0 || s.ids[l.ID]) &&
		(selection.Type == "" || l.Type() == selection.Type) &&
		(selection.Tenant == "" || l.Tenant() == selection.Tenant) &&
		(selection.CorrelationID == "" || l.Headers[contracts.HeaderCorrelationID] == selection.CorrelationID) &&
		(s.errorText == "" || strings.Contains(strings.ToLower(l.ErrorType+": "+l.Error), s.errorText)) &&
		(selection.Group == "" || l.group().ID == selection.Group) &&
		(selection.OlderThan <= 0 || isDated && age > selection.OlderThan) &&
		(selection.NewerThan <= 0 || isDated && age < selection.NewerThan) &&
		(selection.Body == "" || s.hasBodyText(l))
}

// hasBodyText also finds text that JSON has escaped, as Go does with "&" and .NET with every letter outside ASCII.
func (s *Selector) hasBodyText(l Letter) bool {
	body, isReadable := OpenBody(l.Envelope, s.selection.Transforms)
	if !isReadable {
		if s.selection.OnEncryptedBody != nil {
			s.selection.OnEncryptedBody()
		}
		return false
	}
	if s.selection.RedactBody != nil {
		body = s.selection.RedactBody(l.Type(), body)
	}
	if bytes.Contains(bytes.ToLower(body), s.bodyText) {
		return true
	}
	if !bytes.ContainsRune(body, '\\') {
		return false
	}
	for decoder := jsontext.NewDecoder(bytes.NewReader(body), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)); ; {
		token, err := decoder.ReadToken()
		if err != nil {
			return false
		}
		if token.Kind() == '"' && bytes.Contains(bytes.ToLower([]byte(token.String())), s.bodyText) {
			return true
		}
	}
}
