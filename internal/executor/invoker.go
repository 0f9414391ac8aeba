package executor

import (
	"context"
	"fmt"
	"reflect"
	"runtime/debug"

	"github.com/millbus/millbus/handler"
)

// Invoker is a handler whose types are erased, so that one consumer calls handlers of any type.
type Invoker struct {
	Decoder
	call func(ctx context.Context, tx any, messages []any) error
}

// NewInvoker wraps a function that handles some messages of type T in a transaction of type Tx.
func NewInvoker[Tx, T any](handle func(context.Context, Tx, []T) error) Invoker {
	return Invoker{
		Decoder: NewDecoder[T](),
		call: func(ctx context.Context, tx any, messages []any) error {
			typed := make([]T, len(messages))
			for i, msg := range messages {
				typed[i] = msg.(T)
			}
			typedTx, _ := tx.(Tx) // nil for a handler without one
			return handle(ctx, typedTx, typed)
		},
	}
}

// Call runs the handler on decoded messages. A panic becomes a [*handler.PanicError].
func (f Invoker) Call(ctx context.Context, tx any, messages []any) error {
	return CallWithRecover(func() error { return f.call(ctx, tx, messages) })
}

// CallWithRecover calls users' code, and turns a panic into a [*handler.PanicError].
func CallWithRecover(call func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = &handler.PanicError{Value: value, Stack: string(debug.Stack())}
		}
	}()
	err = call()
	if value := reflect.ValueOf(err); value.Kind() == reflect.Pointer && value.IsNil() {
		return fmt.Errorf("the error is a nil %T, which is not the same as no error", err) // its methods would panic
	}
	return err
}
