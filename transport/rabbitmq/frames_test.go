package rabbitmq

import (
	"bytes"
	"encoding/binary"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzHeaderTable(f *testing.F) {
	f.Add([]byte("\x01aS\x00\x00\x00\x01v"))
	f.Add([]byte("\x01aL\x00\x00\x00\x00\x00\x00\x00\x07\x01bA\x00\x00\x00\x03Vt\x01"))
	f.Add([]byte("\x01aF\xff\xff\xff\xff"))
	f.Add([]byte("\x01a?"))
	f.Fuzz(func(t *testing.T, table []byte) {
		payload := append(make([]byte, 12), 0x20, 0) // only the headers flag is set
		payload = append(binary.BigEndian.AppendUint32(payload, uint32(len(table))), table...)
		frame := appendFrame(nil, frameTypeHeader, []byte{0, 1}, payload)
		output, err := io.ReadAll(newFrameReader(bytes.NewReader(frame)))
		require.NoError(t, err)
		unchanged := isParsable(table, true, 0) && len(frame) <= minFrameMax
		require.Equal(t, unchanged, bytes.Equal(frame, output))

		decoded := decodeTable(table)
		require.NoError(t, decoded.Validate())
		require.LessOrEqual(t, measureField(decoded), len(table)+5)
	})
}
