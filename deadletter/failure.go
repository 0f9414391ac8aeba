package deadletter

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/errtree"
	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/text"
)

// Describe fills in the error's part of a failure. Each text passes redact before it is truncated. An error chooses
// its own ErrorType with the method ExceptionType() string.
func Describe(err error, redact func(string) string) Failure {
	// fmt survives an Error method that panics, as that of a nil pointer does.
	failure := Failure{Error: redact(fmt.Sprint(err)), ErrorType: errtree.GetTypeName(err)}
	var chain strings.Builder
	_ = executor.CallWithRecover(func() error {
		for depth, link := range errtree.All(err) {
			fmt.Fprintf(&chain, "%*s%T: %s\n", 2*depth, "", link, text.Truncate(redact(fmt.Sprint(link)), 512))
			if chain.Len() >= maxStackBytes {
				break
			}
		}
		if panicked, ok := errors.AsType[*handler.PanicError](err); ok {
			failure.Stack = redact(panicked.Stack)
		}
		return nil
	})
	failure.Stack = cmp.Or(failure.Stack, chain.String())
	return failure
}
