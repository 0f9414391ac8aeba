package rabbitmq

import (
	"context"
	"sync"
)

// channelsPerSource is a source's consumer channel, and one for queries.
const channelsPerSource = 2

// connectionPool shares a connection among a client's sources. It opens another only at the broker's channel limit,
// and closes each with its last user.
type connectionPool struct {
	dialer *dialer

	mu      sync.Mutex
	entries map[*pooledConnection]bool
}

type pooledConnection struct {
	cancelDial context.CancelFunc
	dialed     chan struct{} // closed once conn or dialErr is set
	conn       *connection
	dialErr    error

	referenceCount int // sources, and callers that wait for the dial
	sourceCount    int
}

// acquire returns a connection and the function that releases it. With dedicatedTo, a queue's name, the connection
// is not shared.
func (p *connectionPool) acquire(ctx context.Context, dedicatedTo string) (conn *connection, release func(), err error) {
	for {
		entry := p.addReference(dedicatedTo)
		select {
		case <-entry.dialed:
			err = entry.dialErr
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err == nil && p.addSource(entry) {
			return entry.conn, sync.OnceFunc(func() { p.removeReference(entry, 1) }), nil
		}
		p.removeReference(entry, 0)
		if err != nil {
			return nil, nil, err
		}
	}
}

func (p *connectionPool) addReference(dedicatedTo string) *pooledConnection {
	p.mu.Lock()
	defer p.mu.Unlock()
	if dedicatedTo != "" {
		return p.startDial("listening to " + dedicatedTo)
	}
	for entry := range p.entries {
		if entry.isAvailable() {
			entry.referenceCount++
			return entry
		}
	}
	entry := p.startDial("listening")
	p.entries[entry] = true
	return entry
}

func (p *connectionPool) startDial(purpose string) *pooledConnection {
	ctx, cancel := context.WithCancel(context.Background())
	entry := &pooledConnection{cancelDial: cancel, dialed: make(chan struct{}), referenceCount: 1}
	go func() {
		defer close(entry.dialed)
		entry.conn, entry.dialErr = p.dialer.dial(ctx, purpose)
	}()
	return entry
}

// addSource reports false if other callers have taken the connection's channels during the dial.
func (p *connectionPool) addSource(entry *pooledConnection) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !entry.hasFreeChannels() {
		return false
	}
	entry.sourceCount++
	return true
}

func (p *connectionPool) removeReference(entry *pooledConnection, sourceCount int) {
	p.mu.Lock()
	entry.sourceCount -= sourceCount
	entry.referenceCount--
	unused := entry.referenceCount == 0
	if unused {
		delete(p.entries, entry)
	}
	p.mu.Unlock()
	if !unused {
		return
	}
	entry.cancelDial()
	<-entry.dialed
	if entry.conn != nil {
		entry.conn.close()
	}
}

func (e *pooledConnection) isAvailable() bool {
	select {
	case <-e.dialed:
		return e.dialErr == nil && !e.conn.IsClosed() && e.hasFreeChannels()
	default:
		return true
	}
}

func (e *pooledConnection) hasFreeChannels() bool {
	return e.sourceCount < max(int(e.conn.Config.ChannelMax)/channelsPerSource, 1)
}
