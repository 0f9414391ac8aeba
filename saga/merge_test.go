package saga

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestMergeKeepsUnknownMembers(t *testing.T) {
	for name, c := range map[string]struct{ stored, before, after, expected string }{
		"top level":        {`{"a":1,"x":2}`, `{"a":1}`, `{"a":3}`, `{"a":3,"x":2}`},
		"nested":           {`{"a":{"b":1,"x":2}}`, `{"a":{"b":1}}`, `{"a":{"b":3}}`, `{"a":{"b":3,"x":2}}`},
		"deleted map key":  {`{"m":{"k":1,"l":2},"x":2}`, `{"m":{"k":1,"l":2}}`, `{"m":{"l":2}}`, `{"m":{"l":2},"x":2}`},
		"cleared pointer":  {`{"a":{"b":1,"x":2}}`, `{"a":{"b":1}}`, `{"a":null}`, `{"a":null}`},
		"other case":       {`{"A":1,"x":2}`, `{"a":1}`, `{"a":3}`, `{"a":3,"x":2}`},
		"large number":     {`{"a":1,"x":9007199254740993}`, `{"a":1}`, `{"a":2}`, `{"a":2,"x":9007199254740993}`},
		"inserted element": {`[{"a":1,"x":2}]`, `[{"a":1}]`, `[{"a":0},{"a":1}]`, `[{"a":0},{"a":1,"x":2}]`},
		"removed element":  {`[{"a":1,"x":2},{"a":2,"x":3}]`, `[{"a":1},{"a":2}]`, `[{"a":2}]`, `[{"a":2,"x":3}]`},
		"moved map value":  {`{"k":{"a":1,"x":2}}`, `{"k":{"a":1}}`, `{"l":{"a":1}}`, ""},
		"moved to a list":  {`{"p":{"a":1,"x":2},"l":null}`, `{"p":{"a":1},"l":null}`, `{"p":null,"l":[{"a":1}]}`, ""},
		"moved known":      {`{"k":{"b":1,"a":1},"x":2}`, `{"k":{"a":1,"b":1}}`, `{"l":{"a":1,"b":1}}`, `{"l":{"a":1,"b":1},"x":2}`},
		"changed element":  {`[{"a":1,"x":2}]`, `[{"a":1}]`, `[{"a":2}]`, ""},
	} {
		merged, err := mergeUnknown([]byte(c.stored), []byte(c.before), []byte(c.after))
		assert.Equal(t, c.expected, string(merged), name)
		assert.Equal(t, c.expected == "", errors.Is(err, errUnmergeable), name)
	}
}
