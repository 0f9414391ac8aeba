package rows

import (
	"errors"
	"strconv"
	"strings"

	"github.com/millbus/millbus/contracts"
)

// EncodeHeaders returns headers as they are stored: each key and value as "<length>:<bytes>". JSON would not keep
// invalid UTF-8.
func EncodeHeaders(headers contracts.Headers) []byte {
	packed := make([]byte, 0, headers.WireSize())
	for key, value := range headers {
		packed = AppendHeader(packed, key, value)
	}
	return packed
}

// AppendHeader adds to encoded headers, or replaces the value of one.
func AppendHeader(packed []byte, key, value string) []byte {
	for _, field := range [...]string{key, value} {
		packed = strconv.AppendInt(packed, int64(len(field)), 10)
		packed = append(append(packed, ':'), field...)
	}
	return packed
}

var errBadHeaderEncoding = errors.New("stored headers are damaged")

func decodeHeaders(packed string) (contracts.Headers, error) {
	headers := contracts.Headers{}
	for rest := packed; rest != ""; {
		var pair [2]string
		for i := range pair {
			digits, after, found := strings.Cut(rest, ":")
			size, err := strconv.Atoi(digits)
			if !found || err != nil || size < 0 || size > len(after) {
				return nil, errBadHeaderEncoding
			}
			pair[i], rest = after[:size], after[size:]
		}
		headers[pair[0]] = pair[1]
	}
	return headers, nil
}
