package tour

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/examples/bookstore/contracts"
)

func (t *tour) confirmOrder() {
	orderID := t.placeOrder(contracts.CardOK)
	t.expect("the total that Notifications logged", "399.80", func() (string, error) { return t.recorder.last("order placed", "total"), nil })
	t.expectStatus(orderID, "confirmed")
	t.expectAvailability(98)
}

func (t *tour) declineOrder() {
	t.expectStatus(t.placeOrder(contracts.CardDeclined), "paymentDeclined")
	t.expectAvailability(98)
}

func (t *tour) refundOrder() {
	t.do("pause Payments' listener", func() error { return t.Payments.Commands.Pause(t.ctx, "the tour") })
	orderID := t.placeOrder(contracts.CardOK)
	t.refundedOrderID = orderID
	t.expectStatus(orderID, "stockReserved")
	t.expectAvailability(96)
	t.do("make the saga's payment timeout due now", func() error {
		_, err := t.Ordering.Admin().SendScheduled(t.ctx, deadletter.Selection{All: true})
		return err
	})
	t.expectStatus(orderID, "paymentTimedOut")
	t.expectAvailability(98)
	t.do("resume Payments", func() error { return t.Payments.Commands.Resume(t.ctx) })
	t.expectAnswer("Payments' counts", t.PaymentsURL+"/api/v1/admin/payments", `{"capturedCount":2,"refundedCount":1}`)
}

func (t *tour) readHistory() {
	const expected = "OrderPlaced; StartCheckout by ordering; ReserveStock by inventory; StockReserved by ordering; ChargeCard by payments; PaymentCaptured by ordering; " +
		"RefundPayment by payments; PaymentTimedOut by ordering; ReleaseStock by inventory"
	t.expect("its messages, and who handled them", expected, func() (string, error) {
		conversation, err := admin.ReadConversation(t.ctx, t.refundedOrderID, "", t.Ordering.Admin(), t.Inventory.Admin(), t.Payments.Admin())
		var steps []string
		for _, m := range conversation.Messages {
			step := m.Type[strings.LastIndex(m.Type, ".")+1:]
			if last := m.Events[len(m.Events)-1]; last.Kind == "handled" {
				step += " by " + last.Service
			}
			steps = append(steps, step)
		}
		return strings.Join(steps, "; "), err
	})
}

func (t *tour) placeOrder(card string) (orderID string) {
	body := `{"customerEmail": "reader@example.com", "card": "` + card + `", "lines": [{"isbn": "` + emma + `", "quantity": 2}]}`
	t.do("POST /api/v1/orders "+body, func() error {
		var placed contracts.OrderPlaced
		answer, err := t.request(http.MethodPost, t.OrderingURL+"/api/v1/orders", body, http.StatusCreated)
		if err == nil {
			err = json.Unmarshal(answer, &placed)
		}
		orderID = placed.OrderID
		return err
	})
	return orderID
}

func (t *tour) expectStatus(orderID, status string) {
	t.expectAnswer("the order", t.OrderingURL+"/api/v1/orders/"+orderID, fmt.Sprintf(`{"orderId":%q,"status":%q}`, orderID, status))
}

func (t *tour) expectAvailability(available int) {
	t.expectAnswer("Inventory's reply to Ordering", t.OrderingURL+"/api/v1/books/"+emma+"/availability", fmt.Sprintf(`{"available":%d}`, available))
}

func (t *tour) expectAnswer(what, url, expected string) {
	t.expect(what, expected, func() (string, error) {
		answer, err := t.request(http.MethodGet, url, "", http.StatusOK)
		return strings.TrimSpace(string(answer)), err
	})
}
