package deadletter

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/text"
)

// DefaultScanLimit is how many letters a list returns by default.
const DefaultScanLimit = 1000

const (
	surveyPageSize = 100
	maxGroupCount  = 10_000
)

// Survey sums up the letters of a queue.
type Survey struct {
	Depth    int // letters in the queue
	Seen     int // how many of them it covers
	Unseen   int // how many of them another reader held
	Selected int
	// HasOtherReader is set if Depth may leave out letters; see [ErrOtherReader].
	HasOtherReader bool
	// Groups are those of the selected letters, the largest first. Ungrouped counts the letters beyond 10,000 groups.
	Groups    []*Group
	Ungrouped int
	// Letters is a page of up to 100 selected letters, the newest first. Older counts those before it.
	Letters []Preview
	Older   int
}

// Preview is a letter with no body, no stack and no header but its type and its tenant.
type Preview struct {
	Letter
	Fingerprint Fingerprint // of the whole letter
}

func newPreview(letter Letter) Preview {
	preview := Preview{letter, letter.Fingerprint()}
	preview.Headers = contracts.Headers{contracts.HeaderType: text.Name(letter.Type()), contracts.HeaderTenantID: text.Name(letter.Tenant())}
	preview.Body, preview.Stack = nil, ""
	return preview
}

// Survey groups the selected letters, in bounded memory, and lists the newest.
func (q *Queue) Survey(ctx context.Context, selection Selection) (Survey, error) {
	return q.SurveyOlder(ctx, selection, 0)
}

// SurveyOlder is [Queue.Survey] for the page that follows one whose Older was olderCount. If letters have left
// meanwhile it may repeat some, but it skips none.
func (q *Queue) SurveyOlder(ctx context.Context, selection Selection, olderCount int) (Survey, error) {
	return q.survey(ctx, selection, olderCount, func(Survey) {})
}

// SurveyOldest is [Queue.Survey] for a selection with Within. It calls onLimit as soon as it has read that many letters,
// since a quorum queue must then still be rotated to its end.
func (q *Queue) SurveyOldest(ctx context.Context, selection Selection, onLimit func(Survey)) (Survey, error) {
	return q.survey(ctx, selection, 0, onLimit)
}

func (q *Queue) survey(ctx context.Context, selection Selection, olderCount int, onLimit func(Survey)) (survey Survey, err error) {
	survey.Depth, err = q.Count(ctx)
	if survey.HasOtherReader = errors.Is(err, ErrOtherReader); err != nil && !survey.HasOtherReader {
		return survey, err
	}
	groups := map[string]*Group{}
	report, err := q.WithProgress(func(report Report) {
		if q.progress != nil {
			q.progress(report)
		}
		if report.Seen == selection.Within {
			onLimit(survey.finish(report))
		}
	}).Each(ctx, selection, func(letter Letter) error {
		survey.addToGroup(groups, letter)
		if survey.Selected++; survey.Selected <= orNoLimit(olderCount) {
			survey.Letters = append(survey.Letters, newPreview(letter))
		}
		if len(survey.Letters) > surveyPageSize {
			survey.Letters, survey.Older = survey.Letters[1:], survey.Older+1
		}
		return nil
	})
	return survey.finish(report), err
}

// finish returns a sorted copy.
func (s *Survey) finish(report Report) Survey {
	sorted := *s
	sorted.Seen, sorted.Unseen = report.Seen, report.Unseen
	sorted.Letters, sorted.Groups = slices.Clone(s.Letters), slices.Clone(s.Groups)
	slices.Reverse(sorted.Letters)
	slices.SortStableFunc(sorted.Groups, func(a, b *Group) int { return b.Count - a.Count })
	return sorted
}

func (s *Survey) addToGroup(groups map[string]*Group, letter Letter) {
	g := letter.group()
	g = cmp.Or(groups[g.ID], g)
	if g.Count == 0 {
		if len(groups) == maxGroupCount {
			s.Ungrouped++
			return
		}
		groups[g.ID], s.Groups = g, append(s.Groups, g)
	}
	g.Count++
	if letter.FailedAt.After(g.Latest) {
		g.Latest = letter.FailedAt
	}
}
