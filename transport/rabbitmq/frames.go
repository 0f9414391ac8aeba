package rabbitmq

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"io"
	"maps"
	"slices"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	frameTypeHeader = 2
	frameTypeBody   = 3
	frameEnd        = 0xCE
	// A frame is its type, channel and payload size, the payload, and frameEnd.
	framePrefixBytes   = 7
	frameOverheadBytes = framePrefixBytes + 1
	minFrameMax        = 4096

	// headerTableInBody is set if the body starts with the message's encoded header table, and holds its size.
	headerTableInBody = "x-millbus-header-table-bytes"
)

// frameReader passes on a broker's frames. The library closes the connection on a content header that is over
// frame_max or that it cannot parse, and the broker then delivers the same message again. frameReader moves such a
// header table to the start of the body, from where [restoreHeaders] takes it.
type frameReader struct {
	source   *bufio.Reader
	frameMax atomic.Int64

	passthroughBytes int          // of the current frame, still in source
	buffered         bytes.Buffer // a content header, or the frames that replace it
}

func newFrameReader(source io.Reader) *frameReader {
	r := &frameReader{source: bufio.NewReaderSize(source, 32<<10)}
	r.frameMax.Store(minFrameMax)
	return r
}

func (r *frameReader) Read(p []byte) (int, error) {
	if r.passthroughBytes == 0 && r.buffered.Len() == 0 {
		if err := r.startFrame(); err != nil {
			return 0, err
		}
	}
	if r.buffered.Len() > 0 {
		return r.buffered.Read(p)
	}
	n, err := r.source.Read(p[:min(len(p), r.passthroughBytes)])
	r.passthroughBytes -= n
	return n, err
}

func (r *frameReader) startFrame() error {
	prefix, err := r.source.Peek(framePrefixBytes)
	if err != nil {
		return err
	}
	frameBytes := int(binary.BigEndian.Uint32(prefix[3:])) + frameOverheadBytes
	if prefix[0] != frameTypeHeader {
		r.passthroughBytes = frameBytes
		return nil
	}
	if _, err := io.CopyN(&r.buffered, r.source, int64(frameBytes)); err != nil {
		return err
	}
	if replacement := rewriteHeaderFrame(r.buffered.Bytes(), int(r.frameMax.Load())); replacement != nil {
		r.buffered = *bytes.NewBuffer(replacement)
	}
	return nil
}

// rewriteHeaderFrame returns the frames that replace a content header, or nil if the library can parse it.
func rewriteHeaderFrame(frame []byte, frameMax int) []byte {
	const contentTypeFlag, contentEncodingFlag, headersFlag = 1 << 15, 1 << 14, 1 << 13
	channel, payload := frame[1:3], frame[framePrefixBytes:len(frame)-1]
	fields := fieldReader{data: payload}
	fields.readUint(4) // class and weight
	bodyBytes := fields.readUint(8)
	flags := fields.readUint(2)
	for _, flag := range []uint64{contentTypeFlag, contentEncodingFlag} {
		if flags&flag != 0 {
			fields.readSized(1)
		}
	}
	tableOffset := len(payload) - len(fields.data)
	table := fields.readSized(4)
	if flags&headersFlag == 0 || fields.malformed || len(frame) <= frameMax && isParsable(table, true, 0) {
		return nil
	}

	marker := append([]byte{byte(len(headerTableInBody))}, headerTableInBody+"I"...)
	marker = binary.BigEndian.AppendUint32(marker, uint32(len(table)))
	header := slices.Concat(payload[:tableOffset], binary.BigEndian.AppendUint32(nil, uint32(len(marker))), marker, fields.data)
	binary.BigEndian.PutUint64(header[4:], bodyBytes+uint64(len(table)))
	frames := appendFrame(nil, frameTypeHeader, channel, header)
	for chunk := range slices.Chunk(table, frameMax-frameOverheadBytes) {
		frames = appendFrame(frames, frameTypeBody, channel, chunk)
	}
	return frames
}

func appendFrame(frames []byte, frameType byte, channel, payload []byte) []byte {
	frames = append(append(frames, frameType), channel...)
	frames = binary.BigEndian.AppendUint32(frames, uint32(len(payload)))
	return append(append(frames, payload...), frameEnd)
}

// restoreHeaders reverses [rewriteHeaderFrame]. It returns any other delivery unchanged.
func restoreHeaders(d amqp.Delivery) amqp.Delivery {
	tableBytes, moved := d.Headers[headerTableInBody].(int32)
	if !moved || tableBytes < 0 || int(tableBytes) > len(d.Body) {
		return d
	}
	headers := decodeTable(d.Body[:tableBytes])
	outer := maps.Clone(d.Headers) // a copy that was published in this form has the broker's headers here
	delete(outer, headerTableInBody)
	maps.Copy(headers, outer)
	d.Headers, d.Body = headers, d.Body[tableBytes:]
	return d
}
