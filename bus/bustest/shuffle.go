package bustest

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"

	"github.com/millbus/millbus/bus"
)

// Shuffle checks that the order of some events, and duplicates of them, do not change an outcome.
type Shuffle struct {
	// Events are in the order that gives the right outcome.
	Events []any
	// Start starts a service on the kit, with a database in its first state, for each round. It returns the
	// function that reads the outcome.
	Start func(*Kit) (outcome func() any)
	// DeadLetters is how many dead letters the events cause in the given order. Default 0.
	DeadLetters int
	// Rounds is the number of other orders to try. Default 20. The first is the reverse.
	Rounds int
	// Seed picks the orders. The same seed gives the same ones.
	Seed uint64
}

// Check runs the rounds. In each, about half of the events come twice under the same id, and retries run to
// their end. It fails with the seed and the first order that changes the outcome or the number of dead letters.
func (s Shuffle) Check(t T) {
	t.Helper()
	order := make([]int, len(s.Events))
	for i := range order {
		order[i] = i
	}
	expected, firstFailure := s.runRound(t, order)
	if expected.DeadLetters != s.DeadLetters {
		t.Fatalf("bustest: in the given order the events cause %d dead letters, and Shuffle.DeadLetters is %d%s", expected.DeadLetters, s.DeadLetters, firstFailure)
		return
	}
	random := rand.New(rand.NewPCG(s.Seed, 0))
	for round := range cmp.Or(s.Rounds, 20) {
		shuffled := random.Perm(len(order))
		if round == 0 {
			shuffled = slices.Clone(order)
			slices.Reverse(shuffled)
		}
		for _, event := range order {
			if after := slices.Index(shuffled, event) + 1; random.IntN(2) == 0 {
				shuffled = slices.Insert(shuffled, after+random.IntN(len(shuffled)-after+1), event)
			}
		}
		if got, _ := s.runRound(t, shuffled); !reflect.DeepEqual(got, expected) {
			var listing strings.Builder
			for _, event := range shuffled {
				fmt.Fprintf(&listing, "\n  Events[%d] %T%+[2]v", event, s.Events[event])
			}
			t.Fatalf("bustest: with seed %d, round %d changed the outcome.\nwant %+v\ngot  %+v\nThe order was:%s", s.Seed, round+1, expected, got, &listing)
			return
		}
	}
}

type result struct {
	Outcome     any
	DeadLetters int
}

// maxRetries ends a round whose rules would retry indefinitely.
const maxRetries = 100

func (s Shuffle) runRound(t T, order []int) (_ result, firstFailure string) {
	t.Helper()
	r := &round{T: t}
	defer r.end()
	k := New(r)
	outcome := s.Start(k)
	for _, event := range order {
		k.Deliver(s.Events[event], bus.WithID(fmt.Sprint("event-", event)))
	}
	for retries := 0; retries < maxRetries && k.SkipCooldowns() > 0; {
		retries++
	}
	dead := map[[2]string]bool{} // a duplicate of a dead letter makes another
	for _, letter := range k.DeadLetters() {
		dead[[2]string{letter.Origin, letter.ID}] = true
		firstFailure = cmp.Or(firstFailure, "; the first failed with: "+letter.Error)
	}
	return result{outcome(), len(dead)}, firstFailure
}

// round cleans up at its own end, and not the test's.
type round struct {
	T
	cleanups []func()
}

func (r *round) Cleanup(cleanup func()) { r.cleanups = append(r.cleanups, cleanup) }

func (r *round) end() {
	for _, cleanup := range r.cleanups {
		defer cleanup()
	}
}
