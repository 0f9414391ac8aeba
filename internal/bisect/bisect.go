// Package bisect isolates the items that make a batch fail.
package bisect

import "slices"

// Run calls try on items, and then on each half of the items that try left unresolved, in order. try must resolve
// a single item. An error ends the search.
func Run[T any](items []T, try func([]T) (unresolved []T, err error)) error {
	unresolved, err := try(items)
	if err != nil {
		return err
	}
	for half := range slices.Chunk(unresolved, max((len(unresolved)+1)/2, 1)) {
		if err := Run(half, try); err != nil {
			return err
		}
	}
	return nil
}
