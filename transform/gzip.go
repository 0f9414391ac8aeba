package transform

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"math"
	"sync"

	"github.com/millbus/millbus/contracts"
)

// Gzip compresses bodies. A receiver needs no transform to read them.
type Gzip struct {
	// MinBytes is the size from which a body is compressed. Default 1 KiB.
	MinBytes int
}

// A writer's tables take about 1 MB.
var gzipWriters = sync.Pool{New: func() any { return gzip.NewWriter(nil) }}

// Encoding implements [Transform].
func (Gzip) Encoding() string { return "gzip" }

// Encode implements [Transform]. It leaves a body that would not shrink.
func (g Gzip) Encode(_ context.Context, e contracts.Envelope) ([]byte, error) {
	if len(e.Body) < cmp.Or(g.MinBytes, 1<<10) {
		return nil, nil
	}
	var compressed bytes.Buffer
	writer := gzipWriters.Get().(*gzip.Writer)
	defer gzipWriters.Put(writer)
	writer.Reset(&compressed)
	_, err := writer.Write(e.Body)
	if err = cmp.Or(err, writer.Close()); err != nil || compressed.Len() >= len(e.Body) {
		return nil, err
	}
	return compressed.Bytes(), nil
}

// Decode implements [Transform].
func (Gzip) Decode(_ context.Context, e contracts.Envelope, maxBytes int) ([]byte, error) {
	return decompress(e.Body, maxBytes, gzip.NewReader)
}

// singlePassBytes is how much is decompressed into memory before the size is known to be within the limit.
const singlePassBytes = 256 << 10

func decompress[R io.Reader](compressed []byte, maxBytes int, newReader func(io.Reader) (R, error)) ([]byte, error) {
	reader, err := newReader(bytes.NewReader(compressed))
	if err != nil {
		return nil, err
	}
	limited := io.LimitReader(reader, int64(min(maxBytes, math.MaxInt-1))+1)
	body, readErr := io.ReadAll(io.LimitReader(limited, singlePassBytes))
	restBytes, err := io.Copy(io.Discard, limited)
	switch size := len(body) + int(restBytes); {
	case size > maxBytes:
		return nil, fmt.Errorf("the body decompresses to more than the limit of %d bytes", maxBytes)
	case readErr != nil, err != nil, restBytes == 0:
		return body, cmp.Or(readErr, err)
	default:
		body = make([]byte, size)
	}
	if reader, err = newReader(bytes.NewReader(compressed)); err == nil {
		_, err = io.ReadFull(reader, body)
	}
	return body, err
}
