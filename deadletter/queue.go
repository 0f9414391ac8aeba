// Package deadletter owns messages that a listener gave up on: the headers that say why, and one API to
// list, replay and discard them, whether they are in a broker's queue or in a table.
//
//	letters, err := listener.DeadLetters().List(ctx, deadletter.Selection{Limit: 20})
//	report, err := listener.DeadLetters().Replay(ctx, deadletter.Selection{IDs: []string{letters[0].ID}})
package deadletter

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/transport"
)

// Queue holds one listener's dead letters.
type Queue struct {
	backend  backend
	log      *slog.Logger
	progress func(Report)
}

// backend stores a queue's letters.
type backend interface {
	count(ctx context.Context) (int, error)
	// browse may leave out the letters that do not have onlyID, unless that is empty.
	browse(ctx context.Context, onlyID string, visit transport.Visitor) (unseen int, err error)
	// requeue returns each letter to its listener, durably, and returns a result for each.
	requeue(ctx context.Context, letters []Letter) []error
}

// Report says what a pass over a queue did.
type Report struct {
	Seen   int `json:"seen"`   // letters that were looked at
	Done   int `json:"done"`   // those that were selected, and visited, replayed or discarded
	Unseen int `json:"unseen"` // letters that were there at the start, but that another reader took first
	// Compensated counts the selected letters whose hook had committed.
	Compensated int `json:"compensated,omitempty"`
}

// WithProgress returns the same queue, whose calls report how far they are after each page.
func (q *Queue) WithProgress(report func(Report)) *Queue { return &Queue{q.backend, q.log, report} }

// Depth returns the number of dead letters.
func (q *Queue) Depth(ctx context.Context) (int, error) {
	depth, err := q.Count(ctx)
	if errors.Is(err, ErrOtherReader) {
		err = nil
	}
	return depth, err
}

// ErrOtherReader is returned with a count that leaves out the letters which another process holds.
var ErrOtherReader = errors.New("another reader has the queue, so it may have more dead letters")

// Count is [Queue.Depth], and also returns [ErrOtherReader] where that applies.
func (q *Queue) Count(ctx context.Context) (int, error) { return q.backend.count(ctx) }

// List returns the selected letters, oldest first, and at most 1,000 unless the selection has a limit.
// It removes none.
func (q *Queue) List(ctx context.Context, selection Selection) ([]Letter, error) {
	if selection.Limit == 0 {
		selection.Limit = DefaultScanLimit
	}
	var letters []Letter
	_, err := q.Each(ctx, selection, func(letter Letter) error {
		letters = append(letters, letter)
		return nil
	})
	return letters, err
}

// Each is [Queue.List] for any number of letters, in bounded memory.
func (q *Queue) Each(ctx context.Context, selection Selection, visit func(Letter) error) (Report, error) {
	return q.forEachPage(ctx, selection, "", func(letters []Letter) ([]error, error) {
		for i, letter := range letters {
			if err := visit(letter); err != nil {
				return make([]error, i), err
			}
		}
		return make([]error, len(letters)), nil
	})
}

// Fingerprints returns those of the selected letters, oldest first, and never a nil slice with a nil error. It is
// for asking a person to confirm a count before a replay or a discard.
func (q *Queue) Fingerprints(ctx context.Context, selection Selection) ([]Fingerprint, error) {
	fingerprints := []Fingerprint{}
	report, err := q.Each(ctx, selection, func(letter Letter) error {
		fingerprints = append(fingerprints, letter.Fingerprint())
		return nil
	})
	if err == nil && report.Unseen > 0 {
		err = fmt.Errorf("cannot count the selection: another reader holds %s", text.Count(report.Unseen, "dead letter"))
	}
	return fingerprints, err
}

// Replay sends the selected letters back to the listener that they came from, and to no other. Each keeps
// its id, restarts at attempt 1, and leaves this queue only once it is safely in the other. A letter that
// Wolverine wrote gets a new id, because its inbox would drop the old one as a duplicate. A letter whose hook
// has committed stays, unless the selection has ConfirmCompensated.
func (q *Queue) Replay(ctx context.Context, selection Selection) (Report, error) {
	return q.forEachPage(ctx, selection, "dead letter replayed", func(letters []Letter) ([]error, error) {
		results := make([]error, len(letters))
		var replayable []Letter
		var indexes []int
		for i, letter := range letters {
			switch {
			case letter.Original().Expired():
				results[i] = errors.New("its deliver-by time has passed, so its listener would drop it")
			case letter.HookCommitted && !selection.ConfirmCompensated:
				results[i] = ErrCompensated
			default:
				replayable, indexes = append(replayable, letter), append(indexes, i)
			}
		}
		var outage error
		for i, err := range q.backend.requeue(ctx, replayable) {
			results[indexes[i]] = err
			if transport.IsOutage(err) {
				outage = err
			}
		}
		return results, outage
	})
}

// Discard deletes the selected letters. A message that bears no sign of a failure goes only if it is selected
// by its id, in case this is a live queue.
func (q *Queue) Discard(ctx context.Context, selection Selection) (Report, error) {
	return q.forEachPage(ctx, selection, "dead letter discarded", func(letters []Letter) ([]error, error) {
		results := make([]error, len(letters))
		for i, letter := range letters {
			if len(selection.IDs) == 0 && letter.ErrorType == "" && letter.Queue() == "" && letter.Headers["x-death"] == "" {
				results[i] = errors.New("it has no failure headers, so this may not be a dead-letter queue; to discard it, select it by id")
			}
		}
		return results, nil
	})
}

var errLimitReached = errors.New("limit reached")

// forEachPage gives act the selected letters, a page at a time. With a removal to log, it removes those for
// which act has a nil result. It continues after a letter that fails, and stops if act returns an error.
func (q *Queue) forEachPage(ctx context.Context, selection Selection, removal string, act func([]Letter) ([]error, error)) (Report, error) {
	if removal != "" && !selection.HasCriteria() {
		return Report{}, ErrNoSelection
	}
	var report Report
	var failed int
	var firstFailure error
	selector := NewSelector(selection)
	unseen, err := q.backend.browse(ctx, selection.getOnlyID(), func(page []contracts.Envelope) (remove []int, err error) {
		var letters []Letter
		var indexes []int
		for i := 0; i < len(page) && !selector.IsDone(); i++ {
			report.Seen++
			if letter := FromEnvelope(page[i]); selector.Select(letter) {
				letters, indexes = append(letters, letter), append(indexes, i)
				if letter.HookCommitted {
					report.Compensated++
				}
			}
		}
		results, err := act(letters)
		for i, result := range results {
			switch {
			case result == nil && removal != "":
				q.log.InfoContext(ctx, removal, "message_id", text.Name(letters[i].ID))
				remove = append(remove, indexes[i])
				fallthrough
			case result == nil:
				report.Done++
			default:
				failed++
				if failed == 1 {
					firstFailure = fmt.Errorf("%.255q: %w", letters[i].ID, result)
				}
			}
		}
		if q.progress != nil {
			q.progress(report)
		}
		if err == nil && selector.IsDone() {
			err = errLimitReached
		}
		return remove, err
	})
	report.Unseen = unseen
	if errors.Is(err, errLimitReached) {
		err = nil
	}
	if err == nil && failed > 0 {
		err = fmt.Errorf("%d dead letters stay where they were; the first is %w", failed, firstFailure)
	}
	return report, err
}
