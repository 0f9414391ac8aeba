package deadletter_test

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
)

type declined struct{}

func (declined) Error() string         { return "card declined" }
func (declined) ExceptionType() string { return "Payments.Declined" }

func ExampleDescribe() {
	failure := deadletter.Describe(fmt.Errorf("charge order 7: %w", declined{}), strings.TrimSpace)
	fmt.Println(failure.ErrorType)
	fmt.Print(failure.Stack)
	// Output:
	// Payments.Declined
	// *fmt.wrapError: charge order 7: card declined
	//   deadletter_test.declined: card declined
}

func TestTheTypeThatSaysMostNamesAFailure(t *testing.T) {
	for expected, err := range map[string]error{
		"*fs.PathError":       errors.Join(errors.New("a"), fmt.Errorf("b: %w", &fs.PathError{Err: fs.ErrExist})),
		"*errors.errorString": fmt.Errorf("b: %w", errors.New("a")),
		"Payments.Declined":   &fs.PathError{Err: declined{}},
	} {
		assert.Equal(t, expected, deadletter.Describe(err, strings.TrimSpace).ErrorType)
	}
}

func FuzzLetterEnvelope(f *testing.F) {
	f.Add("id", "value", "error", uint16(1), uint16(1))
	f.Add("id", "x", "\x00\xff", uint16(20000), uint16(0))
	f.Add(strings.Repeat("i", 50_000), "xx", strings.Repeat("é", 9000), uint16(3), uint16(30000))
	f.Fuzz(func(t *testing.T, id, value, failure string, count, repeat uint16) {
		if int(count)*int(repeat)*len(value) > 1<<20 {
			return
		}
		original := contracts.Envelope{ID: id, Headers: contracts.Headers{contracts.HeaderType: "Type"}, Body: []byte(value)}
		for i := range count {
			original.Headers[fmt.Sprint(i)] = strings.Repeat(value, int(repeat))
		}
		sealed := deadletter.Letter{Envelope: original, Failure: deadletter.Failure{
			ErrorType: failure, Error: failure, Stack: failure, FailedAt: time.UnixMilli(7), Attempts: 2, Origin: deadletter.FormatQueueURI("rabbitmq", "a/b"),
		}}.ToEnvelope()
		require.LessOrEqual(t, sealed.Headers.WireSize(), contracts.MaxHeaderBytes)

		letter := deadletter.FromEnvelope(sealed)
		require.Equal(t, []any{"Type", "a/b", 2, int64(7), original.Body},
			[]any{letter.Type(), letter.Queue(), letter.Attempts, letter.FailedAt.UnixMilli(), letter.Body})
		require.True(t, utf8.ValidString(letter.Error) && !strings.Contains(letter.Error, "\x00"))
		require.LessOrEqual(t, len(letter.Stack), 8<<10)
		if sealed.Headers[contracts.HeaderTruncated] == "" {
			require.Equal(t, original, letter.Original())
		}
	})
}
