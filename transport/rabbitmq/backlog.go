package rabbitmq

import (
	"fmt"
	"log/slog"
	"os"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	// backlogMemoryBytes is how many bytes of bodies a backlog keeps in memory even if its reader has no capacity.
	backlogMemoryBytes = 4 << 20
	// spillFileBytes is the size at which a new spill file is started, so that the old one can be deleted.
	spillFileBytes = 64 << 20
)

// backlog is a FIFO queue of deliveries that the broker has sent and the reader has not taken. A prefetch counts
// messages and not bytes, so bodies over the reader's capacity spill to temporary files. The alternatives are worse:
// the broker closes a connection that is not read for 30 s, and a requeue counts against a delivery limit.
type backlog struct {
	log *slog.Logger

	mu                  sync.Mutex
	entries             []backlogEntry
	memoryBytes         int
	requeueLimitedCount int
	lastFile            *spillFile
	spillFailed         bool
	closed              bool
}

type backlogEntry struct {
	amqp.Delivery
	file              *spillFile // nil if the body is in memory
	offset, bodyBytes int
}

type spillFile struct {
	*os.File
	size, bodyCount int
}

// push appends d. freeBytes is how many more bytes the reader would take now.
func (b *backlog) push(d amqp.Delivery, freeBytes int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return
	}
	entry := backlogEntry{Delivery: d}
	if b.memoryBytes >= freeBytes && b.memoryBytes+len(d.Body) > backlogMemoryBytes && len(d.Body) > 0 {
		err := b.spill(&entry)
		if err != nil && !b.spillFailed {
			b.spillFailed = true
			b.log.Warn("prefetched bodies over the byte budget stay in memory, as the temporary directory cannot be written", "error", err)
		}
	}
	b.entries = append(b.entries, entry)
	b.memoryBytes += len(entry.Body)
	if isRequeueLimited(d) {
		b.requeueLimitedCount++
	}
}

func (b *backlog) spill(entry *backlogEntry) error {
	file := b.lastFile
	if file == nil || file.size >= spillFileBytes {
		created, err := os.CreateTemp("", "millbus-prefetch-")
		if err != nil {
			return err
		}
		_ = os.Remove(created.Name()) // so that a crash leaves nothing; Windows refuses, and releaseBody removes it
		file = &spillFile{File: created}
		b.lastFile = file
	}
	file.bodyCount++
	if _, err := file.WriteAt(entry.Body, int64(file.size)); err != nil {
		b.releaseBody(file)
		return err
	}
	entry.file, entry.offset, entry.bodyBytes = file, file.size, len(entry.Body)
	file.size += len(entry.Body)
	entry.Body = nil
	return nil
}

func (b *backlog) releaseBody(file *spillFile) {
	file.bodyCount--
	if file.bodyCount > 0 {
		return
	}
	_ = file.Close()
	_ = os.Remove(file.Name())
	if b.lastFile == file {
		b.lastFile = nil
	}
}

// pop removes and returns the oldest delivery. The backlog must not be empty.
func (b *backlog) pop() (amqp.Delivery, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return amqp.Delivery{}, amqp.ErrClosed
	}
	entry := b.entries[0]
	b.entries[0] = backlogEntry{}
	b.entries = b.entries[1:]
	b.memoryBytes -= len(entry.Body)
	if isRequeueLimited(entry.Delivery) {
		b.requeueLimitedCount--
	}
	if entry.file == nil {
		return entry.Delivery, nil
	}
	defer b.releaseBody(entry.file)
	entry.Body = make([]byte, entry.bodyBytes)
	if _, err := entry.file.ReadAt(entry.Body, int64(entry.offset)); err != nil {
		return amqp.Delivery{}, fmt.Errorf("read a prefetched body: %w", err)
	}
	return entry.Delivery, nil
}

func (b *backlog) getLength() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.entries)
}

func (b *backlog) hasRequeueLimited() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.requeueLimitedCount > 0
}

// close drops the entries, and all that are pushed later.
func (b *backlog) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, entry := range b.entries {
		if entry.file != nil {
			b.releaseBody(entry.file)
		}
	}
	b.entries, b.requeueLimitedCount, b.closed = nil, 0, true
}

// isRequeueLimited reports whether a quorum queue has counted a requeue of d against its delivery limit.
func isRequeueLimited(d amqp.Delivery) bool {
	count, _ := d.Headers[headerDeliveryCount].(int64)
	return d.Redelivered && count > 0
}
