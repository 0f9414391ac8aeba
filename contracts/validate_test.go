package contracts_test

import (
	"encoding/json"
	"math/big"
	"net/netip"
	"reflect"
	"sync"
	"testing"
	"time"

	"github.com/shopspring/decimal"
	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/contracts/protobuf"
)

type (
	unexportedOnly struct{ id string }
	embeddedTime   struct {
		time.Time
		ID string
	}
	embeddedTimePointer struct {
		*time.Time `json:"at"`
		ID         string
	}
	embeddedText struct {
		netip.Addr
		Port int
	}
	indirectTime  struct{ embeddedTime }
	twoMarshalers struct {
		time.Time
		decimal.Decimal
		ID string
	}
	firstID              struct{ ID string }
	secondID             struct{ ID string }
	date                 struct{ time.Time }
	valueMethod          embeddedTime
	pointerMethod        embeddedTime
	genericMethod[T any] struct {
		time.Time
		Value T
	}
	recursiveNode struct {
		*recursiveNode
		Children []recursiveNode
	}
)

func (valueMethod) MarshalJSON() ([]byte, error)      { return []byte("{}"), nil }
func (*pointerMethod) UnmarshalJSON([]byte) error     { return nil }
func (genericMethod[T]) MarshalJSON() ([]byte, error) { return []byte("{}"), nil }

func TestValidateRefusesTypesThatLoseData(t *testing.T) {
	for _, c := range []struct {
		contract any
		expected string
	}{
		{unexportedOnly{id: "a"}, "has only unexported fields"},
		{&unexportedOnly{}, "has only unexported fields"},
		{struct{ unexportedOnly }{}, "has only unexported fields"},
		{struct{ Items map[string][]*unexportedOnly }{}, "field Items: contracts_test.unexportedOnly has only unexported fields"},
		{embeddedTime{}, "embeds time.Time, whose encoding methods drop field ID"},
		{embeddedTimePointer{}, "embeds time.Time"},
		{embeddedText{}, "drop field Port"},
		{indirectTime{}, "embeds time.Time"},
		{struct{ Inner embeddedTime }{}, "field Inner"},
		{twoMarshalers{}, "embeds time.Time"},
		{struct {
			firstID
			secondID
		}{}, `several fields with the JSON name "ID"`},
		{struct{ Done chan bool }{}, "field Done: chan bool has no JSON form"},
		{map[firstID]int{}, "has no MarshalText method"},
	} {
		assert.ErrorContains(t, contracts.Codecs{}.Validate(reflect.TypeOf(c.contract)), c.expected, "%T", c.contract)
	}
}

func TestValidateAcceptsTypesThatWork(t *testing.T) {
	for _, contract := range []any{
		struct{}{}, "", []int{}, map[netip.Addr]any{}, time.Time{}, date{}, amount{}, recursiveNode{recursiveNode: nil},
		valueMethod{}, pointerMethod{}, genericMethod[int]{}, &emptypb.Empty{}, &structpb.Struct{},
		struct{ _ [0]func() }{}, &struct{ sync.Mutex }{},
		struct {
			unexportedOnly
			firstID
			ID      int
			Done    chan bool `json:"-"`
			Payload json.Marshaler
			Raw     json.RawMessage
			Big     *big.Int
			Price   decimal.NullDecimal
			Day     date
			Set     map[string]struct{}
		}{},
	} {
		assert.NoError(t, contracts.Codecs{}.Validate(reflect.TypeOf(contract)), "%T", contract)
		assert.NoError(t, protobuf.Codecs().Validate(reflect.TypeOf(contract)), "%T", contract)
	}
	assert.NoError(t, contracts.Codecs{stubCodec{contentType: "application/x-gob"}}.Validate(reflect.TypeFor[unexportedOnly]()))
}
