package testenv

import (
	"bytes"
	"net"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
)

// Proxy stands on loopback between clients and one of the tests' servers, and breaks their connections.
type Proxy struct {
	// URL is the server's, with the proxy's address.
	URL string

	upstream     string
	trigger      atomic.Pointer[cutTrigger]
	links        sync.Map
	requestCount atomic.Int64
	relays       sync.WaitGroup

	mu    sync.Mutex // held while a link is made, so that none escapes a change of state
	state proxyState
}

type proxyState int

const (
	passing proxyState = iota
	refusing
	blackholing
)

type link struct {
	client, server      net.Conn
	blackholedAtConnect bool // opened during a black hole
	silent, doomed      atomic.Bool
}

// cutTrigger waits for requests that hold its texts, in turn and on one link.
type cutTrigger struct {
	texts []string
	link  *link // set once the first text has passed
	early bool  // the last request does not reach the server
}

// NewProxy starts a proxy for the server at a URL.
func NewProxy(t testing.TB, serverURL string) *Proxy {
	listener := Must(net.Listen("tcp", "127.0.0.1:0"))
	address := Must(url.Parse(serverURL))
	p := &Proxy{upstream: address.Host}
	address.Host = listener.Addr().String()
	p.URL = address.String()
	accepting := make(chan struct{})
	go func() {
		defer close(accepting)
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.connect(client)
		}
	}()
	t.Cleanup(func() {
		_ = listener.Close()
		<-accepting
		p.Cut()
		p.relays.Wait()
	})
	return p
}

func (p *Proxy) connect(client net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.state == refusing {
		_ = client.Close()
		return
	}
	server, err := net.Dial("tcp", p.upstream)
	if err != nil {
		_ = client.Close()
		return
	}
	l := &link{client: client, server: server, blackholedAtConnect: p.state == blackholing}
	p.links.Store(l, true)
	l.silent.Store(l.blackholedAtConnect)
	p.relays.Go(func() { p.relay(l, client, server) })
	p.relays.Go(func() { p.relay(l, server, client) })
}

func (p *Proxy) relay(l *link, from, to net.Conn) {
	buffer := make([]byte, 32<<10)
	for {
		n, err := from.Read(buffer)
		if l.silent.Load() {
			if err != nil {
				return // a black hole passes on no reset either
			}
			continue
		}
		if from == l.client {
			p.requestCount.Add(1)
		}
		if from == l.client && p.checkCutTrigger(l, buffer[:n]) {
			err = net.ErrClosed
		}
		if err == nil && (from == l.client || !l.doomed.Load()) {
			if _, err = to.Write(buffer[:n]); err == nil {
				continue
			}
		}
		p.drop(l)
		return
	}
}

// checkCutTrigger marks a link to be cut if its request matches the trigger, and reports whether that request is lost too.
func (p *Proxy) checkCutTrigger(l *link, request []byte) (lost bool) {
	t := p.trigger.Load()
	switch {
	case t == nil, t.link != nil && t.link != l, !bytes.Contains(bytes.ToLower(request), []byte(t.texts[0])):
	case len(t.texts) > 1:
		p.trigger.CompareAndSwap(t, &cutTrigger{t.texts[1:], l, t.early})
	case p.trigger.CompareAndSwap(t, nil):
		l.doomed.Store(true)
		return t.early
	}
	return false
}

func (p *Proxy) drop(l *link) {
	_, _ = l.client.Close(), l.server.Close()
	p.links.Delete(l)
}

// enter changes what new links meet, and applies change to those that are open.
func (p *Proxy) enter(state proxyState, change func(*link)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.state = state
	for l := range p.links.Range {
		change(l.(*link))
	}
}

// CountRequests returns how many times the proxy has read from a client.
func (p *Proxy) CountRequests() int { return int(p.requestCount.Load()) }

// Redirect sends new connections to the server at a URL, as a changed DNS name would. Open ones stay as they are.
func (p *Proxy) Redirect(serverURL string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.upstream = Must(url.Parse(serverURL)).Host
}

// Cut resets the connections that are open, and lets new ones through.
func (p *Proxy) Cut() { p.enter(passing, p.drop) }

// Down resets the connections that are open, and new ones until Up.
func (p *Proxy) Down() { p.enter(refusing, p.drop) }

// BlackHole swallows all traffic on the connections that are open, for good, and on new ones until Up.
func (p *Proxy) BlackHole() { p.enter(blackholing, func(l *link) { l.silent.Store(true) }) }

// Up lets new connections through. The server's side of a swallowed one is closed, as its keep-alive would,
// and one that was opened meanwhile fails, as its dial would.
func (p *Proxy) Up() {
	p.enter(passing, func(l *link) {
		if l.blackholedAtConnect {
			p.drop(l)
		} else if l.silent.Load() {
			_ = l.server.Close()
		}
	})
}

// CutAfter waits for one connection to send requests that hold the lower-case texts, in turn. It lets the last
// reach the server, and resets the connection in place of the answer.
func (p *Proxy) CutAfter(texts ...string) { p.trigger.Store(&cutTrigger{texts: texts}) }

// CutBefore is [Proxy.CutAfter] for a request that never reaches the server.
func (p *Proxy) CutBefore(texts ...string) { p.trigger.Store(&cutTrigger{texts: texts, early: true}) }

// Armed reports whether CutAfter is still waiting for a text.
func (p *Proxy) Armed() bool { return p.trigger.Load() != nil }
