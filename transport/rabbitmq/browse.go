package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/wake"
	"github.com/millbus/millbus/transport"
)

const (
	maxRoundMessages = 1000
	pageBytes        = 8 << 20
	// browseIdleTimeout is how long a round waits for a delivery before it checks whether the queue is empty.
	browseIdleTimeout = 500 * time.Millisecond
	// rotationGracePeriod is how long a cancelled Browse has to put back the messages that it has taken.
	rotationGracePeriod = 10 * time.Second
)

// Browse consumes messages, as AMQP cannot peek. On a classic queue it leaves those that stay unacked, and closing the
// channel requeues them. A quorum queue would count that against its delivery limit, so there a [rotator] moves them.
func (c *client) Browse(ctx context.Context, name string, visit transport.Visitor) (unseen int, err error) {
	if err := contracts.ValidateName("the queue's name", name); err != nil {
		return 0, err
	}
	err = c.withConnection(ctx, "browsing "+name, func(conn *connection, detach func() bool) error {
		session := &browseSession{conn: conn, queue: name, backlog: &backlog{log: c.log.With("queue", name)}}
		defer session.backlog.close()
		c.browseSessions.Store(session, nil)
		defer c.browseSessions.Delete(session)
		if err := session.open(); err != nil {
			return err
		}
		if session.rotator != nil && detach() {
			extended, cancel := wake.WithGracePeriod(ctx, rotationGracePeriod)
			defer cancel()
			defer context.AfterFunc(extended, conn.close)()
		}
		defer session.close()
		unseen, err = session.run(ctx, visit)
		return err
	})
	return unseen, err
}

type browseSession struct {
	conn    *connection
	queue   string
	channel *amqp.Channel
	acks    ackTracker
	backlog *backlog
	rotator *rotator // nil on a classic queue

	roundNumber int
	// unackedCount is missing from the broker's depth.
	unackedCount atomic.Int64
	// idleTag names a consumer whose prefetch is used up, or is empty. It shows other processes that the queue has a reader.
	idleTag       string
	consumerCount atomic.Int64
}

// countBrowsed returns how many of a queue's messages this client's calls of Browse hold, and their consumers.
func (c *client) countBrowsed(queue string) (messageCount, consumerCount int) {
	for key := range c.browseSessions.Range {
		if session := key.(*browseSession); session.queue == queue {
			messageCount += int(session.unackedCount.Load())
			consumerCount += int(session.consumerCount.Load())
		}
	}
	return messageCount, consumerCount
}

func (b *browseSession) open() error {
	actualType, err := probeQueueType(b.conn, b.queue)
	if err != nil {
		return classifyTopologyError("queue", b.queue, err)
	}
	if actualType == streamType {
		return newStreamError(b.queue)
	}
	b.channel, err = b.conn.Channel()
	if err == nil && actualType != classicType {
		b.rotator = &rotator{conn: b.conn, queue: b.queue, ack: b.ack}
		err = b.rotator.checkPublishing()
	}
	return classifyBrowseError(b.queue, err)
}

// close returns once the broker has processed the acks.
func (b *browseSession) close() {
	if b.rotator != nil {
		// A quorum queue's channel buffers acks while the queue is busy, and drops them if it is closed first.
		_, _ = b.channel.QueueDeclarePassive(b.queue, true, false, false, false, nil)
	}
	b.unackedCount.Store(0)
	_ = b.channel.Close()
}

func (b *browseSession) run(ctx context.Context, visit transport.Visitor) (unseen int, err error) {
	pass := &browsePass{session: b, visit: visit, mayRestart: b.rotator != nil}
	err = pass.run(ctx)
	if err == nil && pass.restart {
		pass = &browsePass{session: b, visit: visit}
		err = pass.run(ctx)
	}
	if pass.visitErr != nil && (err == nil || ctx.Err() != nil) {
		return 0, pass.visitErr
	}
	return pass.unseenCount, err
}

// browsePass reads once through the messages that are in the queue at its start.
type browsePass struct {
	session *browseSession
	visit   transport.Visitor
	// A message that has been requeued may be at its delivery limit, where a crash during a visit would delete it. If
	// mayRestart is set, a pass that starts with one only rotates the queue, and sets restart.
	mayRestart, restart bool

	remainingCount, unseenCount int
	visitErr                    error
}

func (p *browsePass) run(ctx context.Context) (err error) {
	b := p.session
	p.remainingCount, err = readDepth(b.conn, b.queue)
	if err != nil {
		return err
	}
	if b.rotator != nil {
		b.rotator.startPass()
	}
	err = p.readRounds(ctx)
	if b.rotator != nil {
		err = cmp.Or(b.rotator.flush(), err)
	}
	return cmp.Or(classifyBrowseError(b.queue, err), p.getContextErr(ctx))
}

func (p *browsePass) getContextErr(ctx context.Context) error {
	if p.remainingCount > 0 || p.restart {
		return ctx.Err()
	}
	return nil
}

func (p *browsePass) readRounds(ctx context.Context) error {
	b := p.session
	for roundSize := initialPrefetch; p.hasMore() && ctx.Err() == nil; {
		receivedCount, receivedBytes, err := b.receiveRound(min(roundSize, p.remainingCount))
		if err != nil {
			return err
		}
		if receivedCount == 0 { // another reader has the rest
			p.unseenCount += p.remainingCount
			p.remainingCount = 0
			return nil
		}
		p.remainingCount -= receivedCount
		p.restart = p.restart || p.mayRestart && b.backlog.hasRequeueLimited()
		p.mayRestart = false
		for b.backlog.getLength() > 0 {
			if err := p.processPage(ctx); err != nil {
				return err
			}
		}
		roundSize = min(max(pageBytes*receivedCount/max(receivedBytes, 1), 1), maxRoundMessages)
	}
	return nil
}

// hasMore is true after the visitor has stopped if a rotation has begun, which must end to restore the order.
func (p *browsePass) hasMore() bool {
	rotator := p.session.rotator
	return p.remainingCount > 0 && (p.visitErr == nil || rotator != nil && rotator.hasStarted())
}

func (p *browsePass) processPage(ctx context.Context) error {
	b := p.session
	deliveries, err := b.popPage()
	if err != nil {
		return err
	}
	removed := map[uint64]bool{}
	switch {
	case p.restart, p.visitErr != nil:
	case ctx.Err() != nil:
		p.visitErr = ctx.Err()
	default:
		removed = p.visitPage(deliveries)
	}
	err = b.ack(slices.Collect(maps.Keys(removed)))
	if err != nil || b.rotator == nil {
		return err
	}
	return b.rotator.rotate(slices.DeleteFunc(deliveries, func(d amqp.Delivery) bool { return removed[d.DeliveryTag] }))
}

// visitPage returns the tags of the messages to remove.
func (p *browsePass) visitPage(deliveries []amqp.Delivery) map[uint64]bool {
	var page []contracts.Envelope
	var tags []uint64
	for _, d := range deliveries {
		if rotator := p.session.rotator; rotator != nil && rotator.hasCopied(d) {
			p.unseenCount++ // it came in place of one that another reader has
			continue
		}
		page, tags = append(page, toEnvelope(restoreHeaders(d))), append(tags, d.DeliveryTag)
	}
	var indexes []int
	indexes, p.visitErr = p.visit(page)
	removed := map[uint64]bool{}
	for _, index := range indexes {
		removed[tags[index]] = true
	}
	return removed
}

// receiveRound moves up to limit messages into the backlog. Its consumer is cancelled before any ack, so that the broker
// sends nothing while the visitor runs.
func (b *browseSession) receiveRound(limit int) (count, bodyBytes int, err error) {
	if b.rotator != nil {
		depth, err := readDepth(b.conn, b.queue)
		if err != nil {
			return 0, 0, err
		}
		limit = min(limit, depth-b.rotator.copyCount)
	}
	if limit <= 0 {
		return 0, 0, nil
	}
	if err := b.channel.Qos(limit, 0, false); err != nil {
		return 0, 0, err
	}
	b.roundNumber++
	tag := fmt.Sprint(consumerTag, "-", b.roundNumber)
	b.consumerCount.Add(1)
	deliveries, err := b.channel.Consume(b.queue, tag, false, false, false, false, nil)
	if err == nil {
		err = b.cancelIdleConsumer()
	}
	if err != nil {
		return 0, 0, err
	}
	push := func(d amqp.Delivery) {
		b.backlog.push(d, pageBytes)
		b.unackedCount.Add(1)
		count, bodyBytes = count+1, bodyBytes+len(d.Body)
	}
	// Deliveries that were in flight precede the reply that the queue is empty, so the round ends one timeout later.
	for idleCount := 0; count < limit && idleCount < 2; {
		select {
		case d, open := <-deliveries:
			if !open {
				return 0, 0, amqp.ErrClosed
			}
			push(d)
			idleCount = 0
		case <-time.After(browseIdleTimeout):
			idleCount, err = b.countIdleTimeout(idleCount)
			if err != nil {
				return 0, 0, err
			}
		}
	}
	if b.idleTag = tag; count == limit {
		return count, bodyBytes, nil
	}
	if err := b.cancelIdleConsumer(); err != nil {
		return 0, 0, err
	}
	for d := range deliveries {
		push(d)
	}
	return count, bodyBytes, nil
}

func (b *browseSession) cancelIdleConsumer() error {
	if b.idleTag == "" {
		return nil
	}
	defer b.consumerCount.Add(-1)
	tag := b.idleTag
	b.idleTag = ""
	return b.channel.Cancel(tag, false)
}

// countIdleTimeout returns idleCount plus one, or 0 if the queue still has messages to deliver.
func (b *browseSession) countIdleTimeout(idleCount int) (int, error) {
	state, err := b.channel.QueueDeclarePassive(b.queue, true, false, false, false, nil)
	if state.Messages > 0 && state.Consumers <= 1 {
		return 0, err
	}
	return idleCount + 1, err
}

func (b *browseSession) popPage() (deliveries []amqp.Delivery, err error) {
	for bodyBytes := 0; bodyBytes < pageBytes && b.backlog.getLength() > 0; {
		d, err := b.backlog.pop()
		if err != nil {
			return nil, err
		}
		deliveries, bodyBytes = append(deliveries, d), bodyBytes+len(d.Body)
	}
	return deliveries, nil
}

func (b *browseSession) ack(tags []uint64) (err error) {
	if len(tags) == 0 {
		return nil
	}
	if err := b.cancelIdleConsumer(); err != nil {
		return err
	}
	b.unackedCount.Add(-int64(len(tags)))
	multipleTag, individualTags := b.acks.settle(tags, nil)
	b.conn.socket.withCork(func() { err = sendAcks(b.channel, multipleTag, individualTags) })
	return err
}

func classifyBrowseError(queue string, err error) error {
	if errors.Is(err, transport.ErrRefused) {
		return err
	}
	return classifyTopologyError("queue", queue, err)
}
