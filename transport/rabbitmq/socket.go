package rabbitmq

import (
	"bufio"
	"net"
	"sync"
	"sync/atomic"
)

// socket sits between the AMQP library and the network. It coalesces a batch's frames into few writes, and rewrites
// the incoming frames that the library cannot parse.
type socket struct {
	net.Conn          // the TLS connection, or tcp
	tcp      net.Conn // closing a TLS connection can block, so Close uses this one
	frames   *frameReader

	writeLock sync.Mutex
	buffer    *bufio.Writer
	corkCount atomic.Int32
}

func newSocket(conn, tcp net.Conn) *socket {
	return &socket{Conn: conn, tcp: tcp, frames: newFrameReader(conn), buffer: bufio.NewWriterSize(conn, 32<<10)}
}

func (s *socket) Write(p []byte) (int, error) {
	s.writeLock.Lock()
	defer s.writeLock.Unlock()
	n, err := s.buffer.Write(p)
	if err == nil && s.corkCount.Load() == 0 {
		err = s.buffer.Flush()
	}
	return n, err
}

// withCork buffers what is written during write, which must not wait for a reply.
func (s *socket) withCork(write func()) {
	s.corkCount.Add(1)
	write()
	s.corkCount.Add(-1)
	s.writeLock.Lock()
	defer s.writeLock.Unlock()
	if err := s.buffer.Flush(); err != nil {
		_ = s.Close() // the library has reported these frames as written, so it must see the connection fail
	}
}

func (s *socket) Read(p []byte) (int, error) {
	n, err := s.frames.Read(p)
	if err != nil {
		_ = s.Close() // unblocks a writer, which holds locks that the library's shutdown needs
	}
	return n, err
}

func (s *socket) Close() error { return s.tcp.Close() }
