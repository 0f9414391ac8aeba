// Package protobuf encodes generated Protocol Buffers types as contracts.
//
//	b, err := bus.New(store, broker, bus.Config{Service: "orders", Codecs: protobuf.Codecs()})
//	bus.Name[orderpb.Placed](b, "shop.v1.OrderPlaced")
package protobuf

import (
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/jsonbody"
)

// Codecs returns codecs that write generated types in the binary format, and read them in that or in
// Protocol Buffers' JSON, as the content type says. They support no other type.
func Codecs() contracts.Codecs { return CodecsWithTimeZone(nil) }

// CodecsWithTimeZone is [Codecs], with the zone of JSON timestamps that have no UTC offset. A nil zone
// refuses them.
func CodecsWithTimeZone(zone *time.Location) contracts.Codecs {
	return contracts.Codecs{binaryCodec{}, jsonCodec{zone: jsonbody.TimeZone{Location: zone, Setting: "protobuf.CodecsWithTimeZone"}}}
}

type baseCodec struct{}

func (baseCodec) Suits(msg any) bool {
	_, ok := msg.(proto.Message)
	return ok
}

type binaryCodec struct{ baseCodec }

func (binaryCodec) ContentType() string { return "application/x-protobuf" }

func (binaryCodec) Encode(msg any) ([]byte, error) {
	if !msg.(proto.Message).ProtoReflect().IsValid() {
		return nil, errors.New("a nil pointer is not a message")
	}
	return proto.Marshal(msg.(proto.Message))
}

func (binaryCodec) Decode(body []byte, msg any) error {
	message := msg.(proto.Message)
	if err := proto.Unmarshal(body, message); err != nil {
		return contracts.BadBody(err.Error()) // the binary decoder's errors name fields, and no values
	}
	return validateWireTypes(message.ProtoReflect())
}

// validateWireTypes detects a body of another type. proto.Unmarshal treats a declared field with the wrong
// wire type as unknown, and leaves it zero.
func validateWireTypes(message protoreflect.Message) error {
	for unknown := message.GetUnknown(); len(unknown) > 0; {
		number, _, length := protowire.ConsumeField(unknown) // proto.Unmarshal has validated it
		if field := message.Descriptor().Fields().ByNumber(number); field != nil {
			return contracts.BadBody(fmt.Sprintf("field %s: expected %v, got another wire type", field.Name(), field.Kind()))
		}
		unknown = unknown[length:]
	}
	return nil
}

type jsonCodec struct {
	baseCodec
	zone jsonbody.TimeZone
}

func (jsonCodec) ContentType() string { return contracts.JSON{}.ContentType() }

func (jsonCodec) Encode(msg any) ([]byte, error) { return protojson.Marshal(msg.(proto.Message)) }

var lenientJSON = protojson.UnmarshalOptions{DiscardUnknown: true}

func (c jsonCodec) Decode(body []byte, msg any) error {
	message := msg.(proto.Message)
	body, err := jsonbody.ConvertToUTF8(body, "")
	if err != nil {
		return err
	}
	// This pass refuses unknown names, since one may be another spelling of a field's name.
	if err := protojson.Unmarshal(body, message); err == nil {
		return nil
	}
	schema := getSchema(message.ProtoReflect().Descriptor())
	if err := schema.RejectEnvelope(body); err != nil {
		return err
	}
	if err := schema.Decode(body, c.zone, func(normalized []byte) error { return lenientJSON.Unmarshal(normalized, message) }); err != nil {
		return err
	}
	return schema.RequireKnownField(body)
}
