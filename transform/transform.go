// Package transform compresses and encrypts bodies. A bus applies its transforms when it publishes, and reverses them just
// before a handler's call, so the outbox, the broker, the inbox and dead letters hold only the result:
//
//	bus.Config{Transforms: transform.Chain{transform.Gzip{}, transform.Encryption{Keys: keys}}}
package transform

import (
	"compress/zlib"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/millbus/millbus/contracts"
)

// Transform is a reversible change of a body.
type Transform interface {
	// Encoding returns its name in the content encoding, such as "gzip".
	Encoding() string
	// Encode returns the new body, or nil to leave this message as it is. It may add to the headers.
	Encode(ctx context.Context, e contracts.Envelope) ([]byte, error)
	// Decode returns the former body, or an error if that is over maxBytes. An error dead-letters the message, unless it is
	// [contracts.Retryable] or wraps [ErrUnavailable]. Its text is logged, so it must not quote the body.
	Decode(ctx context.Context, e contracts.Envelope, maxBytes int) ([]byte, error)
}

// ErrUnavailable is wrapped in the error of a transform whose service is down. A message that meets it, also in its
// handler's Publish, is snoozed and uses no attempt.
var ErrUnavailable = errors.New("a body transform is unavailable")

// Chain is applied in order, so compression goes before encryption.
type Chain []Transform

// Validate checks the settings of the supplied transforms. listNames returns the wire name and the aliases of the contract
// that has a name, or nil if none has.
func (c Chain) Validate(listNames func(name string) []string) (err error) {
	for _, t := range c {
		switch t := t.(type) {
		case typeFilter:
			err = errors.Join(err, t.validate(listNames), Chain{t.Transform}.Validate(listNames))
		case Encryption:
			err = errors.Join(err, t.validate())
		}
	}
	return err
}

// maxEncodingCount bounds the work that one message can cause.
const maxEncodingCount = 8

// Encode returns e with its new body and its content encoding. It changes e's headers.
func (c Chain) Encode(ctx context.Context, e contracts.Envelope) (contracts.Envelope, error) {
	for _, t := range c {
		body, err := t.Encode(ctx, e)
		if err != nil {
			return e, fmt.Errorf("%s: %w", t.Encoding(), err)
		}
		if body != nil {
			e.Body = body
			e.Headers[contracts.HeaderContentEncoding] = strings.Join(append(ListEncodings(e), t.Encoding()), ", ")
		}
	}
	return e, nil
}

// Decode returns the body that a content encoding stands for. It reads gzip and deflate even if the chain lacks them. It
// skips other names, since producers also put a charset there.
func (c Chain) Decode(ctx context.Context, e contracts.Envelope, maxBytes int) (_ []byte, err error) {
	encodings := ListEncodings(e)
	if len(encodings) > maxEncodingCount {
		return nil, fmt.Errorf("the message has %d content encodings, over the limit of %d", len(encodings), maxEncodingCount)
	}
	for _, encoding := range slices.Backward(encodings) {
		index := slices.IndexFunc(c, func(t Transform) bool { return strings.EqualFold(t.Encoding(), encoding) })
		switch encoding = strings.ToLower(encoding); {
		case index >= 0:
			e.Body, err = c[index].Decode(ctx, e, maxBytes)
		case encoding == "gzip", encoding == "x-gzip":
			e.Body, err = Gzip{}.Decode(ctx, e, maxBytes)
		case encoding == "deflate":
			e.Body, err = decompress(e.Body, maxBytes, zlib.NewReader)
		case encoding == Encryption{}.Encoding():
			err = errors.New("the body is encrypted, and the transforms have no keys")
		}
		if err != nil {
			return nil, fmt.Errorf("content encoding %.40s: %w", encoding, err)
		}
	}
	return e.Body, nil
}

// ListEncodings returns the names in a message's content encoding. Older versions of Spring separate them with a colon.
func ListEncodings(e contracts.Envelope) []string {
	header := e.Headers[contracts.HeaderContentEncoding]
	if header == "" {
		return nil
	}
	return strings.FieldsFunc(header, func(r rune) bool { return r == ',' || r == ':' || r == ' ' })
}

// ForTypes returns a transform that encodes only the messages with these wire names. A bus refuses a name that none of
// its contracts has, since a misspelling would leave bodies unencrypted.
func ForTypes(t Transform, names ...string) Transform { return typeFilter{t, slices.Clone(names)} }

type typeFilter struct {
	Transform
	names []string
}

func (f typeFilter) validate(listNames func(string) []string) error {
	for _, name := range f.names {
		all := listNames(name)
		if all == nil {
			return fmt.Errorf("ForTypes names %q, which this bus neither routes, handles nor replies with", name)
		}
		if i := slices.IndexFunc(all, func(other string) bool { return !slices.Contains(f.names, other) }); i >= 0 {
			return fmt.Errorf("ForTypes names %q, and must also name %q, under which that contract can be sent", name, all[i])
		}
	}
	return nil
}

func (f typeFilter) Encode(ctx context.Context, e contracts.Envelope) ([]byte, error) {
	if !slices.Contains(f.names, e.Type()) {
		return nil, nil
	}
	return f.Transform.Encode(ctx, e)
}
