package contracts

import (
	"errors"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// MaxNameBytes bounds ids, header keys and the names of types, services, queues and exchanges.
	MaxNameBytes = 255
	// MaxHeaderBytes bounds a message's headers together. It is RabbitMQ's frame of 128 KiB, less space
	// for the id and for what the broker adds.
	MaxHeaderBytes = 124 << 10
	// maxHeaderCount is the 8,192 headers that amqp091-go parses, less those that the broker and a dead letter add.
	maxHeaderCount = 8000
	// DefaultMaxBodyBytes is RabbitMQ's own default limit.
	DefaultMaxBodyBytes = 16 << 20
)

// HeaderWireSize returns the bytes that one header takes in an AMQP frame.
func HeaderWireSize(key, value string) int {
	const lengthsAndTag = 6
	return len(key) + len(value) + lengthsAndTag
}

// WireSize returns the bytes that the headers take in an AMQP frame.
func (h Headers) WireSize() int {
	size := 0
	for key, value := range h {
		size += HeaderWireSize(key, value)
	}
	return size
}

// ValidateName returns an error unless name can name a type, service, queue or exchange everywhere. The
// error calls it what.
func ValidateName(what, name string) error {
	switch {
	case name == "":
		return fmt.Errorf("%s is empty", what)
	case !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl):
		return fmt.Errorf("%s %.40q holds a control character or invalid UTF-8", what, name)
	}
	return checkLength(what, name)
}

// ValidateBody returns an error if the body is longer than limit.
func (e Envelope) ValidateBody(limit int) error {
	if len(e.Body) > limit {
		return fmt.Errorf("body is %d bytes, over the limit of %d", len(e.Body), limit)
	}
	return nil
}

// Validate returns an error if a broker could never take the envelope.
func (e Envelope) Validate(maxBodyBytes int) error {
	err := errors.Join(
		e.ValidateBody(maxBodyBytes),
		checkLength("message id", e.ID),
		checkLength("correlation id", e.Headers[HeaderCorrelationID]),
	)
	size := 0
	for key, value := range e.Headers {
		size += HeaderWireSize(key, value)
		if err == nil {
			err = checkLength("header key", key)
		}
	}
	if err == nil && len(e.Headers) > maxHeaderCount {
		err = fmt.Errorf("the message has %d headers, over the limit of %d", len(e.Headers), maxHeaderCount)
	}
	if err == nil && size > MaxHeaderBytes {
		err = fmt.Errorf("headers are %d bytes, over the limit of %d", size, MaxHeaderBytes)
	}
	return err
}

func checkLength(what, value string) error {
	if len(value) > MaxNameBytes {
		return fmt.Errorf("%s %.40q is %d bytes, over the limit of %d", what, value, len(value), MaxNameBytes)
	}
	return nil
}
