package inboxdb_test

import (
	"context"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/inbox"
	"github.com/millbus/millbus/internal/inboxdb"
	"github.com/millbus/millbus/internal/outage"
	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/store/dburl"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func eachWriter(t *testing.T, test func(*testing.T, *sqldb.DB, *inboxdb.Writer)) {
	testenv.Each(t, testenv.Engines, func(t *testing.T, kind testenv.Store) {
		db := sqldb.Unwrap(dburl.Store(testenv.NewDatabase(t, kind).DB)).DB
		require.NoError(t, db.Prepare(t.Context()))
		test(t, db, inboxdb.NewWriter(db, "service", "listener"))
	})
}

func newEntry(id, messageType, body string) inboxdb.Entry {
	return inboxdb.Entry{Envelope: contracts.Envelope{ID: id, Headers: contracts.Headers{contracts.HeaderType: messageType}, Body: []byte(body)}}
}

func recordProcessed(t *testing.T, db *sqldb.DB, writer *inboxdb.Writer, entries ...inboxdb.Entry) (isFirstDelivery []bool) {
	require.NoError(t, db.Transact(t.Context(), func(ctx context.Context, tx sqldb.Querier) (err error) {
		isFirstDelivery, err = writer.RecordProcessed(ctx, tx, time.Hour, entries...)
		return err
	}))
	return isFirstDelivery
}

// startDispatch returns the entries that come due.
func startDispatch(t *testing.T, writer *inboxdb.Writer) <-chan inboxdb.DueEntry {
	due := make(chan inboxdb.DueEntry)
	var dispatcher sync.WaitGroup
	dispatcher.Go(func() {
		writer.DispatchDue(t.Context(), 10, outage.NewMonitor(slog.New(slog.DiscardHandler), ""), due, func() {})
	})
	t.Cleanup(dispatcher.Wait)
	return due
}

func TestOnlyTheFirstMessageWithAnIDIsRecorded(t *testing.T) {
	eachWriter(t, func(t *testing.T, db *sqldb.DB, writer *inboxdb.Writer) {
		a, b, otherB := newEntry("a", "T", "1"), newEntry("b", "T", "1"), newEntry("b", "U", "1")
		assert.Equal(t, []bool{true}, recordProcessed(t, db, writer, a))
		assert.Equal(t, []bool{true, false, false}, recordProcessed(t, db, writer, b, a, otherB))
		for expected, e := range map[inboxdb.Match]inboxdb.Entry{
			inboxdb.SameMessage: b, inboxdb.DifferentType: otherB, inboxdb.DifferentBody: newEntry("b", "T", "2"), inboxdb.NoRow: newEntry("c", "T", "1"),
		} {
			assert.Equal(t, expected, compareDuplicate(t, writer, e))
		}
		assert.Equal(t, inboxdb.SameMessage, compareDuplicate(t, writer, otherB, "T"))
	})
}

func TestClaimEndsAnExpiredLeaseAndLoadsOnlyWhatFits(t *testing.T) {
	eachWriter(t, func(t *testing.T, db *sqldb.DB, writer *inboxdb.Writer) {
		expired := newEntry("a", "T", "body")
		require.True(t, testenv.Must(writer.Lease(t.Context(), &expired, 0)))
		due := testenv.Receive(t, startDispatch(t, writer))
		assert.True(t, due.LeaseExpired)

		claimed, bodyBytes, err := writer.Claim(t.Context(), due, time.Hour, 3)
		require.NoError(t, err)
		assert.Nil(t, claimed)
		claimed, _, err = writer.Claim(t.Context(), due, time.Hour, bodyBytes)
		require.NoError(t, err)
		assert.Equal(t, []any{"body", 1}, []any{string(claimed.Body), claimed.UnfinishedAttempts})

		assert.Equal(t, []bool{false}, recordProcessed(t, db, writer, expired))
		assert.Equal(t, []bool{true}, recordProcessed(t, db, writer, *claimed))
	})
}

func TestRestoredFenceRunsBeforeTheMessagesBehindIt(t *testing.T) {
	eachWriter(t, func(t *testing.T, db *sqldb.DB, writer *inboxdb.Writer) {
		head, next := newEntry("head", "T", ""), newEntry("next", "T", "")
		head.KeyHash, next.KeyHash = writer.HashKey("key"), writer.HashKey("key")
		fence := testenv.Must(writer.SetFence(t.Context(), head, time.Hour))
		assert.Equal(t, []bool{true, true, false}, testenv.Must(writer.Append(t.Context(), []inboxdb.Entry{next, head, next})))
		require.NoError(t, writer.UnblockKey(t.Context(), head.KeyHash))
		reader := inbox.New(db, "service", "listener")
		assert.Equal(t, inbox.Counts{Waiting: 2}, testenv.Must(reader.Count(t.Context())))

		require.NoError(t, fence.Restore(t.Context()))
		parked := testenv.Must(reader.Parked(t.Context(), 10))
		require.Len(t, parked, 1)
		assert.Equal(t, []any{"head", 1}, []any{parked[0].ID, parked[0].Behind})
	})
}

func compareDuplicate(t *testing.T, writer *inboxdb.Writer, e inboxdb.Entry, aliases ...string) inboxdb.Match {
	match, _, err := writer.CompareDuplicate(t.Context(), &e, aliases)
	require.NoError(t, err)
	return match
}
