package contracttest_test

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/millbus/millbus/contracts/contracttest"
)

type failures struct{ strings.Builder }

func (*failures) Helper()                             {}
func (*failures) Logf(string, ...any)                 {}
func (f *failures) Errorf(format string, args ...any) { fmt.Fprintf(f, format+"\n", args...) }

func check(file string, contracts ...any) string {
	var f failures
	contracttest.Check(&f, file, contracts...)
	return f.String()
}

type (
	line struct {
		ISBN string `json:"isbn"`
	}
	tree struct{ Children []tree }
)

func TestChanges(t *testing.T) {
	type (
		lines   struct{ Lines []line }
		pointer struct{ *line }
	)
	for name, c := range map[string]struct {
		before, after any
		failure       string
	}{
		"added": {struct{ A int }{}, struct{ A, B int }{}, ""},
		"renamed in Go": {line{}, struct {
			Number *string `json:"isbn,omitempty"`
		}{}, ""},
		"embedded":     {line{}, pointer{}, ""},
		"recursive":    {tree{}, &tree{}, ""},
		"int is int64": {struct{ A int }{}, struct{ A int64 }{}, ""},
		"removed":      {lines{}, struct{}{}, "field $.Lines was removed or renamed"},
		"hidden": {line{}, struct {
			ISBN string `json:"-"`
		}{}, "field $.isbn was removed"},
		"renamed inside": {lines{}, struct{ Lines []struct{ Code string } }{}, "field $.Lines[].isbn was removed or renamed"},
		"retyped":        {struct{ A json.Number }{}, struct{ A string }{}, "field $.A was number and is now string"},
		"quoted": {struct{ A int }{}, struct {
			A int `json:",string"`
		}{}, "is now int64 in quotes"},
		"own encoding": {struct{ A time.Time }{}, struct{ A time.Duration }{}, "was written by Time and is now int64"},
		"map's values": {map[string]int32{}, map[string]bool{}, "field ${} was int32"},
		"protobuf":     {&wrapperspb.Int32Value{}, &wrapperspb.FloatValue{}, "was int32 as varint field 1"},
	} {
		file := filepath.Join(t.TempDir(), "testdata", "contracts.json")
		t.Setenv("MILLBUS_UPDATE_CONTRACTS", "1")
		assert.Empty(t, check(file, contracttest.As("A", c.before)))
		for range 2 { // an update does not accept a breaking change
			got := check(file, contracttest.As("A", c.after))
			assert.Contains(t, got, c.failure, name)
			assert.Equal(t, min(len(c.failure), 1), strings.Count(got, "\n"), "%s: %s", name, got)
		}
		t.Setenv("MILLBUS_UPDATE_CONTRACTS", "")
		assert.Contains(t, check(file, contracttest.As("B", c.before)), "A: no contract has this wire name now")
	}
	assert.Contains(t, check("testdata/missing.json"), "MILLBUS_UPDATE_CONTRACTS=1")
	assert.Contains(t, check("testdata/contracts.json", line{}), "has no wire name")
}
