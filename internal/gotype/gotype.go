// Package gotype makes T and *T one contract.
package gotype

import (
	"errors"
	"fmt"
	"reflect"
)

// Pointer returns msg as a *T. Methods on the pointer must work for both.
func Pointer(msg any) any {
	value := reflect.ValueOf(msg)
	if !value.IsValid() || value.Kind() == reflect.Pointer {
		return msg
	}
	pointer := reflect.New(value.Type())
	pointer.Elem().Set(value)
	return pointer.Interface()
}

// Convert returns msg, a T or a *T that is not nil, as the one of the two that t is.
func Convert(msg any, t reflect.Type) any {
	if t.Kind() == reflect.Pointer {
		return Pointer(msg)
	}
	return reflect.Indirect(reflect.ValueOf(msg)).Interface()
}

// IsSame reports whether two types stand for the same contract.
func IsSame(a, b reflect.Type) bool {
	baseA, err := Base(a)
	baseB, _ := Base(b)
	return err == nil && baseA == baseB
}

// Base returns the contract that t stands for: T for both T and *T.
func Base(t reflect.Type) (reflect.Type, error) {
	if t == nil {
		return nil, errors.New("the message is nil")
	}
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t.Kind() == reflect.Pointer || t.Kind() == reflect.Interface {
		return nil, fmt.Errorf("%v cannot be a contract: use a concrete type, or one pointer to it", t)
	}
	return t, nil
}
