package saga_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/saga"
	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/transport/dbqueue"
)

type Signup struct{ Email string }

type (
	SignedUp       struct{ UserID, Email string }
	EmailConfirmed struct{ UserID string }
	SignupExpired  struct{}
)

func (SignedUp) MessageType() string       { return "Users.SignedUp" }
func (EmailConfirmed) MessageType() string { return "Users.EmailConfirmed" }
func (SignupExpired) MessageType() string  { return "Users.SignupExpired" }

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// The confirmation may overtake the sign-up, and then waits for it.
func Example() {
	dir, err := os.MkdirTemp("", "users")
	check(err)
	defer os.RemoveAll(dir)
	db, err := sqlite.Open(filepath.Join(dir, "users.db"))
	check(err)
	defer db.Close()
	s := sqlite.New(db)
	b, err := bus.New(s, dbqueue.New(s), bus.Config{Service: "users"})
	check(err)
	bus.RouteToQueue[SignedUp](b, "signups")
	bus.RouteToQueue[EmailConfirmed](b, "signups")

	results := make(chan string, 1)
	signup := saga.New[Signup](b.Listen(bus.Listener{Queue: "signups"}), "signup")
	signup.StartOn(func(e SignedUp) string { return e.UserID }, func(_ context.Context, _ *sqlx.Tx, s *saga.Instance[Signup], e SignedUp) error {
		s.State.Email = e.Email
		s.SetTimeout("confirmation", 48*time.Hour, SignupExpired{})
		return nil
	})
	signup.On(func(e EmailConfirmed) string { return e.UserID }, func(_ context.Context, _ *sqlx.Tx, s *saga.Instance[Signup], _ EmailConfirmed) error {
		s.Complete()
		results <- "confirmed " + s.State.Email
		return nil
	})
	signup.OnTimeout(func(_ context.Context, _ *sqlx.Tx, s *saga.Instance[Signup], _ SignupExpired) error {
		s.Complete()
		results <- "expired " + s.State.Email
		return nil
	})

	check(b.Start(context.Background()))
	defer func() { check(b.Stop()) }()
	check(b.InTx(context.Background(), func(ctx context.Context, tx *sqlx.Tx) error {
		return b.Publish(ctx, tx, bus.Messages{EmailConfirmed{UserID: "7"}, SignedUp{UserID: "7", Email: "reader@example.com"}})
	}))
	fmt.Println(<-results)
	// Output: confirmed reader@example.com
}
