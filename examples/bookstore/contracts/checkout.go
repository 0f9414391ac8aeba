package contracts

import "encoding/json"

// The queues of a checkout. Ordering sends commands to the first three, and gets their results in the last.
const (
	InventoryQueue        = "inventory.commands"
	InventoryQueriesQueue = "inventory.queries"
	PaymentsQueue         = "payments.commands"
	CheckoutQueue         = "ordering.checkout"
)

// The cards that the example's gateway knows.
const (
	CardOK           = "ok"
	CardDeclined     = "declined"
	CardSlow         = "slow"
	CardGatewayError = "gatewayError"
)

// ReserveStock asks Inventory for all of an order's books or none.
type ReserveStock struct {
	OrderID string      `json:"orderId"`
	Lines   []OrderLine `json:"lines"`
}

func (ReserveStock) MessageType() string { return "Bookstore.Contracts.Inventory.ReserveStock" }

// StockReserved answers [ReserveStock].
type StockReserved struct {
	OrderID string `json:"orderId"`
}

func (StockReserved) MessageType() string { return "Bookstore.Contracts.Inventory.StockReserved" }

// OutOfStock answers [ReserveStock] too.
type OutOfStock struct {
	OrderID string `json:"orderId"`
}

func (OutOfStock) MessageType() string { return "Bookstore.Contracts.Inventory.OutOfStock" }

// ReleaseStock undoes a reservation.
type ReleaseStock struct {
	OrderID string      `json:"orderId"`
	Lines   []OrderLine `json:"lines"`
}

func (ReleaseStock) MessageType() string { return "Bookstore.Contracts.Inventory.ReleaseStock" }

// GetAvailability is a request to Inventory.
type GetAvailability struct {
	ISBN string `json:"isbn"`
}

func (GetAvailability) MessageType() string { return "Bookstore.Contracts.Inventory.GetAvailability" }

// Availability is the reply to [GetAvailability].
type Availability struct {
	Available int `json:"available"`
}

func (Availability) MessageType() string { return "Bookstore.Contracts.Inventory.Availability" }

// ChargeCard asks Payments to capture an order's total.
type ChargeCard struct {
	OrderID  string      `json:"orderId"`
	Card     string      `json:"card"`
	Amount   json.Number `json:"amount"`
	Currency string      `json:"currency"`
}

func (ChargeCard) MessageType() string { return "Bookstore.Contracts.Payments.ChargeCard" }

// PaymentCaptured answers [ChargeCard].
type PaymentCaptured struct {
	OrderID string `json:"orderId"`
}

func (PaymentCaptured) MessageType() string { return "Bookstore.Contracts.Payments.PaymentCaptured" }

// PaymentDeclined answers [ChargeCard] too.
type PaymentDeclined struct {
	OrderID string `json:"orderId"`
}

func (PaymentDeclined) MessageType() string { return "Bookstore.Contracts.Payments.PaymentDeclined" }

// RefundPayment undoes a capture.
type RefundPayment struct {
	OrderID string `json:"orderId"`
}

func (RefundPayment) MessageType() string { return "Bookstore.Contracts.Payments.RefundPayment" }
