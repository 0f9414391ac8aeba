package rabbitmq

import (
	"math"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// The library's limits on a table or an array.
const (
	maxFieldCount = 8192
	maxFieldDepth = 32
)

// fieldReader reads AMQP's encoding of tables and arrays. After malformed input it returns zero values.
type fieldReader struct {
	data      []byte
	malformed bool
}

func (r *fieldReader) readBytes(count uint64) []byte {
	if count > uint64(len(r.data)) {
		r.data, r.malformed = nil, true
		return nil
	}
	value := r.data[:count]
	r.data = r.data[count:]
	return value
}

func (r *fieldReader) readUint(width uint64) uint64 { return decodeUint(r.readBytes(width)) }

// readSized reads a value that follows its size, which takes prefixWidth bytes.
func (r *fieldReader) readSized(prefixWidth uint64) []byte {
	return r.readBytes(r.readUint(prefixWidth))
}

func (r *fieldReader) readField() (fieldType byte, value []byte) {
	fieldType = byte(r.readUint(1))
	switch fieldType {
	case 'V':
	case 't', 'b', 'B':
		value = r.readBytes(1)
	case 's', 'u':
		value = r.readBytes(2)
	case 'I', 'i', 'f':
		value = r.readBytes(4)
	case 'D':
		value = r.readBytes(5)
	case 'l', 'L', 'd', 'T':
		value = r.readBytes(8)
	case 'S', 'x', 'A', 'F':
		value = r.readSized(4)
	default:
		r.data, r.malformed = nil, true
	}
	return fieldType, value
}

// isParsable reports whether the library accepts an encoded table, or an array if hasKeys is false.
func isParsable(data []byte, hasKeys bool, depth int) bool {
	fields := fieldReader{data: data}
	for fieldCount := 1; len(fields.data) > 0; fieldCount++ {
		if hasKeys {
			fields.readSized(1)
		}
		fieldType, value := fields.readField()
		if fieldType == 'L' || fieldCount > maxFieldCount {
			return false
		}
		if (fieldType == 'A' || fieldType == 'F') && (depth == maxFieldDepth || !isParsable(value, fieldType == 'F', depth+1)) {
			return false
		}
	}
	return !fields.malformed
}

// decodeTable returns the entries of an encoded table, up to the first malformed one.
func decodeTable(data []byte) amqp.Table {
	table := amqp.Table{}
	for fields := (fieldReader{data: data}); len(fields.data) > 0; {
		key := fields.readSized(1)
		fieldType, value := fields.readField()
		if !fields.malformed {
			table[string(key)] = decodeField(fieldType, value)
		}
	}
	return table
}

func decodeArray(data []byte) (array []any) {
	for fields := (fieldReader{data: data}); len(fields.data) > 0; {
		fieldType, value := fields.readField()
		if !fields.malformed {
			array = append(array, decodeField(fieldType, value))
		}
	}
	return array
}

// decodeField returns the Go type that the library uses for fieldType. RabbitMQ reads 'L' as a signed integer.
func decodeField(fieldType byte, value []byte) any {
	switch fieldType {
	case 't':
		return value[0] != 0
	case 'b':
		return int8(value[0])
	case 'B':
		return value[0]
	case 's':
		return int16(decodeUint(value))
	case 'u':
		return uint16(decodeUint(value))
	case 'I':
		return int32(decodeUint(value))
	case 'i':
		return uint32(decodeUint(value))
	case 'l', 'L':
		return int64(decodeUint(value))
	case 'f':
		return math.Float32frombits(uint32(decodeUint(value)))
	case 'd':
		return math.Float64frombits(decodeUint(value))
	case 'D':
		return amqp.Decimal{Scale: value[0], Value: int32(decodeUint(value[1:]))}
	case 'T':
		return time.Unix(int64(decodeUint(value)), 0)
	case 'S':
		return string(value)
	case 'x':
		return value
	case 'A':
		return decodeArray(value)
	case 'F':
		return decodeTable(value)
	}
	return nil
}

func decodeUint(bigEndian []byte) (value uint64) {
	for _, b := range bigEndian {
		value = value<<8 | uint64(b)
	}
	return value
}

// measureField returns the encoded size of a value, with its type tag.
func measureField(value any) int {
	const tagBytes, sizeBytes = 1, 4
	size := tagBytes + sizeBytes
	switch value := value.(type) {
	case string:
		return size + len(value)
	case []byte:
		return size + len(value)
	case []any:
		for _, element := range value {
			size += measureField(element)
		}
		return size
	case amqp.Table:
		for key, element := range value {
			size += 1 + len(key) + measureField(element)
		}
		return size
	case nil:
		return tagBytes
	case bool, int8, byte:
		return tagBytes + 1
	case int16, uint16:
		return tagBytes + 2
	case int32, uint32, float32:
		return tagBytes + 4
	case amqp.Decimal:
		return tagBytes + 5
	}
	return tagBytes + 8
}
