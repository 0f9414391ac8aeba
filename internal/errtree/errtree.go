// Package errtree walks an error and the errors that it wraps.
package errtree

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"
)

// All yields err and each error that it wraps, outermost first, with its depth.
func All(err error) iter.Seq2[int, error] {
	return func(yield func(int, error) bool) { walk(err, 0, yield) }
}

func walk(err error, depth int, yield func(int, error) bool) bool {
	if err == nil {
		return true
	}
	if !yield(depth, err) {
		return false
	}
	wrapped := []error{errors.Unwrap(err)}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		wrapped = joined.Unwrap()
	}
	return !slices.ContainsFunc(wrapped, func(inner error) bool { return !walk(inner, depth+1, yield) })
}

// wrapperTypes say nothing about a failure.
var wrapperTypes = []string{
	"*fmt.wrapError", "*fmt.wrapErrors", "*errors.joinError", "*errors.errorString",
	"*errors.withStack", "*errors.withMessage", "*errors.fundamental",
}

// maxVisitedErrors ends the walk of an error that wraps itself.
const maxVisitedErrors = 1000

// GetTypeName returns the first name that an error in the tree gives itself with an ExceptionType method, or else
// the outermost Go type that is not a wrapper, or else the innermost. It returns "" for nil.
func GetTypeName(err error) (name string) {
	var specificType, innermostType string
	defer func() {
		_ = recover() // the methods of a wrapped nil pointer panic
		name = cmp.Or(name, specificType, innermostType)
	}()
	visitedCount := 0
	for _, link := range All(err) {
		innermostType = fmt.Sprintf("%T", link)
		if specificType == "" && !slices.Contains(wrapperTypes, innermostType) {
			specificType = innermostType
		}
		if named, ok := link.(interface{ ExceptionType() string }); ok {
			name = named.ExceptionType()
		}
		visitedCount++
		if name != "" || visitedCount == maxVisitedErrors {
			break
		}
	}
	return name
}
