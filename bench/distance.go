package main

import (
	"net"
	"net/url"
	"slices"
	"time"
)

// networkDelay is added in each direction between a program and its database.
const networkDelay = time.Millisecond

// compareAtDistance runs the main comparison with the database behind a slow link, where round trips count most.
func compareAtDistance() {
	distant := standard
	distant.isDistant = true
	compareOn(distant, 4)
}

// startDelayProxy returns the address of a proxy for a database, which is closed with the run.
func (t *benchmarkRun) startDelayProxy(databaseURL string) string {
	listener, address := must(net.Listen("tcp", "127.0.0.1:0")), must(url.Parse(databaseURL))
	t.onClose(func() { check(listener.Close()) })
	upstream := address.Host
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			server := must(net.Dial("tcp", upstream))
			go forwardWithDelay(client, server)
			go forwardWithDelay(server, client)
		}
	}()
	address.Host = listener.Addr().String()
	return address.String()
}

// forwardWithDelay delays each chunk from its arrival, so that it does not limit the bandwidth.
func forwardWithDelay(from, to net.Conn) {
	type chunk struct {
		data  []byte
		dueAt time.Time
	}
	chunks := make(chan chunk, 1024)
	defer close(chunks)
	go func() {
		defer to.Close()
		for c := range chunks {
			time.Sleep(time.Until(c.dueAt))
			_, _ = to.Write(c.data) // the other direction's read fails too
		}
	}()
	buffer := make([]byte, 64<<10)
	for n, err := from.Read(buffer); err == nil; n, err = from.Read(buffer) {
		chunks <- chunk{slices.Clone(buffer[:n]), time.Now().Add(networkDelay)}
	}
}
