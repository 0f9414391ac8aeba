package contracttest_test

import (
	"fmt"

	"github.com/millbus/millbus/contracts/contracttest"
)

type OrderPlaced struct{ Item string }

func (OrderPlaced) MessageType() string { return "Shop.OrderPlaced" }

type printingT struct{}

func (printingT) Helper()                           {}
func (printingT) Logf(string, ...any)               {}
func (printingT) Errorf(format string, args ...any) { fmt.Printf(format+"\n", args...) }

func ExampleCheck() {
	var t printingT // in a test, its *testing.T
	contracttest.Check(t, "testdata/contracts.json", OrderPlaced{})
	// Output: Shop.OrderPlaced: field $.Quantity was removed or renamed. Keep it, or its old name in the json tag. Once no service and no queue has the old form, remove it from testdata/contracts.json.
}
