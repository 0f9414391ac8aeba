package bus

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"

	"github.com/millbus/millbus/internal/executor"
	"github.com/millbus/millbus/internal/gotype"
)

// Upcast lets handlers of New also take messages of type Old, an earlier version of the contract with a wire name of its
// own. Upcasters chain, and a listener's own handler for Old takes precedence. An error dead-letters the message, unless
// it is [contracts.Retryable].
func Upcast[Old, New any](b Any, convert func(Old) (New, error)) {
	c, callSite := b.getCore(), getCallSite()
	c.register(callSite, func() error {
		added := executor.NewUpcaster(convert)
		if slices.ContainsFunc(c.upcasters, func(other executor.Upcaster) bool { return gotype.IsSame(other.From.Contract(), added.From.Contract()) }) {
			return fmt.Errorf("%v already has an upcaster", added.From.Contract())
		}
		isFromNew := func(steps []executor.Upcaster) bool { return gotype.IsSame(steps[0].From.Contract(), added.To) }
		if gotype.IsSame(added.From.Contract(), added.To) || slices.ContainsFunc(c.listUpcastChains(added.From.Contract(), nil), isFromNew) {
			return fmt.Errorf("the upcaster from %v to %v makes a cycle", added.From.Contract(), added.To)
		}
		c.upcasters = append(c.upcasters, added)
		c.addBuildStep(callSite, func() error {
			_, oldErr := c.names.Of(added.From.Contract())
			_, newErr := c.names.Of(added.To)
			return cmp.Or(oldErr, newErr, c.config.Codecs.Validate(added.From.Contract()))
		})
		return errorUnless(convert != nil, "the upcaster is nil")
	})
}

// listUpcastChains returns the steps from each earlier version of contract, without those of the versions that are handled
// themselves.
func (c *core) listUpcastChains(contract reflect.Type, handled []*executor.Registration) (chains [][]executor.Upcaster) {
	for _, last := range c.upcasters {
		old := last.From.Contract()
		if !gotype.IsSame(last.To, contract) || slices.ContainsFunc(handled, func(r *executor.Registration) bool { return gotype.IsSame(r.Contract(), old) }) {
			continue
		}
		chains = append(chains, []executor.Upcaster{last})
		for _, earlier := range c.listUpcastChains(old, handled) {
			chains = append(chains, append(earlier, last))
		}
	}
	return chains
}

// addUpcasts lets decoder read the earlier versions of its contract, and returns all of its wire names, its own first.
func (c *core) addUpcasts(decoder *executor.Decoder, handled []*executor.Registration) (names []string, err error) {
	if names, err = c.names.All(decoder.Contract()); err != nil {
		return nil, err
	}
	for _, steps := range c.listUpcastChains(decoder.Contract(), handled) {
		oldNames, _ := c.names.All(steps[0].From.Contract()) // Upcast reports the error
		for _, name := range oldNames {
			if decoder.Upcasts == nil {
				decoder.Upcasts = map[string][]executor.Upcaster{}
			}
			decoder.Upcasts[name], names = steps, append(names, name)
		}
	}
	return names, nil
}
