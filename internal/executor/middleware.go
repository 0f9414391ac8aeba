package executor

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
)

// Middleware is a listener's Watermill middleware, composed once because it may keep state. The zero value is none.
type Middleware struct{ composed message.HandlerFunc }

// nextKey holds the rest of an attempt in the message's context.
type nextKey struct{}

// ComposeMiddleware returns middleware that runs the first element outermost.
func ComposeMiddleware(middleware []message.HandlerMiddleware) Middleware {
	if len(middleware) == 0 {
		return Middleware{}
	}
	var composed message.HandlerFunc = func(m *message.Message) ([]*message.Message, error) {
		next, ok := m.Context().Value(nextKey{}).(func(*message.Message) error)
		if !ok {
			return nil, errors.New("a middleware gave the message a context that does not derive from its own")
		}
		return nil, next(m)
	}
	for _, wrap := range slices.Backward(middleware) {
		composed = wrap(composed)
	}
	return Middleware{composed}
}

// callMiddleware passes the message at index through the middleware, and runs the rest of the attempt inside that.
// So all of the middleware sees each message of a batch, and the batch's result.
func (a *attempt) callMiddleware(ctx context.Context, envelopes []contracts.Envelope, index int) error {
	composed := a.executor.Middleware.composed
	if composed == nil || index == len(envelopes) {
		return a.invoke(ctx, envelopes)
	}
	next := func(m *message.Message) error {
		envelopes[index] = contracts.FromMessage(m)
		return a.callMiddleware(m.Context(), envelopes, index+1)
	}
	if len(envelopes) > 1 {
		next = callOnce(next) // middleware that retries would otherwise multiply the calls at each level
	}
	original := a.request.Envelopes[index]
	m := contracts.Envelope{ID: original.ID, Headers: maps.Clone(original.Headers), Body: slices.Clone(original.Body)}.Message()
	ctx = handler.WithDeliveries(ctx, a.executor.Logger, handler.NewDelivery(original, a.request.Attempts[index]))
	m.SetContext(context.WithValue(ctx, nextKey{}, next))
	_, err := composed(m)
	return err
}

func callOnce(call func(*message.Message) error) func(*message.Message) error {
	var once sync.Once
	var err error
	return func(m *message.Message) error {
		once.Do(func() { err = call(m) })
		return err
	}
}
