package protobuf_test

import (
	"fmt"

	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/millbus/millbus/contracts/protobuf"
)

type OrderPlaced struct{ Item string }

func (OrderPlaced) MessageType() string { return "Shop.OrderPlaced" }

func ExampleCodecs() {
	for _, msg := range []any{wrapperspb.String("Emma"), OrderPlaced{Item: "Emma"}} {
		body, contentType, err := protobuf.Codecs().Encode(msg)
		fmt.Printf("%q %s %v\n", body, contentType, err)
	}
	// Output:
	// "\n\x04Emma" application/x-protobuf <nil>
	// "{\"Item\":\"Emma\"}" application/json <nil>
}
