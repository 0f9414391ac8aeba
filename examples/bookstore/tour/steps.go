package tour

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"
	"uuid"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	wire "github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/transport"
)

const (
	emma        = "9780141439587"
	middlemarch = "9780141439549"
	persuasion  = "9780141439686"

	priceV7ID      = "00000000-0000-4000-8000-000000000007"
	earlyPriceID   = "00000000-0000-4000-8000-000000000008"
	staleLogLine   = "stale version skipped"
	emmaAfterStep4 = `"Emma: A Novel" (v6) at 199.90 TRY (v7)`
)

type step struct {
	title string
	take  func(*tour)
}

func listSteps(hasBroker bool) []step {
	third := step{"With no broker, a change is in its queue when it commits", (*tour).publishDirectly}
	if hasBroker {
		third = step{"With the transport cut, a change waits in the outbox", (*tour).outage}
	}
	return []step{
		{"A price change reaches Ordering's copy", (*tour).priceChange},
		{"A transaction that publishes and rolls back sends nothing", (*tour).rollback},
		third,
		{"Price v7 is handled before rename v6, and both apply", (*tour).outOfOrder},
		{"The inbox stops a duplicate, and the version check stops an old price", (*tour).sendDuplicates},
		{"Ordering catches up after a stop", (*tour).restart},
		{"A transient failure is retried after its cooldown", (*tour).retry},
		{"Bad messages land in ordering.dead-letter", (*tour).deadLetters},
		{"A dead letter is replayed once its cause is fixed", (*tour).replay},
		{"An order reaches Notifications, and its checkout confirms it", (*tour).confirmOrder},
		{"A declined card releases the stock", (*tour).declineOrder},
		{"A payment that comes after its timeout is refunded", (*tour).refundOrder},
		{"The history shows what happened to that order", (*tour).readHistory},
	}
}

func price(isbn string, amount json.Number, version int64) contracts.BookPriceChanged {
	return contracts.BookPriceChanged{ISBN: isbn, NewPrice: amount, Currency: "TRY", Version: version}
}

func (t *tour) priceChange() {
	t.setPrice(emma, "219.90")
	t.expectCopy(emma, `"Emma" (v1) at 219.90 TRY (v2)`)
}

func (t *tour) rollback() {
	changeOfHeart := errors.New("change of heart")
	t.do("publish Emma at 1.00 (v99) in Catalog, then roll back", func() error {
		err := t.Catalog.InTx(t.ctx, func(ctx context.Context, tx *sqlx.Tx) error {
			if err := t.Catalog.Publish(ctx, tx, price(emma, "1.00", 99)); err != nil {
				return err
			}
			return changeOfHeart
		})
		if errors.Is(err, changeOfHeart) {
			return nil
		}
		return fmt.Errorf("the transaction ended with %w", err)
	})
	t.expectOutbox(0)
	t.expectCopy(emma, `"Emma" (v1) at 219.90 TRY (v2)`)
}

func (t *tour) outage() {
	cut := func(off bool) func() error {
		return func() error {
			t.Broker.Cut.Store(off)
			return nil
		}
	}
	t.do("cut the transport", cut(true))
	t.setPrice(emma, "229.90")
	t.expect("Catalog's log", "outage started", func() (string, error) { return t.recorder.last("outage started", "msg"), nil })
	t.expectOutbox(1)
	t.expectCopy(emma, `"Emma" (v1) at 219.90 TRY (v2)`)
	t.do("restore the transport", cut(false))
	t.expectCopy(emma, `"Emma" (v1) at 229.90 TRY (v3)`)
	t.expectOutbox(0)
}

func (t *tour) publishDirectly() {
	t.do("pause Ordering's listener", func() error { return t.Ordering.CatalogEvents.Pause(t.ctx, "the tour") })
	t.setPrice(emma, "229.90")
	t.expectOutbox(0)
	t.expectCopy(emma, `"Emma" (v1) at 219.90 TRY (v2)`)
	t.do("resume it", func() error { return t.Ordering.CatalogEvents.Resume(t.ctx) })
	t.expectCopy(emma, `"Emma" (v1) at 229.90 TRY (v3)`)
}

func (t *tour) outOfOrder() {
	t.send("price 199.90 (v7)", price(emma, "199.90", 7), priceV7ID)
	t.expectCopy(emma, `"Emma" (v1) at 199.90 TRY (v7)`)
	t.send("the new title (v6)", contracts.BookRenamed{ISBN: emma, NewTitle: "Emma: A Novel", Version: 6}, uuid.New().String())
	t.expectCopy(emma, emmaAfterStep4)
}

func (t *tour) sendDuplicates() {
	stopped := func(id string) func() (string, error) {
		return func() (string, error) {
			return fmt.Sprintf("delivered %d, found stale %d", len(t.recorder.getAttemptTimes(id)), t.recorder.count(staleLogLine, id)), nil
		}
	}
	t.send("price v7 again, under its id", price(emma, "199.90", 7), priceV7ID)
	t.expect("that id in Ordering", "delivered 2, found stale 0", stopped(priceV7ID)) // a handler would have found it stale
	newID := uuid.New().String()
	t.send("price 209.90 (v5) under a new id", price(emma, "209.90", 5), newID)
	t.expect("that id in Ordering", "delivered 1, found stale 1", stopped(newID))
	t.expectCopy(emma, emmaAfterStep4)
}

func (t *tour) restart() {
	t.do("stop Ordering", t.StopOrdering)
	for _, amount := range []string{"259.90", "269.90", "279.90"} {
		t.setPrice(middlemarch, amount)
	}
	t.do("start Ordering", func() error { return t.StartOrdering(t.ctx) })
	t.expectCopy(middlemarch, `"Middlemarch" (v1) at 279.90 TRY (v4)`)
}

func (t *tour) retry() {
	id := uuid.New().String()
	t.recorder.failOnce.Store(id, true)
	t.send("price 289.90 (v5), whose first run loses its connection", price(middlemarch, "289.90", 5), id)
	t.expect("its runs", "2, at least 200ms apart", func() (string, error) {
		runs := t.recorder.getAttemptTimes(id)
		if len(runs) == 2 && runs[1].Sub(runs[0]) >= 200*time.Millisecond {
			return "2, at least 200ms apart", nil
		}
		return fmt.Sprint(runs), nil
	})
	t.expectCopy(middlemarch, `"Middlemarch" (v1) at 289.90 TRY (v5)`)
}

func (t *tour) deadLetters() {
	t.do("send broken JSON", func() error {
		client, err := t.Transport.Open("tour", slog.Default())
		if err != nil {
			return err
		}
		defer client.Close()
		return client.Send(t.ctx, []transport.Outgoing{{
			To: transport.Destination{Exchange: contracts.CatalogExchange},
			Envelope: wire.Envelope{
				ID:      uuid.New().String(),
				Headers: wire.Headers{wire.HeaderType: contracts.BookPriceChanged{}.MessageType()},
				Body:    []byte(`{"isbn": "9780141439587", "newPrice": `),
			},
		}})[0]
	})
	t.expectDeadLetters(1)
	t.send("a price for Persuasion, which is not in the copy", price(persuasion, "149.90", 2), earlyPriceID)
	t.expectDeadLetters(2)
	t.do("list them", func() error {
		letters, err := t.Ordering.CatalogEvents.DeadLetters().List(t.ctx, deadletter.Selection{})
		for _, letter := range letters {
			fmt.Fprintf(t.out, "          %s\n", letter.ID)
			for _, key := range []string{
				wire.HeaderExceptionType, wire.HeaderExceptionMessage, wire.HeaderAttempts, wire.HeaderFailedAt, wire.HeaderOriginalDestination,
			} {
				fmt.Fprintf(t.out, "            %-22s%s\n", key+":", letter.Headers[key])
			}
		}
		if err == nil && (len(letters) != 2 || letters[0].Attempts != 0 || letters[1].Attempts != 1) {
			err = errors.New("expected one letter with no attempt, and one with one")
		}
		return err
	})
}

func (t *tour) replay() {
	t.call(http.MethodPost, t.CatalogURL, "/api/v1/admin/books",
		`{"isbn": "`+persuasion+`", "title": "Persuasion", "price": 159.90, "currency": "TRY"}`, http.StatusCreated)
	t.expectCopy(persuasion, `"Persuasion" (v1) at 159.90 TRY (v1)`)
	t.do("replay "+earlyPriceID, func() error {
		_, err := t.Ordering.CatalogEvents.DeadLetters().Replay(t.ctx, deadletter.Selection{IDs: []string{earlyPriceID}})
		return err
	})
	t.expectCopy(persuasion, `"Persuasion" (v1) at 149.90 TRY (v2)`)
	t.expectDeadLetters(1)
}

func (t *tour) send(what string, event any, id string) {
	t.do("send "+what, func() error { return t.stranger.Publish(t.ctx, event, bus.WithID(id)) })
}
