package dashboard_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport/local"
)

func Example() {
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	db, err := sqlite.Open(filepath.Join(dir, "shop.db"))
	check(err)
	defer db.Close()
	b, err := bus.New(sqlite.New(db), local.New(filepath.Join(dir, "queues.db")), bus.Config{Service: "shop"})
	check(err)
	check(b.Start(context.Background()))
	defer b.Stop()

	requireLogin := func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if user, _, _ := r.BasicAuth(); user == "" { // check the password too
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			next.ServeHTTP(w, r)
		})
	}
	mux := http.NewServeMux()
	mux.Handle("/ops/bus", dashboard.New(dashboard.Config{Auth: requireLogin}, b.Admin()))

	for _, user := range []string{"", "operator"} {
		request, response := httptest.NewRequest(http.MethodGet, "/ops/bus", nil), httptest.NewRecorder()
		request.SetBasicAuth(user, "")
		mux.ServeHTTP(response, request)
		fmt.Println(response.Code)
	}
	// Output:
	// 401
	// 200
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
