package executor

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/internal/foreign"
	"github.com/millbus/millbus/internal/gotype"
	"github.com/millbus/millbus/transform"
)

// Decoder reads one contract, and its earlier versions.
type Decoder struct {
	contract reflect.Type
	decode   func(unmarshal func(pointer any) error) (any, error)
	// Upcasts has, by wire name, the steps from each earlier version to the contract.
	Upcasts map[string][]Upcaster
}

// NewDecoder returns the decoder for T, which may be a pointer to a contract.
func NewDecoder[T any]() Decoder {
	contract := reflect.TypeFor[T]()
	return Decoder{contract: contract, decode: func(unmarshal func(pointer any) error) (any, error) {
		if contract.Kind() == reflect.Pointer {
			msg := reflect.New(contract.Elem()).Interface()
			return msg, unmarshal(msg)
		}
		var msg T
		err := unmarshal(&msg)
		return msg, err
	}}
}

// Contract returns the type of the messages that d returns.
func (d Decoder) Contract() reflect.Type { return d.contract }

// IsKeyed reports whether the contract has a MessageKey method.
func (d Decoder) IsKeyed() bool {
	keyed := reflect.TypeFor[contracts.Keyed]()
	return d.contract.Implements(keyed) || reflect.PointerTo(d.contract).Implements(keyed)
}

// Decode returns the message in an envelope, and the size of its body once that is decompressed. Its error is an
// [*UndeliverableError], unless a transform, the codec or an upcaster marked it as transient.
func (d Decoder) Decode(ctx context.Context, reader *foreign.Reader, e contracts.Envelope) (msg any, bodyBytes int, err error) {
	steps, decode, kind := d.Upcasts[e.Type()], d.decode, "BadBody"
	if len(steps) > 0 {
		decode = steps[0].From.decode
	}
	err = CallWithRecover(func() (err error) {
		if e, err = reader.Open(ctx, e); err != nil {
			return err
		}
		msg, err = decode(func(pointer any) error { return reader.Decode(e, pointer) })
		if err == nil && len(steps) > 0 {
			kind = "UpcastFailed"
			msg, err = upcast(msg, steps, d.contract)
		}
		return err
	})
	if panicErr, ok := err.(*handler.PanicError); ok { //nolint:errorlint // CallWithRecover does not wrap it
		// The panic's value may quote the body. The stack locates the cause.
		panicErr.Value = fmt.Sprintf("a value of type %T, while decoding %v", panicErr.Value, d.contract)
	}
	switch {
	case err == nil:
		return msg, len(e.Body), nil
	case contracts.IsRetryable(err):
		return nil, 0, err
	case errors.Is(err, transform.ErrUnavailable):
		return nil, 0, contracts.Retryable(err)
	}
	return nil, 0, &UndeliverableError{Kind: kind, Cause: err}
}

// Upcaster converts one version of a contract into the next.
type Upcaster struct {
	From    Decoder
	To      reflect.Type
	convert func(any) (any, error)
}

// NewUpcaster erases the types of convert.
func NewUpcaster[Old, New any](convert func(Old) (New, error)) Upcaster {
	return Upcaster{NewDecoder[Old](), reflect.TypeFor[New](), func(old any) (any, error) { return convert(old.(Old)) }}
}

func upcast(msg any, steps []Upcaster, contract reflect.Type) (_ any, err error) {
	for _, step := range steps {
		if msg, err = step.convert(gotype.Convert(msg, step.From.contract)); err != nil {
			return nil, fmt.Errorf("the upcaster from %v to %v: %w", step.From.contract, step.To, err)
		}
		if value := reflect.ValueOf(msg); value.Kind() == reflect.Pointer && value.IsNil() {
			return nil, fmt.Errorf("the upcaster from %v returned a nil %v", step.From.contract, step.To)
		}
	}
	return gotype.Convert(msg, contract), nil
}
