package consumer

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/consume"
	"github.com/millbus/millbus/internal/inboxdb"
)

// recordingKeyStore notes what a scheduler asks of the inbox.
type recordingKeyStore struct {
	storedKeys map[int64]int64
	mu         sync.Mutex
	calls      []string
}

func (s *recordingKeyStore) record(call string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls = append(s.calls, call)
	return nil
}

func (s *recordingKeyStore) takeCalls() (calls []string) {
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	calls, s.calls = s.calls, nil
	return calls
}

func (s *recordingKeyStore) findStoredKeys([]int64) (map[int64]int64, error) {
	return s.storedKeys, nil
}
func (*recordingKeyStore) checkSize(*delivery) error       { return nil }
func (s *recordingKeyStore) Remove(context.Context) error  { return s.record("remove fence") }
func (s *recordingKeyStore) Restore(context.Context) error { return s.record("restore fence") }

func (s *recordingKeyStore) setFence(entry inboxdb.Entry) keyFence {
	_ = s.record("fence " + entry.ID)
	return s
}

func (s *recordingKeyStore) store(deliveries []*delivery) error {
	call := "store"
	for _, d := range deliveries {
		call += " " + d.ID
	}
	return s.record(call)
}

type schedulerFixture struct {
	*keyScheduler
	inbox *recordingKeyStore
	ready chan *delivery
}

// startScheduler returns a scheduler that stores more than 4 deliveries of a key, or more than 2 behind a stalled one.
// The inbox has a message of key 9.
func startScheduler(t *testing.T) schedulerFixture {
	f := schedulerFixture{inbox: &recordingKeyStore{storedKeys: map[int64]int64{9: 0}}, ready: make(chan *delivery, 32)}
	f.keyScheduler = newKeyScheduler(f.inbox, newLifecycle(t.Context()), f.ready, 32, 8)
	go f.run()
	return f
}

func (f schedulerFixture) deliver(t *testing.T, keyHash int64, ids ...string) {
	for _, id := range ids {
		f.add(&delivery{Entry: inboxdb.Entry{Envelope: contracts.Envelope{ID: id}, KeyHash: keyHash}, acknowledger: &consume.Acknowledger{Session: t.Context()}})
		synctest.Wait()
	}
}

func (f schedulerFixture) complete(d *delivery) {
	d.acknowledger = nil
	f.release(d)
	synctest.Wait()
}

func TestOneDeliveryOfEachKeyRunsAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startScheduler(t)
		f.deliver(t, 1, "a1", "a2")
		f.deliver(t, 2, "b1")
		a1, b1 := <-f.ready, <-f.ready
		assert.Equal(t, []string{"a1", "b1"}, []string{a1.ID, b1.ID})
		f.release(a1)
		synctest.Wait()
		assert.Empty(t, f.ready, "a delivery that a stop left unacked keeps its key")
		f.complete(a1)
		assert.Equal(t, "a2", (<-f.ready).ID)
		assert.Empty(t, f.inbox.takeCalls())
	})
}

func TestDeliveriesAreStoredBehindAStoredMessageOrIfTooMany(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startScheduler(t)
		f.deliver(t, 9, "behind")
		(<-f.ready).task()
		assert.Equal(t, []string{"store behind"}, f.inbox.takeCalls())

		f.deliver(t, 1, "1", "2", "3", "4", "5", "6")
		f.complete(<-f.ready)
		(<-f.ready).task()
		assert.Equal(t, []string{"store 2 3 4 5 6"}, f.inbox.takeCalls())
	})
}

func TestDeliveriesBehindAStalledHandlerAreStoredBehindAFence(t *testing.T) {
	for ending, expected := range map[string]string{"ack": "remove fence", "stop": "restore fence"} {
		synctest.Test(t, func(t *testing.T) {
			f := startScheduler(t)
			f.deliver(t, 1, "head", "2", "head", "3")
			head := <-f.ready
			time.Sleep(10 * stallTimeout)
			assert.Empty(t, f.inbox.takeCalls(), "it has not begun")

			head.head.markStarted()
			time.Sleep(2 * stallTimeout)
			assert.Equal(t, []string{"fence head", "store 2 3"}, f.inbox.takeCalls())
			if ending == "ack" {
				f.complete(head)
			} else {
				f.restoreFences()
			}
			assert.Equal(t, []string{expected}, f.inbox.takeCalls())
		})
	}
}
