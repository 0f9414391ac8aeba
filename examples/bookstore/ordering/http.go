package ordering

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/mail"
	"slices"
	"strings"
	"time"
	"uuid"

	"github.com/millbus/millbus/examples/bookstore/contracts"
	"github.com/millbus/millbus/examples/bookstore/internal/isbn"
	"github.com/millbus/millbus/examples/bookstore/internal/web"
	"github.com/millbus/millbus/transport"
)

// Routes adds the service's routes to mux.
func (s *Service) Routes(mux *http.ServeMux) {
	mux.Handle("GET /api/v1/books/{isbn}", web.Handler(s.getBook))
	mux.Handle("POST /api/v1/orders", web.Handler(s.postOrder))
	mux.Handle("GET /api/v1/orders/{orderId}", web.Handler(s.getOrder))
	mux.Handle("GET /api/v1/books/{isbn}/availability", web.Handler(s.getAvailability))
}

// BookView is a book as the copy has it.
type BookView struct {
	ISBN         string      `json:"isbn"`
	Title        string      `json:"title"`
	Price        json.Number `json:"price"`
	Currency     string      `json:"currency"`
	PriceVersion int64       `json:"priceVersion"`
	TitleVersion int64       `json:"titleVersion"`
}

func (s *Service) getBook(r *http.Request) (int, any, error) {
	b, err := s.catalog.findBook(r.Context(), s.db, r.PathValue("isbn"))
	if errors.Is(err, ErrBookNotReplicated) {
		err = web.UnknownBook(r.PathValue("isbn"))
	}
	return http.StatusOK, BookView{b.ISBN, b.Title, b.Price.Number(), b.Currency, b.PriceVersion, b.TitleVersion}, err
}

const availabilityTimeout = 2 * time.Second

func (s *Service) getAvailability(r *http.Request) (int, any, error) {
	if !isbn.Valid(r.PathValue("isbn")) {
		return 0, nil, web.UnknownBook(r.PathValue("isbn"))
	}
	ctx, cancel := context.WithTimeout(r.Context(), availabilityTimeout)
	defer cancel()
	availability, err := s.Request[contracts.Availability](ctx, contracts.GetAvailability{ISBN: r.PathValue("isbn")})
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, transport.ErrUnavailable) {
		err = &web.Problem{Status: http.StatusGatewayTimeout, Detail: "Inventory did not answer"}
	}
	return http.StatusOK, availability, err
}

func (s *Service) getOrder(r *http.Request) (int, any, error) {
	notFound := &web.Problem{Status: http.StatusNotFound, Detail: fmt.Sprintf("no order has the id %.40q", r.PathValue("orderId"))}
	orderID, err := uuid.Parse(r.PathValue("orderId"))
	if err != nil {
		return 0, nil, notFound
	}
	status, err := s.findStatus(r.Context(), orderID)
	if errors.Is(err, sql.ErrNoRows) {
		err = notFound
	}
	return http.StatusOK, map[string]any{"orderId": orderID, "status": status}, err
}

var cards = []string{contracts.CardOK, contracts.CardDeclined, contracts.CardSlow, contracts.CardGatewayError}

func (s *Service) postOrder(r *http.Request) (int, any, error) {
	request, err := web.Read[struct {
		CustomerEmail string      `json:"customerEmail"`
		Card          string      `json:"card"`
		Lines         []orderLine `json:"lines"`
	}](r)
	if err != nil {
		return 0, nil, err
	}
	customer, err := mail.ParseAddress(request.CustomerEmail)
	card := cmp.Or(request.Card, contracts.CardOK)
	switch {
	case !slices.Contains(cards, card):
		return 0, nil, web.BadRequest("card must be one of " + strings.Join(cards, ", "))
	case err != nil || len(customer.Address) > 254:
		return 0, nil, web.BadRequest("customerEmail must be an email address")
	case len(request.Lines) == 0 || len(request.Lines) > 1000:
		return 0, nil, web.BadRequest("an order must have 1 to 1,000 lines")
	case slices.ContainsFunc(request.Lines, func(l orderLine) bool { return l.ISBN == "" || l.Quantity < 1 || l.Quantity > 1_000_000 }):
		return 0, nil, web.BadRequest("each line needs an isbn, and a quantity from 1 to 1,000,000")
	}
	placed, err := s.place(r.Context(), customer.Address, card, request.Lines)
	return http.StatusCreated, placed, err
}
