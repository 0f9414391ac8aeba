package inventory

import (
	"net/http"

	"github.com/millbus/millbus/examples/bookstore/internal/isbn"
	"github.com/millbus/millbus/examples/bookstore/internal/web"
)

// Routes adds the service's routes to mux.
func (s *Service) Routes(mux *http.ServeMux) {
	mux.Handle("GET /api/v1/stock/{isbn}", web.Handler(s.getStock))
	mux.Handle("PUT /api/v1/admin/stock/{isbn}", web.Handler(s.putStock))
}

func (s *Service) getStock(r *http.Request) (int, any, error) {
	if !isbn.Valid(r.PathValue("isbn")) {
		return 0, nil, web.UnknownBook(r.PathValue("isbn"))
	}
	availability, err := s.readAvailability(r.Context(), s.db, r.PathValue("isbn"))
	return http.StatusOK, availability, err
}

func (s *Service) putStock(r *http.Request) (int, any, error) {
	request, err := web.Read[struct {
		Available *int `json:"available"`
	}](r)
	switch {
	case err != nil:
		return 0, nil, err
	case !isbn.Valid(r.PathValue("isbn")):
		return 0, nil, web.UnknownBook(r.PathValue("isbn"))
	case request.Available == nil || *request.Available < 0 || *request.Available > 1_000_000_000:
		return 0, nil, web.BadRequest("available must be from 0 to 1,000,000,000")
	}
	upsert := "INSERT INTO stock VALUES (?, ?) ON CONFLICT (isbn) DO UPDATE SET available = excluded.available"
	if s.db.DriverName() == "mysql" {
		upsert = "REPLACE INTO stock VALUES (?, ?)"
	}
	_, err = s.db.ExecContext(r.Context(), s.db.Rebind(upsert), r.PathValue("isbn"), *request.Available)
	return http.StatusNoContent, nil, err
}
